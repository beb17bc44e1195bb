//! When a command that names no file of the container stands for the image's Wasm layer.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use wasmlsm_guest::Invocation;
use wasmlsm_policy::{path, printable};

use crate::image::{Image, Layer};

/// The names of one task's Wasm layer.
#[derive(Default)]
pub struct LayerNames {
    /// The command of init and its absolute form, if init runs the layer.
    of_init: OnceLock<(String, PathBuf)>,
}

impl LayerNames {
    /// Init may call the layer anything, since a Wasm artifact has no entrypoint. An exec'd process
    /// must call it what init or the image does. Otherwise a probe such as `cat /ready` would run
    /// the application a second time, and succeed.
    pub fn resolve<'a>(
        &self,
        image: &'a Image,
        invocation: &Invocation,
        is_init: bool,
    ) -> Result<&'a Layer> {
        let name = invocation.file();
        let absolute = |name| path::absolute(Path::new(&invocation.cwd), Path::new(name));
        let find = || {
            let layer = image.wasm_layer()?;
            let command = (name.to_owned(), absolute(name));
            if is_init {
                self.of_init.get_or_init(|| command);
            } else if !self.of_init.get().is_some_and(|init| init.0 == name || init.1 == command.1)
            {
                let entrypoint = image.command_of(layer)?;
                let file = entrypoint.as_deref().and_then(|command| command.split('#').next());
                let known = file.or(self.of_init.get().map(|init| &*init.0));
                ensure!(
                    file.is_some_and(|file| file == name || command.1 == Path::new(file)),
                    "its image's Wasm layer is called {}",
                    known.map_or("by no name".into(), printable)
                );
            }
            Ok(layer)
        };
        find().map_err(|error| anyhow!("{}, and {error:#}", missing(name)))
    }
}

/// In the parentheses are runc's words, by which Docker knows to exit with 127.
fn missing(name: &str) -> String {
    let cause = match name.contains('/') {
        true => format!("stat {}: no such file or directory", printable(name)),
        false => "executable file not found in $PATH".into(),
    };
    format!("the container has no such file ({cause})")
}

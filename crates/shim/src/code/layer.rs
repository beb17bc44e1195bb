//! Decides whether a command that is not a file of the container refers to the image's Wasm layer.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use wasmlsm_guest::Invocation;
use wasmlsm_policy::{path, printable};

use crate::containerd::image::{Image, Layer};

/// The commands by which the processes of one task may run its Wasm layer.
#[derive(Default)]
pub struct LayerNames {
    /// The command of init and its absolute path, if init runs the layer.
    init_command: OnceLock<(String, PathBuf)>,
}

impl LayerNames {
    /// Returns the layer that `invocation` refers to.
    ///
    /// Init may use any name for the layer, because a Wasm artifact has no entrypoint. An exec'd
    /// process must use the name that init or the image uses. Otherwise a probe such as `cat
    /// /ready` would run the application a second time and succeed.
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
                self.init_command.get_or_init(|| command);
            } else if !self
                .init_command
                .get()
                .is_some_and(|init| init.0 == name || init.1 == command.1)
            {
                let entrypoint = image.command_of(layer)?;
                let file = entrypoint.as_deref().and_then(|command| command.split('#').next());
                let known = file.or(self.init_command.get().map(|init| &*init.0));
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

/// The message for a missing command. The part in parentheses is runc's wording, which Docker looks
/// for in order to exit with 127.
fn missing(name: &str) -> String {
    let cause = match name.contains('/') {
        true => format!("stat {}: no such file or directory", printable(name)),
        false => "executable file not found in $PATH".into(),
    };
    format!("the container has no such file ({cause})")
}

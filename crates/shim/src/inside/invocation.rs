//! A process's arguments and environment: runwasi's `RuntimeContext`.

use std::path::Path;

use anyhow::{Result, ensure};
use containerd_shim_wasm::sandbox::context::{Entrypoint, RuntimeContext, Source};
use oci_spec::runtime::Process;

const DEFAULT_SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Invocation {
    /// Never empty.
    pub arguments: Vec<String>,
    pub variables: Vec<String>,
    pub cwd: String,
}

impl Invocation {
    pub fn of(process: &Process) -> Result<Self> {
        let arguments = process.args().clone().unwrap_or_default();
        ensure!(
            !arguments.is_empty(),
            "there is no command; give one, or set the image's entrypoint"
        );
        // Of a variable that is given twice, the later counts.
        let mut variables: Vec<String> = Vec::new();
        for pair in process.env().iter().flatten() {
            let name = pair.split_inclusive('=').next().unwrap_or_default();
            variables.retain(|earlier| !(name.ends_with('=') && earlier.starts_with(name)));
            variables.push(pair.clone());
        }
        Ok(Self { arguments, variables, cwd: process.cwd().to_string_lossy().into() })
    }

    /// Sets the variable `name`, unless it is set.
    pub fn default_to(&mut self, name: &str, value: &str) {
        if self.variable(name).is_none() {
            self.variables.push(format!("{name}={value}"));
        }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn search_path(&self) -> &str {
        self.variable("PATH").unwrap_or(DEFAULT_SEARCH_PATH)
    }

    /// The two parts of `path#function`.
    fn target(&self) -> (&str, &str) {
        self.arguments[0].split_once('#').unwrap_or((&self.arguments[0], "_start"))
    }

    pub fn file(&self) -> &str {
        self.target().0
    }
}

impl RuntimeContext for Invocation {
    fn args(&self) -> &[String] {
        &self.arguments
    }

    fn envs(&self) -> &[String] {
        &self.variables
    }

    fn entrypoint(&self) -> Entrypoint<'_> {
        let (file, function) = self.target();
        Entrypoint {
            func: function.into(),
            name: Path::new(file).file_stem().map(|stem| stem.to_string_lossy().into()),
            arg0: Some(Path::new(&self.arguments[0])),
            source: Source::File(file.into()),
        }
    }
}

//! A process's arguments and environment: runwasi's `RuntimeContext`.

use std::path::Path;

use anyhow::{Result, ensure};
use containerd_shim_wasm::sandbox::context::{Entrypoint, RuntimeContext, Source};

const DEFAULT_SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How a process is called.
pub struct Invocation {
    /// Never empty.
    pub arguments: Vec<String>,
    /// Each as `NAME=VALUE`.
    pub variables: Vec<String>,
    /// Its working directory.
    pub cwd: String,
}

impl Invocation {
    /// Fails if there is no command.
    pub fn new(arguments: Vec<String>, environment: &[String], cwd: &Path) -> Result<Self> {
        ensure!(
            !arguments.is_empty(),
            "there is no command; give one, or set the image's entrypoint"
        );
        // Of a variable that is given twice, the later counts.
        let mut variables: Vec<String> = Vec::new();
        for pair in environment {
            let name = pair.split_inclusive('=').next().unwrap_or_default();
            ensure!(
                name.len() > 1 && name.ends_with('=') && !pair.contains('\0'),
                "invalid environment variable `{}`; write NAME=VALUE, with no NUL byte",
                wasmlsm_policy::printable(name)
            );
            variables.retain(|earlier| !earlier.starts_with(name));
            variables.push(pair.clone());
        }
        Ok(Self { arguments, variables, cwd: cwd.to_string_lossy().into() })
    }

    /// Sets the variable `name`, unless it has a value that is not empty.
    pub fn default_to(&mut self, name: &str, value: &str) {
        if self.variable(name).is_none_or(str::is_empty) {
            self.variables.retain(|pair| pair.strip_suffix('=') != Some(name));
            self.variables.push(format!("{name}={value}"));
        }
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// Where a command with no `/` is looked for.
    pub fn search_path(&self) -> &str {
        self.variable("PATH").unwrap_or(DEFAULT_SEARCH_PATH)
    }

    /// The two parts of `path#function`.
    fn target(&self) -> (&str, &str) {
        self.arguments[0].split_once('#').unwrap_or((&self.arguments[0], "_start"))
    }

    /// The command, less any `#function`.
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

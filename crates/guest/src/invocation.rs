//! The arguments, environment and working directory of a process, as runwasi's `RuntimeContext`.

use std::path::Path;

use anyhow::{Result, ensure};
use containerd_shim_wasm::sandbox::context::{Entrypoint, RuntimeContext, Source};

const DEFAULT_SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The command line and environment with which a process is started.
pub struct Invocation {
    /// The command and its arguments. This list is never empty.
    pub arguments: Vec<String>,
    /// The environment, with each variable in the form `NAME=VALUE`.
    pub variables: Vec<String>,
    /// The working directory.
    pub cwd: String,
}

impl Invocation {
    /// Fails if there is no command or a variable is malformed.
    pub fn new(arguments: Vec<String>, environment: &[String], cwd: &Path) -> Result<Self> {
        ensure!(
            !arguments.is_empty(),
            "there is no command; give one, or set the image's entrypoint"
        );
        // If a variable is given twice, the later value wins.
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

    /// Sets the variable `name` to `value`, unless it already has a value that is not empty.
    pub fn default_to(&mut self, name: &str, value: &str) {
        if self.variable(name).is_none_or(str::is_empty) {
            self.variables.retain(|pair| pair.strip_suffix('=') != Some(name));
            self.variables.push(format!("{name}={value}"));
        }
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// The directories in which a command without a `/` is looked for.
    pub fn search_path(&self) -> &str {
        self.variable("PATH").unwrap_or(DEFAULT_SEARCH_PATH)
    }

    /// Splits the command `path#function` into its two parts.
    fn target(&self) -> (&str, &str) {
        self.arguments[0].split_once('#').unwrap_or((&self.arguments[0], "_start"))
    }

    /// The command without its `#function` suffix.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn invocation(command: &str, environment: &[&str]) -> Result<Invocation> {
        let environment = Vec::from_iter(environment.iter().map(ToString::to_string));
        Invocation::new(vec![command.into()], &environment, Path::new("/"))
    }

    #[test]
    fn the_later_of_two_values_wins_and_a_longer_name_is_another_variable() {
        let invocation = invocation("app", &["A=1", "AB=2", "A=x=3"]).unwrap();
        assert_eq!(invocation.variables, ["AB=2", "A=x=3"]);
        assert_eq!(invocation.variable("A"), Some("x=3"));
    }

    #[test]
    fn a_malformed_variable_or_a_missing_command_is_refused() {
        assert!(invocation("app", &["A="]).is_ok());
        for variable in ["A", "=1", "", "A=\0"] {
            assert!(invocation("app", &[variable]).is_err(), "{variable:?}");
        }
        assert!(Invocation::new(Vec::new(), &[], Path::new("/")).is_err());
    }

    #[test]
    fn a_default_replaces_only_an_absent_or_empty_value() {
        for (given, expected) in [("B=1", "/root"), ("HOME=", "/root"), ("HOME=/app", "/app")] {
            let mut invocation = invocation("app", &[given]).unwrap();
            invocation.default_to("HOME", "/root");
            assert_eq!(invocation.variable("HOME"), Some(expected));
        }
    }

    #[test]
    fn a_command_can_name_the_function_to_call() {
        for (command, function) in [("/app.wasm", "_start"), ("/app.wasm#check", "check")] {
            let invocation = invocation(command, &[]).unwrap();
            assert_eq!(
                (invocation.file(), &*invocation.entrypoint().func),
                ("/app.wasm", function)
            );
        }
    }
}

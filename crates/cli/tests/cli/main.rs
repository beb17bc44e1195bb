//! Tests that run the `wasmlsm` binary. They cover the subcommands that need no containerd.

mod audit;
mod check;
mod check_image;
mod cluster_resources;
mod convert;
mod doctor;
mod file_encodings;
mod install;
mod kubernetes;
mod learn;
mod limits;
mod manual;
mod modules;
mod pack;
mod policy;
mod secrets;

use std::path::Path;
use std::process::Command;

/// The exit status and the output of a finished command.
#[derive(Debug)]
struct CommandOutput {
    status: i32,
    stdout: String,
    stderr: String,
}

impl CommandOutput {
    /// Asserts that the command succeeded, and returns its stdout.
    #[track_caller]
    fn ok(&self) -> &str {
        assert_eq!(self.status, 0, "{self:#?}");
        &self.stdout
    }

    /// Asserts that the command exited with status 1 and printed `text` to stderr.
    #[track_caller]
    fn fails(&self, text: &str) -> &Self {
        assert!(self.status == 1 && self.stderr.contains(text), "no {text:?} in {self:#?}");
        self
    }
}

fn run(command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    CommandOutput {
        status: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// Runs `wasmlsm` in `directory`, which also serves as the user's cache and state directory.
fn wasmlsm(directory: &Path, arguments: &[&str]) -> CommandOutput {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wasmlsm"));
    run(command
        .args(arguments)
        .current_dir(directory)
        .env("XDG_CACHE_HOME", directory)
        .env("XDG_STATE_HOME", directory))
}

/// Creates a temporary directory that contains `files`, given as (path, text).
fn temp_dir_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    directory
}

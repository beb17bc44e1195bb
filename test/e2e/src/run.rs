//! Runs programs and waits for conditions, always with a timeout.

use std::ffi::OsStr;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

/// The timeout exists only to end a test that hangs. It is long because emulated machines are slow.
fn test_timeout() -> Duration {
    Duration::from_secs(
        std::env::var("WASMLSM_TEST_TIMEOUT").map_or(300, |value| value.parse().expect("seconds")),
    )
}

/// The exit status and output of a program. The status is -1 if a signal killed it.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Outcome {
    /// Asserts that the program succeeded, and returns its trimmed stdout.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout.trim()
    }

    /// Asserts that stderr contains `text`.
    #[track_caller]
    pub fn assert_stderr_has(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:#?}");
        self
    }

    /// Asserts that the program failed and that its stderr contains `text`.
    #[track_caller]
    pub fn assert_fails_with(&self, text: &str) -> &Self {
        assert_ne!(self.status, 0, "{self:#?}");
        self.assert_stderr_has(text)
    }
}

/// Builds a command from `args` that is killed if it exceeds the test timeout.
pub fn command<S: AsRef<OsStr>>(args: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["--foreground", "--signal=KILL", &test_timeout().as_secs().to_string()])
        .args(args);
    command.env("PATH", crate::paths::search_path()).stdin(Stdio::null());
    command
}

/// Runs the command `args` and waits for it to exit.
pub fn run<S: AsRef<OsStr>>(args: impl IntoIterator<Item = S>) -> Outcome {
    command(args).output().expect("`timeout` runs").into()
}

/// Runs `line`, asserts that it succeeds, and returns its trimmed stdout. The line is split at each
/// space and has no quoting.
#[track_caller]
pub fn run_ok(line: &str) -> String {
    run(line.split(' ')).ok().into()
}

/// Polls until `condition` is true. On timeout it panics with `description`.
#[track_caller]
pub fn eventually(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + test_timeout();
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {description}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

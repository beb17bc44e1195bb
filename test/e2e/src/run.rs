//! Running programs, and waiting for things.

use std::ffi::OsStr;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

/// Only so that a test that hangs ends. An emulated machine is slow.
fn patience() -> Duration {
    Duration::from_secs(
        std::env::var("WASMLSM_TEST_PATIENCE").map_or(300, |own| own.parse().expect("seconds")),
    )
}

/// How a program ended.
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
    /// Asserts success, and returns stdout without the space around it.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout.trim()
    }

    /// Asserts that stderr has `text`.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:#?}");
        self
    }

    /// Asserts a failure with `text` in stderr.
    #[track_caller]
    pub fn fails(&self, text: &str) -> &Self {
        assert_ne!(self.status, 0, "{self:#?}");
        self.says(text)
    }
}

/// `words` as a command that is killed if it hangs.
pub fn command<S: AsRef<OsStr>>(words: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--signal=KILL", &patience().as_secs().to_string()]).args(words);
    command.env("PATH", crate::node::search_path()).stdin(Stdio::null());
    command
}

/// Runs `words` to the end.
pub fn run<S: AsRef<OsStr>>(words: impl IntoIterator<Item = S>) -> Outcome {
    command(words).output().expect("`timeout` runs").into()
}

/// Runs a command line with no quoting in it, which must succeed, and returns its stdout.
#[track_caller]
pub fn must(line: &str) -> String {
    run(line.split(' ')).ok().into()
}

/// Waits until `holds`.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + patience();
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

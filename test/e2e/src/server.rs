//! An HTTP component that runs, and requests to it.

use std::io::Read;
use std::process::Stdio;
use std::thread::{JoinHandle, spawn};

use crate::{Outcome, Session, Task, command, eventually, must, run};

/// A server, which is killed when this is dropped.
pub struct Server {
    /// Its task.
    pub session: Session,
    /// Runs curl in the server's network namespace.
    curl: String,
}

impl Server {
    /// Starts `task`, which listens at `port`.
    pub fn start(task: &Task, port: u16) -> Self {
        let session = task.launch().deaf();
        let is_running =
            |row: &str| row.starts_with(&format!("{} ", session.id)) && row.contains("RUNNING");
        eventually("it runs", || {
            assert!(!session.stderr().contains("ctr: "), "{}", session.stderr());
            must("ctr task list").lines().any(is_running)
        });
        let curl = format!(
            "nsenter --net --target {} curl -sS --path-as-is -w |%{{http_code}}|%{{http_version}} http://127.0.0.1:{port}/",
            session.pid()
        );
        Self { session, curl }
    }

    /// `BODY|STATUS|VERSION`
    pub fn get(&self, path_and_flags: &str) -> String {
        self.begin(path_and_flags).join().unwrap()
    }

    /// The body of an answer that must be a success.
    #[track_caller]
    pub fn body(&self, path: &str) -> String {
        let answer = self.get(path);
        let body = answer.strip_suffix("|200|1.1");
        body.unwrap_or_else(|| panic!("{path} gave {answer}: {}", self.session.stderr())).into()
    }

    /// The same as [`Self::get`], in the background.
    pub fn begin(&self, path_and_flags: &str) -> JoinHandle<String> {
        let line = format!("{}{path_and_flags}", self.curl);
        spawn(move || run(line.split(' ')).stdout)
    }

    /// Starts a request, and returns once its body has begun with `start`. The thread gives the rest
    /// of curl's output, and its status.
    #[track_caller]
    pub fn begin_streaming(&self, path_and_flags: &str, start: &str) -> JoinHandle<Outcome> {
        let line = format!("{}{path_and_flags} --no-buffer", self.curl);
        let mut curl = command(line.split(' '));
        let mut curl = curl.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut received = String::new();
        let stdout = curl.stdout.as_mut().unwrap();
        stdout.take(start.len() as u64).read_to_string(&mut received).unwrap();
        let outcome = spawn(move || curl.wait_with_output().unwrap().into());
        assert_eq!(received, start, "{path_and_flags}: {}", self.session.stderr());
        outcome
    }

    /// Sends it SIGTERM, and waits.
    pub fn stop(self) -> Outcome {
        must(&format!("ctr task kill {}", self.session.id));
        self.session.wait()
    }
}

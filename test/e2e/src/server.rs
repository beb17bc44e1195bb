//! Starts an HTTP component and sends requests to it.

use std::io::Read;
use std::process::Stdio;
use std::thread::{JoinHandle, spawn};

use crate::{Outcome, Session, Task, command, eventually, run, run_ok};

/// A running HTTP component. Dropping it kills the task.
pub struct Server {
    /// The session of the server's task.
    pub session: Session,
    /// The start of a command line that runs curl in the server's network namespace.
    curl: String,
}

impl Server {
    /// Starts `task`, which listens on `port`, and waits until it is running.
    pub fn start(task: &Task, port: u16) -> Self {
        let session = task.launch().close_stdin();
        let is_running =
            |row: &str| row.starts_with(&format!("{} ", session.id)) && row.contains("RUNNING");
        eventually("the server is running", || {
            assert!(!session.stderr().contains("ctr: "), "{}", session.stderr());
            run_ok("ctr task list").lines().any(is_running)
        });
        let curl = format!(
            "nsenter --net --target {} curl -sS --path-as-is -w |%{{http_code}}|%{{http_version}} http://127.0.0.1:{port}/",
            session.pid()
        );
        Self { session, curl }
    }

    /// Sends a request and returns `BODY|STATUS|VERSION`. The path may be followed by curl flags.
    pub fn get(&self, path_and_flags: &str) -> String {
        self.start_request(path_and_flags).join().unwrap()
    }

    /// Sends a request, asserts that the status is 200, and returns the body.
    #[track_caller]
    pub fn body(&self, path: &str) -> String {
        let response = self.get(path);
        let body = response.strip_suffix("|200|1.1");
        body.unwrap_or_else(|| panic!("{path} gave {response}: {}", self.session.stderr())).into()
    }

    /// Like [`Self::get`], but sends the request on another thread.
    pub fn start_request(&self, path_and_flags: &str) -> JoinHandle<String> {
        let line = format!("{}{path_and_flags}", self.curl);
        spawn(move || run(line.split(' ')).stdout)
    }

    /// Like [`Self::get`], but also returns curl's exit status.
    pub fn run_curl(&self, path_and_flags: &str) -> Outcome {
        run(format!("{}{path_and_flags}", self.curl).split(' '))
    }

    /// Starts a request, and returns once the response body has begun with `start`. Joining the
    /// thread yields the rest of curl's output and its exit status.
    #[track_caller]
    pub fn start_streaming_request(
        &self,
        path_and_flags: &str,
        start: &str,
    ) -> JoinHandle<Outcome> {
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

    /// Sends SIGTERM to the server and waits for it to exit.
    pub fn stop(self) -> Outcome {
        run_ok(&format!("ctr task kill {}", self.session.id));
        self.session.wait()
    }
}

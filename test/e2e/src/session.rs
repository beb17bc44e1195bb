//! A conversation with a running probe.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use tempfile::NamedTempFile;

use crate::{Outcome, must};

/// How the layers say no.
const DENIALS: [&str; 3] = ["EACCES", "EPERM", "EROFS"];

/// A probe that takes operations from its stdin. It is stopped when this is dropped.
pub struct Session {
    /// Its container's id.
    pub id: String,
    client: Child,
    stdout: BufReader<ChildStdout>,
    stderr: NamedTempFile,
    stop: Box<dyn Fn() + Send>,
}

impl Session {
    /// Starts `client`, whose stdio is the probe's. `stop` must make it end.
    pub fn new(id: &str, mut client: Command, stop: impl Fn() + Send + 'static) -> Self {
        let stderr = NamedTempFile::new_in("/run").unwrap();
        let to_file = File::options().append(true).open(&stderr).unwrap();
        let mut client =
            client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(to_file).spawn().unwrap();
        let stdout = BufReader::new(client.stdout.take().unwrap());
        Self { id: id.into(), client, stdout, stderr, stop: Box::new(stop) }
    }

    /// Starts a probe on the node itself, outside any container.
    pub fn on_the_node() -> Self {
        Self::new("the node", crate::command([crate::paths::guests().join("probe")]), || ())
    }

    /// For a guest that reads no operation, and so must be stopped from outside.
    pub fn deaf(mut self) -> Self {
        self.client.stdin.take();
        self
    }

    /// Sends an operation that has no answer.
    pub fn tell(&mut self, operation: &str) {
        // If it has ended, the missing answer shows that, with its stderr.
        let _ = writeln!(self.client.stdin.as_mut().unwrap(), "{operation}");
    }

    /// The probe's answer to `operation`.
    #[track_caller]
    pub fn ask(&mut self, operation: &str) -> String {
        self.tell(operation);
        let mut answer = String::new();
        self.stdout.read_line(&mut answer).unwrap();
        assert!(
            !answer.is_empty(),
            "{} gave no answer to `{operation}`: {}",
            self.id,
            self.stderr()
        );
        answer.trim().into()
    }

    /// What follows `ok` in the answer to `operation`.
    #[track_caller]
    pub fn value(&mut self, operation: &str) -> String {
        let answer = self.ask(operation);
        answer.strip_prefix("ok ").unwrap_or_else(|| panic!("`{operation}` gave {answer}")).into()
    }

    /// Checks lines of `OPERATION -> ANSWER|ANSWER…`. `ok` alone stands for any success, and
    /// `denied` for each error by which a layer refuses.
    #[track_caller]
    pub fn expect(&mut self, table: &str) -> &mut Self {
        let mut wrong = Vec::new();
        for line in table.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (operation, wanted) = line.rsplit_once(" -> ").expect("a line has an arrow");
            let answer = self.ask(operation);
            let fits = |wanted: &str| match wanted {
                "ok" => answer.starts_with("ok"),
                "denied" => DENIALS.contains(&&*answer),
                exact => answer == exact,
            };
            if !wanted.split('|').any(fits) {
                wrong.push(format!("{line}, but got {answer}"));
            }
        }
        assert!(
            wrong.is_empty(),
            "in {}:\n{}\nstderr:\n{}",
            self.describe(),
            wrong.join("\n"),
            self.stderr()
        );
        self
    }

    fn describe(&self) -> String {
        let line = std::fs::read_to_string(format!("/proc/{}/cmdline", self.client.id()))
            .unwrap_or_default();
        line.split('\0').skip(4).collect::<Vec<_>>().join(" ")
    }

    /// What has come on stderr so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into()
    }

    /// The pid of the task's init, as `ctr` has it.
    pub fn pid(&self) -> i32 {
        let tasks = must("ctr task list");
        let row = tasks
            .lines()
            .map(|row| row.split_whitespace().collect::<Vec<_>>())
            .find(|row| row[0] == self.id);
        row.expect("the task is listed")[1].parse().unwrap()
    }

    /// Starts a further probe in the same task.
    pub fn exec(&self, flags: &str, program: &str) -> Self {
        let line = format!(
            "ctr task exec --exec-id exec{} {flags} {} {program}",
            program.replace('/', "-"),
            self.id
        );
        Self::new(&self.id, crate::command(line.split_whitespace()), || ())
    }

    /// Waits for it to end by itself.
    pub fn wait(mut self) -> Outcome {
        let mut stdout = String::new();
        self.stdout.read_to_string(&mut stdout).unwrap();
        let stdin = self.client.stdin.take();
        let status = self.client.wait().unwrap().code().unwrap_or(-1);
        drop(stdin);
        Outcome { status, stdout, stderr: self.stderr() }
    }

    /// Ends the probe's stdin, and so the probe.
    pub fn close(mut self) -> Outcome {
        self.client.stdin.take();
        self.wait()
    }

    /// Tells it to exit, and waits.
    pub fn finish(mut self) -> Outcome {
        self.tell("exit 0");
        self.wait()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if matches!(self.client.try_wait(), Ok(None)) {
            if std::thread::panicking() || self.client.stdin.is_none() {
                (self.stop)();
            }
            if self.client.stdin.is_some() {
                self.tell("exit 0");
            }
            let _ = self.client.wait();
        }
    }
}

//! Attaches strace to a running process, so that a test can delay it at a chosen system call.

use std::fs;
use std::process::{Child, Command, Stdio};

use wasmlsm_e2e::{TempTree, eventually, node};

/// An attached strace. Dropping it detaches, which lets the traced processes continue.
pub struct Strace {
    process: Child,
    log: TempTree,
}

impl Strace {
    /// Attaches to `pid` with the strace options `flags`, and waits until the process is traced.
    pub fn attach(pid: i32, flags: &[&str]) -> Self {
        let log = TempTree::new("calls=");
        let mut strace = Command::new("strace");
        strace.args(flags).args(["-qq", "-p", &pid.to_string(), "-o"]).arg(log.path("calls"));
        let process = strace.stderr(Stdio::null()).spawn().unwrap();
        eventually("strace has attached", || node::status_of(pid, "TracerPid") != "0");
        Self { process, log }
    }

    /// Returns the trace output so far.
    pub fn calls(&self) -> String {
        fs::read_to_string(self.log.path("calls")).unwrap()
    }
}

impl Drop for Strace {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

//! strace, with which a test holds a process back at a system call.

use std::fs;
use std::process::{Child, Command, Stdio};

use wasmlsm_e2e::{Tree, eventually, node};

/// An attached strace. Dropping it lets the traced processes go on.
pub struct Strace {
    process: Child,
    log: Tree,
}

impl Strace {
    pub fn attach(pid: i32, flags: &[&str]) -> Self {
        let log = Tree::new("calls=");
        let mut strace = Command::new("strace");
        strace.args(flags).args(["-qq", "-p", &pid.to_string(), "-o"]).arg(log.path("calls"));
        let process = strace.stderr(Stdio::null()).spawn().unwrap();
        eventually("strace has attached", || node::status_of(pid, "TracerPid") != "0");
        Self { process, log }
    }

    /// What it has traced so far.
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

//! Collects every child of the server, orphans included, and tells whoever asked how each ended.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::Mutex;

use anyhow::Result;
use containerd_shim::monitor::{self, Subscription, Topic};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, WaitOptions};

use crate::process::lock;

/// While it is held, no child is collected.
static SPAWNING: Mutex<()> = Mutex::new(());

/// Starts collecting. From then on nothing else in this process may wait for a child.
pub fn start() -> io::Result<()> {
    std::thread::Builder::new().name("reaper".into()).spawn(collect).map(drop)
}

fn collect() {
    loop {
        let ended =
            rustix::process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        // With no child, the zygote has been killed. Orphans may still come.
        if ended.is_err_and(|error| error != Errno::INTR) {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        let _no_spawning = lock(&SPAWNING);
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let signalled = status.terminating_signal().map(|signal| 128 + signal);
            if let Some(status) = status.exit_status().or(signalled) {
                let _ = monitor::monitor_notify_by_pid(pid.as_raw_pid(), status);
            }
        }
    }
}

/// Starts `command`, and returns it with a pidfd. A spawn that fails waits for its own child.
pub fn spawn(command: &mut Command) -> io::Result<(Child, OwnedFd)> {
    let _no_collecting = lock(&SPAWNING);
    let child = command.spawn()?;
    let handle = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    Ok((child, handle))
}

/// Every exit from now on. Take it before the process of interest is made.
pub struct Exits(Subscription);

impl Exits {
    pub fn from_now() -> Result<Self> {
        Ok(Self(monitor::monitor_subscribe(Topic::Pid)?))
    }

    /// Waits for `pid`, and returns its exit status, or 128 and its signal.
    pub fn wait(self, pid: Pid) -> i32 {
        monitor::wait_pid(pid.as_raw_pid(), self.0)
    }
}

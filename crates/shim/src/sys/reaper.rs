//! Reaps every child of the server, including orphans, and reports the exit statuses to
//! subscribers.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::Mutex;

use anyhow::Result;
use containerd_shim::monitor::{self, Subscription, Topic};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, WaitOptions};

use super::lock;

/// No child is reaped while this lock is held.
static SPAWNING: Mutex<()> = Mutex::new(());

/// Starts the reaper thread. From then on, no other code in this process may wait for a child.
pub fn start() -> io::Result<()> {
    std::thread::Builder::new().name("reaper".into()).spawn(reap_forever).map(drop)
}

fn reap_forever() {
    loop {
        let ended =
            rustix::process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        // The server has no child only if the zygote has been killed. Orphans may still be
        // reparented to it later.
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

/// Starts `command`, and returns the child with its pidfd. The reaper is paused meanwhile, because
/// a failed `spawn` waits for its own child.
pub fn spawn(command: &mut Command) -> io::Result<(Child, OwnedFd)> {
    let _no_reaping = lock(&SPAWNING);
    let child = command.spawn()?;
    let pidfd = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    Ok((child, pidfd))
}

/// A subscription to the exits of all children. It must be created before the process of interest
/// is.
pub struct ExitMonitor(Subscription);

impl ExitMonitor {
    pub fn subscribe() -> Result<Self> {
        Ok(Self(monitor::monitor_subscribe(Topic::Pid)?))
    }

    /// Waits for `pid`, and returns its exit status, or 128 plus the number of the signal that
    /// killed it.
    pub fn wait(self, pid: Pid) -> i32 {
        monitor::wait_pid(pid.as_raw_pid(), self.0)
    }
}

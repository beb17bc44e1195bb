//! Detects when the OOM killer kills a process of a task.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::process::Pid;

/// A subscription to the OOM kills in a task's memory cgroup.
pub struct OomWatch {
    /// The file that has the `oom_kill` count. Under cgroup v2 this file can be polled.
    counts: File,
    /// Under cgroup v1, the eventfd that the kernel signals just before it kills a process.
    notifications: Option<OwnedFd>,
}

impl OomWatch {
    pub fn of(pid: Pid) -> Result<Self> {
        let groups = super::cgroups_of(pid.as_raw_pid())?;
        let cgroup_with = |wanted: &str| {
            groups.iter().find(|(controllers, _)| controllers.split(',').any(|name| name == wanted))
        };
        let Some((_, directory)) = cgroup_with("memory") else {
            let (_, directory) = cgroup_with("").context("the task is in no memory cgroup")?;
            return Ok(Self {
                counts: File::open(directory.join("memory.events"))?,
                notifications: None,
            });
        };
        let counts = File::open(directory.join("memory.oom_control"))?;
        let notifications =
            rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        fs::write(
            directory.join("cgroup.event_control"),
            format!("{} {}", notifications.as_raw_fd(), counts.as_raw_fd()),
        )?;
        Ok(Self { counts, notifications: Some(notifications) })
    }

    fn kills(&self) -> Option<u64> {
        let mut text = [0; 512];
        let length = self.counts.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length])
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }

    /// Calls `report` for each kill until the pidfd `init` shows an exit. Clients must receive the
    /// last OOM event before the exit event.
    pub fn report_until_exit(self, init: BorrowedFd<'_>, report: impl Fn()) {
        let mut reported = 0;
        loop {
            let source = match &self.notifications {
                Some(notifications) => {
                    PollFd::from_borrowed_fd(notifications.as_fd(), PollFlags::IN)
                }
                None => PollFd::new(&self.counts, PollFlags::PRI),
            };
            let mut poll_fds = [PollFd::from_borrowed_fd(init, PollFlags::IN), source];
            let polled = rustix::io::retry_on_intr(|| rustix::event::poll(&mut poll_fds, None));
            let noticed = self
                .notifications
                .as_ref()
                .is_some_and(|eventfd| rustix::io::read(eventfd, &mut [0; 8]).is_ok());
            // The count cannot be read once the cgroup has been removed.
            let Some(kills) = self.kills() else { return };
            if kills > reported || noticed {
                reported = kills.max(reported + 1);
                report();
            }
            if polled.is_err() || !poll_fds[0].revents().is_empty() {
                return;
            }
        }
    }
}

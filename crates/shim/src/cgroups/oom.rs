//! Notices when the kernel kills a process of a task for want of memory.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::process::Pid;

pub struct OomWatch {
    /// A file with an `oom_kill` count. Under cgroup v2 it can be polled itself.
    counts: File,
    /// Under cgroup v1, what the kernel signals just before it kills.
    notices: Option<OwnedFd>,
}

impl OomWatch {
    pub fn of(pid: Pid) -> Result<Self> {
        let groups = super::groups_of(pid.as_raw_pid())?;
        let with =
            |wanted: &str| groups.iter().find(|(own, _)| own.split(',').any(|name| name == wanted));
        let Some((_, folder)) = with("memory") else {
            let (_, folder) = with("").context("the task is in no memory cgroup")?;
            return Ok(Self { counts: File::open(folder.join("memory.events"))?, notices: None });
        };
        let counts = File::open(folder.join("memory.oom_control"))?;
        let notices = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        fs::write(
            folder.join("cgroup.event_control"),
            format!("{} {}", notices.as_raw_fd(), counts.as_raw_fd()),
        )?;
        Ok(Self { counts, notices: Some(notices) })
    }

    fn kills(&self) -> Option<u64> {
        let mut text = [0; 512];
        let length = self.counts.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length])
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }

    /// Calls `report` for each kill until `init` ends. Clients need the last before they hear of that.
    pub fn report_until_exit(self, init: BorrowedFd<'_>, report: impl Fn()) {
        let mut reported = 0;
        loop {
            let source = match &self.notices {
                Some(notices) => PollFd::from_borrowed_fd(notices.as_fd(), PollFlags::IN),
                None => PollFd::new(&self.counts, PollFlags::PRI),
            };
            let mut both = [PollFd::from_borrowed_fd(init, PollFlags::IN), source];
            let polled = rustix::io::retry_on_intr(|| rustix::event::poll(&mut both, None));
            let noticed =
                self.notices.as_ref().is_some_and(|own| rustix::io::read(own, &mut [0; 8]).is_ok());
            // The group is gone.
            let Some(kills) = self.kills() else { return };
            if kills > reported || noticed {
                reported = kills.max(reported + 1);
                report();
            }
            if polled.is_err() || !both[0].revents().is_empty() {
                return;
            }
        }
    }
}

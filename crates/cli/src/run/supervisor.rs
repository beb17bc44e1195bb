//! The process that stays outside the sandbox.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use wasmlsm_audit::{Event, Inbox, Recorder};

use crate::support::access_summary::Summary;

const PASSED_ON: [libc::c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// The guest's pid, until it is collected.
static GUEST: AtomicI32 = AtomicI32::new(0);

pub struct Supervisor {
    pub guest: Pid,
    pub handle: Arc<OwnedFd>,
}

extern "C" fn pass_on(signal: libc::c_int) {
    match (Pid::from_raw(GUEST.load(Ordering::SeqCst)), Signal::from_named_raw(signal)) {
        (Some(guest), Some(signal)) => drop(rustix::process::kill_process(guest, signal)),
        _ => wasmlsm_guest::exit(128 + signal),
    }
}

impl Supervisor {
    /// Returns `None` in the new process, which dies with this one.
    pub fn fork() -> Result<Option<Self>> {
        let own = rustix::process::getpid();
        // SAFETY: this process has one thread: those of a compile have been joined.
        let forked = unsafe { libc::fork() };
        ensure!(forked >= 0, "cannot start the guest's process: {}", io::Error::last_os_error());
        let Some(guest) = Pid::from_raw(forked) else {
            if rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).is_err()
                || rustix::process::getppid() != Some(own)
            {
                wasmlsm_guest::exit(1);
            }
            return Ok(None);
        };
        GUEST.store(forked, Ordering::SeqCst);
        for signal in PASSED_ON {
            // SAFETY: the handler calls only `kill` and `_exit`, which are safe in one.
            unsafe {
                libc::signal(signal, pass_on as extern "C" fn(libc::c_int) as libc::sighandler_t)
            };
        }
        Ok(Some(Self {
            guest,
            handle: Arc::new(rustix::process::pidfd_open(guest, PidfdFlags::empty())?),
        }))
    }

    /// Waits for `inbox`, if there is one, and returns whether the guest has ended.
    fn has_ended(&self, inbox: Option<&Inbox>, limit: Option<Duration>) -> bool {
        let all = [self.handle.as_fd()].into_iter().chain(inbox.map(AsFd::as_fd));
        let mut all: Vec<_> = all.map(|own| PollFd::from_borrowed_fd(own, PollFlags::IN)).collect();
        let _ = rustix::event::poll(
            &mut all,
            limit.and_then(|own| Timespec::try_from(own).ok()).as_ref(),
        );
        !all[0].revents().is_empty()
    }

    /// Records until the guest has ended, and returns its status. If not `summarised`, the summary is empty.
    pub fn wait(
        &self,
        mut inbox: Inbox,
        mut recorder: Recorder,
        summarised: bool,
    ) -> Result<(i32, Summary)> {
        let mut summary = Summary::default();
        let mut take = |recorder: &mut Recorder, event: Event| {
            if summarised {
                summary.add(&event);
            }
            recorder.record(event);
        };
        while !self.has_ended(
            Some(&inbox),
            recorder.due().map(|due| due.saturating_duration_since(Instant::now())),
        ) {
            let began = Instant::now();
            inbox.read(|event| take(&mut recorder, event));
            self.has_ended(None, Some(recorder.settle(began)));
        }
        inbox.finish(|event| take(&mut recorder, event));
        recorder.finish();
        GUEST.store(0, Ordering::SeqCst);
        let (_, status) = rustix::process::waitpid(Some(self.guest), WaitOptions::empty())?
            .context("the guest is lost")?;
        Ok((crate::support::compilation::exit_code(ExitStatus::from_raw(status.as_raw())), summary))
    }
}

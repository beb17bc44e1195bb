//! The parent of the guest's process. It stays outside the sandbox, forwards signals to the guest,
//! and writes the audit log.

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
use wasmlsm_audit::{Event, EventReceiver, Recorder};

use crate::support::access_summary::Summary;

const FORWARDED_SIGNALS: [libc::c_int; 4] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// The guest's pid for the signal handler, or 0 when there is no guest.
static GUEST_PID: AtomicI32 = AtomicI32::new(0);

/// A handle to the guest's process.
pub struct Supervisor {
    pub guest: Pid,
    pub pidfd: Arc<OwnedFd>,
}

extern "C" fn forward_signal(signal: libc::c_int) {
    match (Pid::from_raw(GUEST_PID.load(Ordering::SeqCst)), Signal::from_named_raw(signal)) {
        (Some(guest), Some(signal)) => drop(rustix::process::kill_process(guest, signal)),
        _ => wasmlsm_guest::exit(128 + signal),
    }
}

impl Supervisor {
    /// Forks the guest's process. Returns `None` in that process, which is killed if this one dies.
    pub fn fork() -> Result<Option<Self>> {
        let parent = rustix::process::getpid();
        // SAFETY: this process has one thread, because the threads of a compile have been joined.
        let forked = unsafe { libc::fork() };
        ensure!(forked >= 0, "cannot start the guest's process: {}", io::Error::last_os_error());
        let Some(guest) = Pid::from_raw(forked) else {
            if rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).is_err()
                || rustix::process::getppid() != Some(parent)
            {
                wasmlsm_guest::exit(1);
            }
            return Ok(None);
        };
        GUEST_PID.store(forked, Ordering::SeqCst);
        for signal in FORWARDED_SIGNALS {
            // SAFETY: the handler calls only `kill` and `_exit`, which are async-signal-safe.
            unsafe {
                libc::signal(
                    signal,
                    forward_signal as extern "C" fn(libc::c_int) as libc::sighandler_t,
                )
            };
        }
        Ok(Some(Self {
            guest,
            pidfd: Arc::new(rustix::process::pidfd_open(guest, PidfdFlags::empty())?),
        }))
    }

    /// Waits until the guest exits, `receiver` has events or `timeout` passes, and returns whether
    /// the guest has exited.
    fn poll_for_exit(&self, receiver: Option<&EventReceiver>, timeout: Option<Duration>) -> bool {
        let poll_fds = [self.pidfd.as_fd()].into_iter().chain(receiver.map(AsFd::as_fd));
        let mut poll_fds: Vec<_> =
            poll_fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = rustix::event::poll(
            &mut poll_fds,
            timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
        );
        !poll_fds[0].revents().is_empty()
    }

    /// Records the guest's events until it exits, and returns its exit status. The summary is empty
    /// unless `summarised` is set.
    pub fn wait(
        &self,
        mut receiver: EventReceiver,
        mut recorder: Recorder,
        summarised: bool,
    ) -> Result<(i32, Summary)> {
        let mut summary = Summary::default();
        let mut record = |recorder: &mut Recorder, event: Event| {
            if summarised {
                summary.add(&event);
            }
            recorder.record(event);
        };
        while !self.poll_for_exit(
            Some(&receiver),
            recorder.next_flush_at().map(|due| due.saturating_duration_since(Instant::now())),
        ) {
            let began = Instant::now();
            receiver.read(|event| record(&mut recorder, event));
            self.poll_for_exit(None, Some(recorder.flush_and_throttle(began)));
        }
        receiver.finish(|event| record(&mut recorder, event));
        recorder.finish();
        GUEST_PID.store(0, Ordering::SeqCst);
        let (_, status) = rustix::process::waitpid(Some(self.guest), WaitOptions::empty())?
            .context("the guest's process cannot be waited for")?;
        Ok((crate::support::compilation::exit_code(ExitStatus::from_raw(status.as_raw())), summary))
    }
}

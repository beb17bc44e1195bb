//! The state of one process of a task, which is its init or an exec'd process.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

use super::error::TaskError;
use super::pending_process::{KillOnDrop, PendingProcess};
use crate::protocol::ServerEnd;
use crate::stdio::{ProcessIo, StdioPaths};
use crate::sys::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProcessState {
    Created,
    Running,
    Exited(Exit),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Exit {
    pub status: u32,
    pub at: SystemTime,
}

pub struct Process {
    pub paths: StdioPaths,
    pub streams: ProcessIo,
    /// Setting this cancels a start that is still waiting for its code to be compiled.
    pub cancelled: Arc<AtomicBool>,
    /// The pid and the pidfd. An exec'd process has neither until it is started.
    identity: OnceLock<(Pid, KillOnDrop)>,
    /// The socket to the process, which is kept only until the process is started.
    channel: Mutex<Option<ServerEnd>>,
    state: Mutex<ProcessState>,
    changed: Condvar,
    /// This is locked across a change of state and its event, so that events are published in order.
    transition: Mutex<()>,
}

impl Process {
    pub fn new(paths: StdioPaths) -> Self {
        Self {
            paths,
            streams: ProcessIo::default(),
            cancelled: Arc::default(),
            identity: OnceLock::new(),
            channel: Mutex::default(),
            state: Mutex::new(ProcessState::Created),
            changed: Condvar::new(),
            transition: Mutex::default(),
        }
    }

    /// Takes ownership of the `pending` process, and starts copying its streams.
    pub fn adopt(&self, pending: PendingProcess) -> Result<Pid> {
        let PendingProcess { pid, channel, terminal, pidfd, .. } = pending;
        self.streams.connect(terminal)?;
        self.identity.set((pid, pidfd)).map_err(|_| anyhow!("the process exists already"))?;
        *lock(&self.channel) = Some(channel);
        Ok(pid)
    }

    /// Cancels the compile that the start of this process may be waiting for.
    pub fn cancel_start(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
    }

    pub fn take_channel(&self) -> Result<ServerEnd> {
        lock(&self.channel)
            .take()
            .context(TaskError::FailedPrecondition("the process has been started already"))
    }

    /// Returns the pid, or 0 if the process has not been forked yet.
    pub fn pid(&self) -> u32 {
        self.identity.get().map_or(0, |(pid, _)| pid.as_raw_pid().cast_unsigned())
    }

    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.identity.get().map(|(_, pidfd)| pidfd.0.as_fd())
    }

    pub fn lock_transition(&self) -> MutexGuard<'_, ()> {
        lock(&self.transition)
    }

    pub fn state(&self) -> ProcessState {
        *lock(&self.state)
    }

    pub fn set_state(&self, state: ProcessState) {
        *lock(&self.state) = state;
        self.changed.notify_all();
    }

    pub fn wait(&self) -> Exit {
        let mut state = lock(&self.state);
        loop {
            if let ProcessState::Exited(exit) = *state {
                return exit;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pidfd = self
            .pidfd()
            .context(TaskError::FailedPrecondition("the process has not been started"))?;
        match rustix::process::pidfd_send_signal(pidfd, signal) {
            Err(Errno::SRCH) => Err(TaskError::NotFound("process already finished".into()).into()),
            result => result.context("cannot signal the process"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process() -> Process {
        let (stdin, stdout, stderr) = Default::default();
        Process::new(StdioPaths { stdin, stdout, stderr, terminal: false })
    }

    #[test]
    fn every_waiter_gets_the_exit_status_whether_it_comes_early_or_late() {
        let (process, exit) = (process(), Exit { status: 3, at: SystemTime::now() });
        std::thread::scope(|scope| {
            let early = scope.spawn(|| process.wait());
            process.set_state(ProcessState::Running);
            process.set_state(ProcessState::Exited(exit));
            assert_eq!(early.join().unwrap(), exit);
        });
        assert_eq!(process.wait(), exit);
    }

    #[test]
    fn a_process_that_was_never_forked_cannot_be_signalled() {
        let error = process().signal(Signal::KILL).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(TaskError::FailedPrecondition(_))));
    }
}

//! One process of a task, init or exec'd, from its first word to its exit.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::channel::Channel;
use crate::service::Refusal;
use crate::stdio::{Addresses, Streams};

/// A process that has reported in, and that is killed unless someone adopts it.
pub struct Newborn {
    pub pid: Pid,
    /// Its pid in the container.
    pub inner_pid: i32,
    pub channel: Channel,
    pub terminal: Option<OwnedFd>,
    pidfd: KillOnDrop,
}

struct KillOnDrop(OwnedFd);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.0, Signal::KILL);
    }
}

impl Newborn {
    pub const DIED: &str = "the task's process died while it was being set up; if it has a memory \
                            or pids limit, raise that";

    /// Calls `attend` on the process that `launch` makes. `launch` need not return before that,
    /// and `abort` must make it return if the process never reports in.
    pub fn during<T>(
        channel: Channel,
        (launch, abort): (impl FnOnce() -> Result<()> + Send, impl FnOnce()),
        attend: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<(Self, T)> {
        std::thread::scope(|scope| {
            let launching = std::thread::Builder::new().spawn_scoped(scope, launch)?;
            let attended =
                Self::await_first_word(channel).inspect_err(|_| abort()).and_then(|newborn| {
                    newborn
                        .map(|newborn| attend(&newborn).map(|outcome| (newborn, outcome)))
                        .transpose()
                });
            let launched = launching.join().unwrap_or_else(|_| Err(anyhow!("the launch panicked")));
            // If we gave up, the launch failed for that reason, and ours is the error to show.
            let attended = attended?;
            launched?;
            attended.context(Self::DIED)
        })
    }

    fn await_first_word(channel: Channel) -> Result<Option<Self>> {
        let Some(mut hello) = channel.outcome::<i32>()? else { return Ok(None) };
        let pid = hello.sender.context("the kernel did not name the task's process")?;
        // It waits for our answer, so the pid is still its own.
        let pidfd = KillOnDrop(rustix::process::pidfd_open(pid, PidfdFlags::empty())?);
        Ok(Some(Self {
            pid,
            inner_pid: hello.message,
            channel,
            terminal: hello.descriptors.next(),
            pidfd,
        }))
    }

    pub fn handle(&self) -> Result<OwnedFd> {
        Ok(self.pidfd.0.try_clone()?)
    }

    pub fn threads(&self) -> Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/task", self.pid))?.count())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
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
    pub addresses: Addresses,
    pub streams: Streams,
    /// Set to give up on a start that is still waiting for its code.
    pub cancelled: Arc<AtomicBool>,
    /// An exec'd process has none until it is started.
    identity: OnceLock<(Pid, KillOnDrop)>,
    /// Until the process is started.
    channel: Mutex<Option<Channel>>,
    phase: Mutex<Phase>,
    changed: Condvar,
    /// Held across a change of phase and its event, so that events are in order.
    turn: Mutex<()>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Process {
    pub fn new(addresses: Addresses) -> Self {
        Self {
            addresses,
            streams: Streams::default(),
            cancelled: Arc::default(),
            identity: OnceLock::new(),
            channel: Mutex::default(),
            phase: Mutex::new(Phase::Created),
            changed: Condvar::new(),
            turn: Mutex::default(),
        }
    }

    /// Makes `newborn` this process, and starts copying its streams.
    pub fn adopt(&self, newborn: Newborn) -> Result<Pid> {
        let Newborn { pid, channel, terminal, pidfd, .. } = newborn;
        self.streams.connect(terminal)?;
        self.identity.set((pid, pidfd)).map_err(|_| anyhow!("the process exists already"))?;
        *lock(&self.channel) = Some(channel);
        Ok(pid)
    }

    /// Ends the compile that its start may be waiting for.
    pub fn cancel_start(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
    }

    pub fn take_channel(&self) -> Result<Channel> {
        lock(&self.channel).take().context(Refusal::State("the process has been started already"))
    }

    /// 0 if it has none yet.
    pub fn pid(&self) -> u32 {
        self.identity.get().map_or(0, |(pid, _)| pid.as_raw_pid().cast_unsigned())
    }

    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        self.identity.get().map(|(_, pidfd)| pidfd.0.as_fd())
    }

    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    pub fn phase(&self) -> Phase {
        *lock(&self.phase)
    }

    pub fn enter(&self, phase: Phase) {
        *lock(&self.phase) = phase;
        self.changed.notify_all();
    }

    pub fn wait(&self) -> Exit {
        let mut phase = lock(&self.phase);
        loop {
            if let Phase::Exited(exit) = *phase {
                return exit;
            }
            phase = self.changed.wait(phase).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let handle = self.handle().context(Refusal::State("the process has not been started"))?;
        match rustix::process::pidfd_send_signal(handle, signal) {
            Err(Errno::SRCH) => Err(Refusal::Missing("process already finished".into()).into()),
            result => result.context("cannot signal the process"),
        }
    }
}

//! Carries what the server's other threads have for a task's audit thread.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::event::EventfdFlags;
use wasmlsm_audit::Event;

use super::calls::Listener;
use super::kernel::KernelEvents;
use crate::sys::lock;

pub enum Request {
    /// Logs a denial that the server itself has made.
    Record(Box<Event>),
    /// Answers the seccomp notifications of a new process.
    Listen(Listener),
    /// Replaces the subscription of a Wasm task, which is about to run a native program.
    Watch(Box<KernelEvents>),
}

/// A queue whose descriptor is readable while it has requests.
#[derive(Clone)]
pub struct Requests(Arc<(Mutex<Vec<Request>>, OwnedFd)>);

impl Requests {
    pub fn new() -> rustix::io::Result<Self> {
        let signal = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new((Mutex::default(), signal))))
    }

    pub fn push(&self, request: Request) {
        lock(&self.0.0).push(request);
        let _ = rustix::io::write(self, &1_u64.to_ne_bytes());
    }

    pub fn take_all(&self) -> Vec<Request> {
        let _ = rustix::io::read(self, &mut [0; size_of::<u64>()]);
        std::mem::take(&mut lock(&self.0.0))
    }
}

impl AsFd for Requests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}

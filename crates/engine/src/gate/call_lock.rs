//! The lock under which the gate runs file calls one at a time.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Notify;

/// An asynchronous lock that keeps no queue.
///
/// A fair lock hands itself to the next waiter, whether or not that waiter is being polled. A WASI
/// 0.3 guest can start a file call and then leave it unpolled, by computing or by making a WASI 0.2
/// call. A fair lock would then stall the file calls of every instance.
#[derive(Debug, Default)]
pub(super) struct CallLock {
    is_locked: AtomicBool,
    released: Notify,
}

/// Releases the [`CallLock`] when it is dropped.
#[derive(Debug)]
pub(crate) struct CallGuard<'a>(&'a CallLock);

impl CallLock {
    /// Takes the lock. If it is free, the first poll takes it.
    pub async fn lock(&self) -> CallGuard<'_> {
        loop {
            // This future sees every release from its creation on, so none is missed.
            let released = self.released.notified();
            if !self.is_locked.swap(true, Ordering::SeqCst) {
                return CallGuard(self);
            }
            released.await;
        }
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.is_locked.store(false, Ordering::SeqCst);
        self.0.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn a_waiter_that_is_not_polled_keeps_nobody_else_out() {
        let (lock, context) = (CallLock::default(), &mut Context::from_waker(Waker::noop()));
        let first = pin!(lock.lock()).poll(context);
        let mut waiter = pin!(lock.lock());
        assert!(first.is_ready() && waiter.as_mut().poll(context).is_pending());
        drop(first);
        let third = pin!(lock.lock()).poll(context);
        assert!(third.is_ready() && waiter.as_mut().poll(context).is_pending());
        drop(third);
        assert!(waiter.poll(context).is_ready());
    }
}

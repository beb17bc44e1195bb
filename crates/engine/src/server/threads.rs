//! Runs guests on threads other than those that serve the connections.
//!
//! A guest's calls can block their thread for any length of time: on a stalled mount, or on a pipe
//! that nobody reads. Most requests are short, however, and with a thread for each, the kernel lets
//! some of them wait several times as long as the others. So one thread for each processor polls the
//! guests in order, and a thread whose poll takes long is replaced with another.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use async_task::Runnable;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

/// A thread exits if it has had no work for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A thread whose poll has taken this long is replaced, if other guests are waiting.
pub(super) const LONG_POLL: Duration = Duration::from_millis(1);

/// An executor whose futures may block. The caller limits how many there are.
pub(super) struct GuestThreads {
    state: Mutex<State>,
    processors: usize,
    runtime: Handle,
    /// Tells [`Self::replace_slow_threads`] that a guest is ready and has no thread.
    backlog: Notify,
}

#[derive(Default)]
struct State {
    /// The guests that can go on, with the one that has waited longest first.
    ready: VecDeque<Runnable>,
    /// The threads that are in a poll and have not been replaced, and when each poll began.
    polling: Vec<(ThreadId, Instant)>,
    /// How many threads have been woken or started, and have not yet looked for a guest.
    waking: usize,
    /// The threads that are parked. The most recently used one is last.
    idle: Vec<Thread>,
}

impl State {
    fn working(&self) -> usize {
        self.polling.len() + self.waking
    }

    /// Whether no thread can be expected to look for a guest soon.
    fn is_stalled(&self) -> bool {
        self.waking == 0 && self.polling.iter().all(|(_, since)| since.elapsed() >= LONG_POLL)
    }

    fn has_backlog(&self) -> bool {
        self.ready.len() > self.waking
    }
}

impl GuestThreads {
    /// Creates an executor whose futures can use the current runtime's sockets and timers.
    pub fn start() -> Arc<Self> {
        let runtime = Handle::current();
        let (state, backlog) = Default::default();
        let processors = rustix::thread::sched_getaffinity(None)
            .map_or_else(|_| runtime.metrics().num_workers(), |set| set.count() as usize);
        let threads = Arc::new(Self { state, processors, runtime, backlog });
        tokio::spawn(threads.clone().replace_slow_threads());
        threads
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `future`, whose output arrives after it has been dropped. Fails if every thread is in a
    /// long poll and no other can be started.
    pub fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        future: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<oneshot::Receiver<T>> {
        let mut state = self.state();
        if state.is_stalled() && state.idle.is_empty() {
            self.start_thread(&mut state)?;
        }
        drop(state);

        let ((sender, output), threads) = (oneshot::channel(), self.clone());
        let guest = async move {
            let output = future.await;
            let _ = sender.send(output);
        };
        let schedule = move |guest| {
            let mut state = threads.state();
            state.ready.push_back(guest);
            threads.add_thread(state, threads.processors);
        };
        // A panic is caught and dropped with the task, so the thread goes on.
        let (guest, task) =
            async_task::Builder::new().propagate_panic(true).spawn(|()| guest, schedule);
        task.detach();
        guest.schedule();
        Ok(output)
    }

    fn start_thread(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let threads = self.clone();
        thread::Builder::new().spawn(move || threads.work())?;
        state.waking += 1;
        Ok(())
    }

    /// Wakes or starts a thread if a guest needs one and fewer than `limit` are working. Returns
    /// whether it has.
    fn add_thread(self: &Arc<Self>, mut state: MutexGuard<'_, State>, limit: usize) -> bool {
        if !state.has_backlog() {
            return false;
        }
        if state.working() < limit {
            if let Some(thread) = state.idle.pop() {
                state.waking += 1;
                drop(state);
                thread.unpark();
                return true;
            } else if self.start_thread(&mut state).is_ok() {
                return true;
            }
        }
        drop(state);
        self.backlog.notify_one();
        false
    }

    /// Keeps guests from waiting behind those that block or compute. It sleeps while none waits.
    async fn replace_slow_threads(self: Arc<Self>) {
        loop {
            self.backlog.notified().await;
            tokio::time::sleep(LONG_POLL).await;
            let mut state = self.state();
            state.polling.retain(|(_, since)| since.elapsed() < LONG_POLL);
            // If every poll is long, the next ones probably are too, so each guest gets a thread.
            let limit = if state.working() == 0 { usize::MAX } else { self.processors };
            drop(state);
            while self.add_thread(self.state(), limit) {}
        }
    }

    fn work(&self) {
        let this = thread::current();
        loop {
            let mut state = self.state();
            state.waking -= 1;
            while let Some(guest) = state.ready.pop_front() {
                state.polling.push((this.id(), Instant::now()));
                drop(state);
                // This also limits how much a poll can do with sockets that are always ready.
                self.runtime.block_on(async { guest.run() });
                state = self.state();
                state.polling.retain(|(thread, _)| *thread != this.id());
                if state.working() >= self.processors {
                    break;
                }
            }
            state.idle.push(this.clone());
            drop(state);
            if !self.park(this.id()) {
                return;
            }
        }
    }

    /// Waits until this thread is taken from the idle ones. Returns `false` if it is not needed.
    fn park(&self, this: ThreadId) -> bool {
        let since = Instant::now();
        loop {
            thread::park_timeout(IDLE_TIMEOUT);
            let mut state = self.state();
            match state.idle.iter().position(|thread| thread.id() == this) {
                None => return true,
                Some(index) if since.elapsed() >= IDLE_TIMEOUT => {
                    state.idle.remove(index);
                    return false;
                }
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn with_threads(test: impl AsyncFnOnce(Arc<GuestThreads>)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let test = async { test(GuestThreads::start()).await };
        let finished =
            runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await });
        finished.expect("no guest waits forever");
    }

    #[test]
    fn guests_that_block_their_threads_all_run_at_once() {
        with_threads(async |threads| {
            let barrier = Arc::new(Barrier::new(50));
            let block = |barrier: Arc<Barrier>| async move { barrier.wait().is_leader() };
            let outputs = [(); 50].map(|()| threads.spawn(block(barrier.clone())).unwrap());
            let mut leaders = 0;
            for output in outputs {
                leaders += u32::from(output.await.unwrap());
            }
            assert_eq!(leaders, 1);
        });
    }

    #[test]
    fn a_guest_that_has_waited_goes_on_although_its_thread_is_now_blocked() {
        with_threads(async |threads| {
            let (unblock, blocked) = std::sync::mpsc::channel();
            let (has_started, started) = oneshot::channel();
            let waiter = threads.spawn(async move {
                started.await.unwrap();
                tokio::time::sleep(Duration::from_millis(20)).await;
                unblock.send(7).unwrap();
            });
            let blocker = threads.spawn(async move {
                has_started.send(()).unwrap();
                blocked.recv().unwrap()
            });
            assert_eq!(blocker.unwrap().await.unwrap(), 7);
            waiter.unwrap().await.unwrap();
        });
    }

    #[test]
    fn a_panic_ends_only_its_own_guest() {
        with_threads(async |threads| {
            assert!(threads.spawn::<()>(async { panic!("as intended") }).unwrap().await.is_err());
            assert_eq!(threads.spawn(async { 7 }).unwrap().await, Ok(7));
        });
    }
}

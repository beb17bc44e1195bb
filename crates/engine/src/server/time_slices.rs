//! Interrupts guests that compute, so that they can be stopped and so that they take turns.
//!
//! The kernel alone would share the processors equally among all threads. With a hundred busy
//! guests, that would leave a hundredth for the connections and the health check.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, Semaphore, oneshot};
use wasmtime::{Engine, Store, UpdateDeadline};

/// The interval at which running guests are interrupted.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// A guest must wait for a turn once it has used this much processor time since its last one.
const BUSY_TIME: Duration = Duration::from_millis(5);
/// A turn ends after this long even if its guest is not interrupted, because it may be blocked.
const TURN_TIMEOUT: Duration = Duration::from_millis(20);

pub(super) struct TimeSlices {
    /// Has one permit for each processor.
    turns: Arc<Semaphore>,
    running: AtomicUsize,
    started: Notify,
}

/// Keeps the interruptions going for as long as it exists.
pub(super) struct Running<'a>(&'a TimeSlices);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Ordering::AcqRel);
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl TimeSlices {
    /// Starts the task that advances the epoch of `engine`. The task sleeps while no guest runs, so
    /// that an idle server uses no processor time.
    pub fn start(engine: Engine) -> Arc<Self> {
        let processors = tokio::runtime::Handle::current().metrics().num_workers();
        let turns = Arc::new(Semaphore::new(processors));
        let slices = Arc::new(Self { turns, running: 0.into(), started: Notify::new() });
        let shared = slices.clone();
        tokio::spawn(async move {
            loop {
                shared.started.notified().await;
                while shared.running.load(Ordering::Acquire) > 0 {
                    tokio::time::sleep(TIME_SLICE).await;
                    engine.increment_epoch();
                }
            }
        });
        slices
    }

    /// Makes the guest in `store` yield after each time slice. The guest must run on this thread,
    /// and only while the result exists.
    pub fn apply_to<T>(&self, store: &mut Store<T>) -> Running<'_> {
        if self.running.fetch_add(1, Ordering::AcqRel) == 0 {
            self.started.notify_one();
        }
        // Reading this clock is a system call, which a guest that is never interrupted is spared.
        let (turns, mut last_turn, mut current_turn) = (self.turns.clone(), None, None);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(move |_| {
            let now = thread_cpu_time();
            if now.saturating_sub(*last_turn.get_or_insert(now)) < BUSY_TIME {
                return Ok(UpdateDeadline::Yield(1));
            }
            last_turn = Some(now);
            // Dropping the previous sender ends the previous turn.
            let (turn, turn_ended) = oneshot::channel::<()>();
            drop(current_turn.replace(turn));
            let turns = turns.clone();
            let wait_for_turn = async move {
                tokio::task::yield_now().await;
                let permit = turns.acquire_owned().await;
                tokio::spawn(async {
                    (tokio::time::timeout(TURN_TIMEOUT, turn_ended).await, drop(permit))
                });
            };
            Ok(UpdateDeadline::YieldCustom(1, Box::pin(wait_for_turn)))
        });
        Running(self)
    }
}

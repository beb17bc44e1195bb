//! Kills a running task when the reviews exceed their quota.
//!
//! The limited file system or the gate (the policy check in front of each WASI call) is what
//! prevents further writes. This monitor exists so that the user learns why writes fail. It also
//! catches sparse files, which use their full size only when they are committed.

use std::fs::File;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use wasmlsm_policy::node::Storage;

use crate::error::IoContext;
use crate::quota::total_size;
use crate::{Result, Review};

const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// The pause between measurements is at least this many times as long as a measurement takes.
const PAUSE_FACTOR: u32 = 10;

/// Keeps a review locked, and measures its size on a background thread, until it is dropped.
#[derive(Debug)]
pub struct QuotaMonitor {
    _lock: File,
    /// Dropping this sender stops the thread.
    _stop_sender: mpsc::Sender<()>,
}

impl Review {
    /// Starts a monitor that calls `kill` if this review grows while all reviews together exceed
    /// the quota.
    pub fn monitor_quota(
        &self,
        storage: &Storage,
        kill: impl FnOnce() + Send + 'static,
    ) -> Result<QuotaMonitor> {
        let (lock, (stop_sender, stop)) = (self.lock()?, mpsc::channel());
        let (review, storage, mut previous_size) =
            (self.clone(), storage.clone(), self.size().unwrap_or(0));
        let measure = move || {
            let mut pause = MIN_INTERVAL;
            while stop.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                let started = Instant::now();
                // A review that cannot be measured, for example because a path is too long, could
                // be of any size, so it counts as too large.
                let fits = review.size().is_ok_and(|size| {
                    // If another review cannot be measured, that review's own monitor kills its
                    // task.
                    std::mem::replace(&mut previous_size, size) >= size
                        || (total_size(&storage).unwrap_or(size) <= storage.max_size
                            && !review.is_on_full_image())
                });
                if !fits {
                    review.mark_overflowed();
                    return kill();
                }
                pause = MIN_INTERVAL.max(started.elapsed() * PAUSE_FACTOR);
            }
        };
        std::thread::Builder::new().spawn(measure).io_context("monitor", self.path())?;
        Ok(QuotaMonitor { _lock: lock, _stop_sender: stop_sender })
    }
}

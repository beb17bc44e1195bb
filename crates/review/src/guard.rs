//! Stops a running task once the reviews have no more room.
//!
//! It is the file system or the gate that keeps a task from writing more. This tells the user why
//! writes fail, and catches a sparse file, which takes its room only when it is committed.

use std::fs::File;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use wasmlsm_policy::node::Storage;

use crate::error::Doing;
use crate::room::total_size;
use crate::{Result, Review};

const INTERVAL: Duration = Duration::from_millis(100);
/// Measuring takes one part in this many of the time, at most.
const SHARE: u32 = 10;

/// While it lives, its review is locked and measured.
#[derive(Debug)]
pub struct Guard {
    _lock: File,
    _stopper: mpsc::Sender<()>,
}

impl Review {
    /// Calls `kill` if this review grows while all of them together exceed their room.
    pub fn guard(&self, storage: &Storage, kill: impl FnOnce() + Send + 'static) -> Result<Guard> {
        let (lock, (stopper, stop)) = (self.lock()?, mpsc::channel());
        let (review, storage, mut before) =
            (self.clone(), storage.clone(), self.size().unwrap_or(0));
        let measure = move || {
            let mut pause = INTERVAL;
            while stop.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                let began = Instant::now();
                // What cannot be measured, such as a path that is too long, could be any size.
                let fits = review.size().is_ok_and(|size| {
                    // If another review cannot be measured, it is that one's task that is killed.
                    std::mem::replace(&mut before, size) >= size
                        || (total_size(&storage).unwrap_or(size) <= storage.max_size
                            && !review.is_on_full_image())
                });
                if !fits {
                    review.mark_overflowed();
                    return kill();
                }
                pause = INTERVAL.max(began.elapsed() * SHARE);
            }
        };
        std::thread::Builder::new().spawn(measure).doing("watch", self.path())?;
        Ok(Guard { _lock: lock, _stopper: stopper })
    }
}

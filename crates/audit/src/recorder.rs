//! Writes a task's events to its audit log. The first occurrence of an event is written at once,
//! and its repeats are written later as one record with a count.
//!
//! The recorder also limits its own CPU use, so that a task cannot load the node by causing a flood
//! of events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use wasmlsm_policy::Mode;

use crate::log::Writer;
use crate::{Event, Op};

/// The memory limit for remembering distinct events. When it is exceeded, all of them are
/// forgotten.
const MAX_REMEMBERED_BYTES: usize = 8 << 20;
/// The range of the delay between an event and the writing of the repeat counts. The delay grows by
/// `FLUSH_DELAY_PER_RECORD` for each count that the previous flush wrote.
const FLUSH_DELAY: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(60);
const FLUSH_DELAY_PER_RECORD: Duration = Duration::from_millis(100);
/// The minimum processing time charged for an event. It limits how many bytes a flood can write.
const MIN_EVENT_COST: Duration = Duration::from_micros(20);

/// The audit recorder of one task.
#[derive(Debug)]
pub struct Recorder {
    log: Writer,
    /// Maps each distinct event, with its `count` set to 0, to its repeats since it was last
    /// written.
    repeats: HashMap<Event, u64>,
    remembered_bytes: usize,
    /// The number of lost events that the log does not mention yet.
    dropped: u64,
    flush_at: Option<Instant>,
    flush_delay: Duration,
    /// After `burst` is used up, the recorder works for only `1 / time_divisor` of the time.
    time_divisor: u32,
    burst: Duration,
    /// The time at which all work so far will have been paid off, as in a leaky bucket.
    budget_used_until: Instant,
    /// The number of events recorded since work was last charged to `budget_used_until`.
    uncharged_events: u32,
}

impl Recorder {
    /// Creates a recorder that writes to `log`. A task in audit mode gets a larger share of CPU
    /// time.
    pub fn new(log: Writer, mode: Mode) -> Self {
        let (time_divisor, burst) = match mode {
            Mode::Enforce => (20, Duration::from_secs(20)),
            Mode::Audit => (4, Duration::from_secs(40)),
        };
        let (repeats, flush_delay, budget_used_until) =
            (HashMap::new(), *FLUSH_DELAY.start(), Instant::now());
        Self {
            log,
            repeats,
            remembered_bytes: 0,
            dropped: 0,
            flush_at: None,
            flush_delay,
            time_divisor,
            burst,
            budget_used_until,
            uncharged_events: 0,
        }
    }

    /// Writes `event` to the log or, if it is a repeat or a drop event, adds it to a count.
    pub fn record(&mut self, mut event: Event) {
        self.uncharged_events = self.uncharged_events.saturating_add(1);
        self.flush_at.get_or_insert_with(|| Instant::now() + self.flush_delay);
        let count = std::mem::take(&mut event.count);
        let pending = if event.op == Op::Drop {
            Some(&mut self.dropped)
        } else {
            self.repeats.get_mut(&event)
        };
        if let Some(pending) = pending {
            *pending = pending.saturating_add(count);
            return;
        }
        if self.remembered_bytes > MAX_REMEMBERED_BYTES {
            self.reset_deduplication();
        }
        self.log.write(Event { count, ..event.clone() });
        self.remembered_bytes += event.size();
        self.repeats.insert(event, 0);
    }

    /// Creates the log if no event has done so yet, and returns its directory.
    pub fn create_log(&mut self) -> std::io::Result<&std::path::Path> {
        self.log.create()
    }

    /// Writes the pending counts and forgets all events, so that the next occurrence of each gets a
    /// record of its own.
    pub fn reset_deduplication(&mut self) {
        self.flush_counts();
        (self.repeats, self.remembered_bytes) = (HashMap::new(), 0);
    }

    /// Writes the records that are due, and charges the time since `work_started` to the CPU
    /// budget.
    ///
    /// Returns how long the caller must wait before it records more events, so that a flood uses
    /// only a fraction of one CPU.
    pub fn flush_and_throttle(&mut self, work_started: Instant) -> Duration {
        if self.flush_at.is_some_and(|due| due <= Instant::now()) {
            self.flush_counts();
        }
        self.log.flush();
        let now = Instant::now();
        let cost =
            (now - work_started).max(MIN_EVENT_COST * std::mem::take(&mut self.uncharged_events));
        self.budget_used_until = self.budget_used_until.max(now)
            + cost.min(Duration::from_millis(100)) * self.time_divisor;
        self.budget_used_until.saturating_duration_since(now + self.burst)
    }

    /// When [`Self::flush_and_throttle`] next has counts to write, if any are pending.
    pub fn next_flush_at(&self) -> Option<Instant> {
        self.flush_at
    }

    fn flush_counts(&mut self) {
        let mut written = 0;
        for (event, count) in self.repeats.iter_mut().filter(|(_, count)| **count > 0) {
            self.log.write(Event { count: std::mem::take(count), ..event.clone() });
            written += 1;
        }
        if self.dropped > 0 {
            self.log.write(Event::dropped(std::mem::take(&mut self.dropped)));
        }
        self.log.save_totals();
        self.flush_delay =
            (FLUSH_DELAY_PER_RECORD * written).clamp(*FLUSH_DELAY.start(), *FLUSH_DELAY.end());
        self.flush_at = None;
    }

    /// Writes the pending counts and closes the log.
    pub fn finish(mut self) {
        self.flush_counts();
        self.log.close();
    }
}

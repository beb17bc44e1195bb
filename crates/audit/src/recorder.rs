//! Puts events in a log: the first of a kind at once, and its repeats as a count.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use wasmlsm_policy::Mode;

use crate::log::Writer;
use crate::{Event, Op};

/// How many bytes of distinct events are remembered. Past that, each is new again.
const MEMORY: usize = 8 << 20;
/// Counts are written this long after a repeat, or later if there are many of them.
const SWEEP: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(60);
const SWEEP_FOR_EACH_COUNT: Duration = Duration::from_millis(100);
/// What an event is charged at least, which bounds the bytes that a flood writes.
const LEAST_COST: Duration = Duration::from_micros(20);

/// One task's recorder.
#[derive(Debug)]
pub struct Recorder {
    log: Writer,
    /// Each event with a count of 0, and its repeats since it was last written.
    repeats: HashMap<Event, u64>,
    remembered: usize,
    dropped: u64,
    sweep_at: Option<Instant>,
    sweep_after: Duration,
    /// It works for one part in this many of the time, once it has used up `burst`.
    share: u32,
    burst: Duration,
    paid_at: Instant,
    unpaid: u32,
}

impl Recorder {
    /// One that writes to `log`, for a task in `mode`.
    pub fn new(log: Writer, mode: Mode) -> Self {
        let (share, burst) = match mode {
            Mode::Enforce => (20, Duration::from_secs(20)),
            Mode::Audit => (4, Duration::from_secs(40)),
        };
        let (repeats, sweep_after, paid_at) = (HashMap::new(), *SWEEP.start(), Instant::now());
        Self {
            log,
            repeats,
            remembered: 0,
            dropped: 0,
            sweep_at: None,
            sweep_after,
            share,
            burst,
            paid_at,
            unpaid: 0,
        }
    }

    /// Takes one event.
    pub fn record(&mut self, mut event: Event) {
        self.unpaid = self.unpaid.saturating_add(1);
        self.sweep_at.get_or_insert_with(|| Instant::now() + self.sweep_after);
        let count = std::mem::take(&mut event.count);
        let tally = if event.op == Op::Drop {
            Some(&mut self.dropped)
        } else {
            self.repeats.get_mut(&event)
        };
        if let Some(tally) = tally {
            *tally = tally.saturating_add(count);
            return;
        }
        if self.remembered > MEMORY {
            self.forget();
        }
        self.log.write(Event { count, ..event.clone() });
        self.remembered += event.size();
        self.repeats.insert(event, 0);
    }

    /// Makes the log, if no event has yet, and says where it is.
    pub fn create(&mut self) -> std::io::Result<&std::path::Path> {
        self.log.create()
    }

    /// Makes the next event of each kind a record of its own again.
    pub fn forget(&mut self) {
        self.sweep();
        (self.repeats, self.remembered) = (HashMap::new(), 0);
    }

    /// Writes what is due, after work that began at `began`.
    ///
    /// Returns how long to take no event, so that a flood has only a share of one processor.
    pub fn settle(&mut self, began: Instant) -> Duration {
        if self.sweep_at.is_some_and(|due| due <= Instant::now()) {
            self.sweep();
        }
        self.log.flush();
        let now = Instant::now();
        let cost = (now - began).max(LEAST_COST * std::mem::take(&mut self.unpaid));
        self.paid_at = self.paid_at.max(now) + cost.min(Duration::from_millis(100)) * self.share;
        self.paid_at.saturating_duration_since(now + self.burst)
    }

    /// When [`Self::settle`] next has something to write.
    pub fn due(&self) -> Option<Instant> {
        self.sweep_at
    }

    fn sweep(&mut self) {
        let mut written = 0;
        for (event, count) in self.repeats.iter_mut().filter(|(_, count)| **count > 0) {
            self.log.write(Event { count: std::mem::take(count), ..event.clone() });
            written += 1;
        }
        if self.dropped > 0 {
            self.log.write(Event::dropped(std::mem::take(&mut self.dropped)));
        }
        self.log.save_totals();
        self.sweep_after = (SWEEP_FOR_EACH_COUNT * written).clamp(*SWEEP.start(), *SWEEP.end());
        self.sweep_at = None;
    }

    /// Writes the rest.
    pub fn finish(mut self) {
        self.sweep();
        self.log.close();
    }
}

//! Limits the rate at which one pod's denials reach an output, and counts those that do not.

use std::time::{Duration, Instant};

/// A summary waits this long, so that it covers the rest of a burst.
const SUMMARY_DELAY: Duration = Duration::from_secs(5);

/// Allows `burst` units at once, and then one for each `interval`.
#[derive(Clone, Copy)]
pub struct Rate {
    pub burst: u32,
    pub interval: Duration,
}

pub struct Throttle {
    rate: Rate,
    /// The time at which all units so far will have been paid off, as in a leaky bucket.
    budget_used_until: Instant,
    /// The number of denials that were refused, and that no summary has covered yet.
    suppressed: u64,
    next_summary_at: Instant,
}

impl Throttle {
    pub fn new(rate: Rate, now: Instant) -> Self {
        Self { rate, budget_used_until: now, suppressed: 0, next_summary_at: now }
    }

    /// Whether an item that costs `units` may be reported now. If not, its `count` denials are
    /// added to the next summary.
    pub fn admit(&mut self, units: u32, count: u64, now: Instant) -> bool {
        let Rate { burst, interval } = self.rate;
        if self.budget_used_until < now + interval * burst {
            self.budget_used_until = self.budget_used_until.max(now) + interval * units;
            return true;
        }
        if self.suppressed == 0 {
            self.next_summary_at = self.next_summary_at.max(now + SUMMARY_DELAY);
        }
        self.suppressed = self.suppressed.saturating_add(count);
        false
    }

    /// The number of suppressed denials, if a summary of them is due. There is at most one summary
    /// in each interval.
    pub fn take_summary(&mut self, now: Instant) -> Option<u64> {
        (self.suppressed > 0 && self.next_summary_at <= now).then(|| {
            self.next_summary_at = now + self.rate.interval;
            std::mem::take(&mut self.suppressed)
        })
    }

    /// Whether a new throttle would behave like this one, so that it can be forgotten.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.suppressed == 0 && self.budget_used_until.max(self.next_summary_at) <= now
    }
}

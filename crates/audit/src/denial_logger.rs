//! Prints one line for each distinct denial, with a rate limit so that a guest cannot flood a log.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use wasmlsm_policy::{Mode, Policy};

use crate::Event;
use crate::hints::Hints;
use crate::message::SUPPRESSED_SUFFIX;

/// After the initial burst, one line may be printed per interval.
const LINE_INTERVAL: Duration = Duration::from_millis(500);
const BURST: u32 = 100;
/// The burst is larger in audit mode, because there the user has asked to see the denials.
const BURST_IN_AUDIT_MODE: u32 = 10_000;
/// After this many distinct denials all are forgotten, so an earlier one may be printed again.
const MAX_REMEMBERED_DENIALS: usize = 20_000;

/// Decides which denials are printed, and formats their lines.
#[derive(Debug)]
pub struct DenialLogger {
    /// The hashes of the denials that have been printed.
    logged: HashSet<u64>,
    hasher: RandomState,
    burst: u32,
    /// The time at which all lines so far will have been paid off, as in a leaky bucket.
    budget_used_until: Instant,
    /// The number of denials that were not printed and have not been reported as a count yet.
    suppressed: u64,
    hints: Hints,
}

impl DenialLogger {
    /// Creates a logger for the stderr of a task with `policy`.
    pub fn new(policy: &Policy) -> Self {
        let burst = if policy.mode == Mode::Audit { BURST_IN_AUDIT_MODE } else { BURST };
        Self { burst, ..Self::for_node(policy) }
    }

    /// Creates a logger for a node-wide log, which does not get the larger burst of audit mode.
    pub fn for_node(policy: &Policy) -> Self {
        let (logged, hasher, budget_used_until) =
            (HashSet::new(), RandomState::new(), Instant::now());
        Self {
            logged,
            hasher,
            burst: BURST,
            budget_used_until,
            suppressed: 0,
            hints: Hints::new(policy),
        }
    }

    /// Charges one line to the rate limit. Returns false if the limit does not allow a line now.
    pub fn try_reserve_line(&mut self) -> bool {
        let now = Instant::now();
        let is_allowed = self.budget_used_until < now + LINE_INTERVAL * self.burst;
        if is_allowed {
            self.budget_used_until = self.budget_used_until.max(now) + LINE_INTERVAL;
        }
        is_allowed
    }

    /// Calls `write_line` with each line to print for `event`. Nothing is printed if the event is
    /// not a denial, has been printed before, or exceeds the rate limit.
    pub fn log(&mut self, event: &Event, mut write_line: impl FnMut(&str)) {
        let hash = self.hasher.hash_one((
            event.op,
            &event.path,
            &event.to,
            &event.address,
            &event.call,
            &event.allow,
            &event.note,
            &event.component,
        ));
        if !event.is_denial() || self.logged.contains(&hash) {
            return;
        }
        if !self.try_reserve_line() {
            self.suppressed = self.suppressed.saturating_add(event.count);
            return;
        }
        if self.logged.len() == MAX_REMEMBERED_DENIALS {
            self.logged.clear();
        }
        self.logged.insert(hash);
        self.finish(&mut write_line);
        write_line(&event.to_string());
        self.hints.take_for(event).for_each(|hint| write_line(&hint));
    }

    /// Counts denials that the caller could not print, so that the next summary includes them.
    pub fn count_suppressed(&mut self, count: u64) {
        self.suppressed = self.suppressed.saturating_add(count);
    }

    /// Prints the number of denials that were suppressed, if there were any.
    pub fn finish(&mut self, mut write_line: impl FnMut(&str)) {
        match std::mem::take(&mut self.suppressed) {
            0 => {}
            count => write_line(&format!("{count}{SUPPRESSED_SUFFIX}")),
        }
    }
}

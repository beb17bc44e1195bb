//! Tells of each distinct denial once, without letting a guest flood a log.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use wasmlsm_policy::{Mode, PREFIX, Policy};

use crate::Event;
use crate::message::UNTOLD;

/// After the first lines, which may come at once, there is one for each of these.
const PACE: Duration = Duration::from_millis(500);
const BURST: u32 = 100;
/// There, the lines are what the user has asked for.
const BURST_IN_AUDIT_MODE: u32 = 10_000;
/// After this many distinct denials the first may be told again.
const MEMORY: usize = 20_000;

/// Decides which denials get a line.
#[derive(Debug)]
pub struct Teller {
    told: HashSet<u64>,
    hasher: RandomState,
    burst: u32,
    /// When the lines told so far will have been paid for.
    paid_at: Instant,
    untold: u64,
    hint_due: bool,
}

impl Teller {
    /// For the stderr of a task with `policy`.
    pub fn new(policy: &Policy) -> Self {
        let burst = if policy.mode == Mode::Audit { BURST_IN_AUDIT_MODE } else { BURST };
        Self { burst, ..Self::for_node(policy) }
    }

    /// For a log that the task shares with others.
    pub fn for_node(policy: &Policy) -> Self {
        let (told, hasher, paid_at) = (HashSet::new(), RandomState::new(), Instant::now());
        Self { told, hasher, burst: BURST, paid_at, untold: 0, hint_due: !policy.annotated }
    }

    /// Pays for one line, if there is room for one.
    pub fn may_speak(&mut self) -> bool {
        let now = Instant::now();
        let may = self.paid_at < now + PACE * self.burst;
        if may {
            self.paid_at = self.paid_at.max(now) + PACE;
        }
        may
    }

    /// Calls `say` with the lines for `event`: none if it is no denial, or has been told.
    pub fn tell(&mut self, event: &Event, mut say: impl FnMut(&str)) {
        let hash = self.hasher.hash_one((
            event.op,
            &event.path,
            &event.to,
            &event.address,
            &event.allow,
            &event.note,
        ));
        if !event.is_denial() || self.told.contains(&hash) {
            return;
        }
        if !self.may_speak() {
            self.untold = self.untold.saturating_add(event.count);
            return;
        }
        if self.told.len() == MEMORY {
            self.told.clear();
        }
        self.told.insert(hash);
        self.finish(&mut say);
        say(&event.to_string());
        if std::mem::take(&mut self.hint_due) {
            say(&format!(
                "this task has no {PREFIX} annotation. If its pod has, containerd did not pass it on: \
                 add \"{PREFIX}*\" to `pod_annotations` of this runtime in containerd's configuration"
            ));
        }
    }

    /// Counts events that were lost before they came here.
    pub fn missed(&mut self, count: u64) {
        self.untold = self.untold.saturating_add(count);
    }

    /// Says how many denials were left out, if any were.
    pub fn finish(&mut self, mut say: impl FnMut(&str)) {
        match std::mem::take(&mut self.untold) {
            0 => {}
            count => say(&format!("{count}{UNTOLD}")),
        }
    }
}

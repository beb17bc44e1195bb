//! The learned rules that grant more than the task used, because no narrower rule would work in the
//! next run. Each of them is reported to the user.

use std::collections::BTreeMap;
use std::fmt;

use wasmlsm_policy::printable;

/// A learned rule that stands in for paths or addresses which a rule cannot name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StandIn {
    /// The text of the rule.
    pub rule: String,
    /// The first of the paths or addresses.
    pub example: String,
    /// How many of them there were.
    pub count: usize,
    /// Why the rule cannot name them.
    pub reason: Reason,
}

/// The reason why a rule is wider than what the task used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Reason {
    Created,
    Successor,
    Volatile,
    OtherProcess,
    UpdatedVolume,
    UnusablePath,
    Move,
    Removed,
    Times,
    PortOnly,
    ChosenPort,
    UnknownPort,
    UnusedSocket,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Created => "a rule cannot name a file that the task creates",
            Self::Successor => "the name has a date or an id, so a later run will create another",
            Self::Volatile => "the name has a date or an id that will change",
            Self::OtherProcess => "the ids of processes and threads change with each run",
            Self::UpdatedVolume => "Kubernetes replaces the files of that volume at each update",
            Self::UnusablePath => "a rule cannot name that path",
            Self::Move => "a file may move only within one writable path, and may gain no right",
            Self::Removed => "the right to remove or rename a file belongs to its directory",
            Self::Times => "only a right to write allows changing times, modes and owners",
            Self::PortOnly => "the node can enforce the port but not the address",
            Self::ChosenPort => "the kernel chooses another port each time",
            Self::UnknownPort => "the task looked the name up but did not connect; write the port",
            Self::UnusedSocket => "the task opened a socket but used no address",
        })
    }
}

impl fmt::Display for StandIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, example, count, reason } = self;
        let others = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        write!(f, "{rule} stands for {}{others}: {reason}", printable(example))
    }
}

/// Collects what each rule stands in for. `K` identifies the rule, whose final text is not known yet.
#[derive(Debug, Clone)]
pub(super) struct StandIns<K>(BTreeMap<K, (Reason, String, usize)>);

impl<K> Default for StandIns<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> StandIns<K> {
    /// Notes that the rule `key` stands in for `example`. Of several reasons for one rule, the first
    /// in the order of [`Reason`] is reported.
    pub fn add(&mut self, key: K, reason: Reason, example: impl fmt::Display) {
        let (known_reason, first, count) = self.0.entry(key).or_insert((reason, String::new(), 0));
        let example = example.to_string();
        if *count == 0 || reason < *known_reason {
            (*known_reason, *first, *count) = (reason, example, 1);
        } else if reason == *known_reason && example != *first {
            *count += 1;
            *first = std::mem::take(first).min(example);
        }
    }

    /// The stand-ins whose rule is in the learned policy. `rule_text` finds that rule.
    pub fn resolve(self, rule_text: impl Fn(&K) -> Option<String>) -> Vec<StandIn> {
        let resolve = |(key, (reason, example, count))| {
            Some(StandIn { rule: rule_text(&key)?, example, count, reason })
        };
        self.0.into_iter().filter_map(resolve).collect()
    }
}

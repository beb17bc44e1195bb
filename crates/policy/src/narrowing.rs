//! Narrows a task's `connect` rules to the destinations that its image says it needs.

use crate::limits::{self, MAX_RULES};
use crate::rule::{Action, NetRule};
use crate::{Policy, Refusal};

impl Policy {
    /// Keeps only the connections that both this policy and one of the rules in `needed` allow.
    ///
    /// A host name and an address range have no certain intersection, so nothing is kept of such a
    /// pair. In audit mode, the enforced policy is narrowed as well as the requested one.
    pub fn narrow_connections(&mut self, needed: &[NetRule]) -> Result<(), Refusal> {
        for rules in [&mut self.allow.net, &mut self.startup.net] {
            let narrowed = rules.iter().flat_map(|rule| narrow(rule, needed));
            *rules = narrowed.take(MAX_RULES + 1).collect();
        }
        // A raw socket could reach any address.
        self.every_socket = false;
        if let Some(trial) = &mut self.trial {
            trial.narrow_connections(needed)?;
        }
        limits::check_count(self)
    }
}

fn narrow(rule: &NetRule, needed: &[NetRule]) -> Vec<NetRule> {
    if rule.action != Action::Connect || needed.iter().any(|other| other.covers(rule)) {
        return vec![rule.clone()];
    }
    needed.iter().filter_map(|other| rule.intersection(other)).collect()
}

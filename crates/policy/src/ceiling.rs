//! A policy that no annotation can exceed.
//!
//! File rules mean something only in a container, so `wasmlsm-confine` compares those.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::rule::{DevNumbers, DevRule, FileRule, IpcRule, NetRule, Protocol};
use crate::{Policy, Refusal, Rules};

/// The most that a task may be allowed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ceiling {
    /// What the node calls it.
    pub name: String,
    /// Every path in it is optional.
    pub policy: Policy,
}

impl Ceiling {
    pub(crate) fn new(name: &str, mut policy: Policy) -> Self {
        let Policy { allow, deny, audit, taint, .. } = &mut policy;
        for rule in [allow, deny, audit, taint].into_iter().flat_map(|rules| &mut rules.fs) {
            rule.optional = true;
        }
        Self { name: name.into(), policy }
    }

    /// Why a rule above it cannot be had, and what to do.
    pub fn excess(&self) -> (String, &'static str) {
        (
            format!("it is above this node's ceiling `{}`", self.name),
            "narrow it, or ask the node's operator",
        )
    }

    /// Refuses what `policy` has beyond the ceiling, and adds the ceiling's own restrictions to it.
    pub(crate) fn impose(&self, policy: &mut Policy) -> Result<(), Refusal> {
        let Policy { allow, deny, every_socket, .. } = &self.policy;
        let refuse = |key: &str, rule: &dyn Display| {
            let (cause, remedy) = self.excess();
            Err(Refusal::new(format!("`{key}={rule}`: {cause}; {remedy}")))
        };
        if policy.every_socket && !every_socket {
            return refuse("policy", &"container");
        }
        for (key, rules) in [("net-allow", &policy.allow.net), ("startup.net", &policy.startup.net)]
        {
            if let Some(rule) = rules.iter().find(|rule| !covers_network(allow, deny, rule)) {
                return refuse(key, rule);
            }
        }
        if let Some(rule) = policy.allow.dev.iter().find(|rule| !covers_device(allow, rule)) {
            return refuse("dev-allow", rule);
        }
        if let Some(rule) = policy.allow.ipc.iter().find(|rule| !self.allows_ipc(rule)) {
            return refuse("ipc-allow", rule);
        }
        policy.add(self.policy.restrictions());
        policy.ceilings.push(self.clone());
        Ok(())
    }

    /// With no `ipc-allow`, all IPC is allowed.
    fn allows_ipc(&self, rule: &IpcRule) -> bool {
        let listed = &self.policy.allow.ipc;
        listed.is_empty() || listed.iter().any(|own| covers_ipc(own, rule))
    }
}

/// Gives a policy with no `ipc-allow`, which would be free, those that all its ceilings allow.
pub(crate) fn inherit_ipc(policy: &mut Policy) {
    let listed: Vec<_> =
        policy.ceilings.iter().flat_map(|ceiling| &ceiling.policy.allow.ipc).collect();
    if listed.is_empty() || !policy.allow.ipc.is_empty() {
        return;
    }
    let common = listed
        .into_iter()
        .filter(|rule| policy.ceilings.iter().all(|ceiling| ceiling.allows_ipc(rule)));
    policy.allow.ipc = common.cloned().collect();
    if policy.allow.ipc.is_empty() {
        policy.deny.ipc.push(IpcRule { kind: None, peer: None, signals: Vec::new() });
    }
}

fn covers_network(allow: &Rules, deny: &Rules, rule: &NetRule) -> bool {
    let mut protocols =
        Protocol::ALL.into_iter().filter(|protocol| rule.is_about(rule.action, *protocol));
    protocols.all(|protocol| {
        let covering = |own: &&NetRule| {
            own.is_about(rule.action, protocol) && own.address.covers(&rule.address)
        };
        let has = |rules: &[NetRule], port| {
            rules.iter().filter(covering).any(|own| own.ports.contains(&port))
        };
        // A deny may carve a part out of a rule. A rule of which it leaves nothing is a mistake.
        rule.ports.clone().all(|port| has(&allow.net, port))
            && !rule.ports.clone().all(|port| has(&deny.net, port))
    })
}

pub(crate) fn covers_device(allow: &Rules, rule: &DevRule) -> bool {
    let wanted = rule.access.rights();
    let by_path = |own: &FileRule| {
        ["/", "/dev"].iter().any(|at| own.path.as_path() == *at) && own.rights().contains(wanted)
    };
    let within = |outer: Option<u32>, inner| outer.is_none() || outer == inner;
    let by_number = |asked: DevNumbers| {
        let mut given = allow
            .dev
            .iter()
            .filter(|own| own.access.rights().contains(wanted))
            .flat_map(|own| own.target.numbers());
        given.any(|own| {
            own.kind == asked.kind
                && within(own.major, asked.major)
                && within(own.minor, asked.minor)
        })
    };
    allow.fs.iter().any(by_path) || rule.target.numbers().into_iter().all(by_number)
}

pub(crate) fn covers_ipc(own: &IpcRule, rule: &IpcRule) -> bool {
    let signals = own.signals.is_empty()
        || (!rule.signals.is_empty() && rule.signals.iter().all(|one| own.signals.contains(one)));
    (own.kind.is_none() || own.kind == rule.kind)
        && (own.peer.is_none() || own.peer == rule.peer)
        && signals
}

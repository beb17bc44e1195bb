//! Checks a task's policy against the node's ceilings, which no annotation can exceed.
//!
//! This module checks the network, device and IPC rules. File rules can be compared only after
//! their paths are resolved in the container, so `wasmlsm-confine` checks those.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::rule::{DevNumbers, DevRule, FileRule, IpcRule, NetRule, Protocol};
use crate::{Ceiling, NetOp, Policy, Refusal, Rules};

impl Ceiling {
    /// Makes `policy` a ceiling. Its paths become optional, because one ceiling applies to many
    /// images and each may lack some of the paths.
    pub(crate) fn new(name: &str, mut policy: Policy) -> Self {
        let Policy { allow, deny, audit, taint, .. } = &mut policy;
        for rule in [allow, deny, audit, taint].into_iter().flat_map(|rules| &mut rules.fs) {
            rule.optional = true;
        }
        Self { name: name.into(), policy }
    }

    /// The cause and the remedy to report for a rule that exceeds this ceiling.
    pub fn cause_and_remedy(&self) -> (String, &'static str) {
        (
            format!("it is above this node's ceiling `{}`", self.name),
            "narrow it, or ask the node's operator",
        )
    }

    /// Refuses `policy` if it exceeds the ceiling. Otherwise adds the ceiling's restrictions to it.
    pub(crate) fn apply_to(&self, policy: &mut Policy) -> Result<(), Refusal> {
        let Policy { allow, deny, every_socket, .. } = &self.policy;
        let refuse = |key: &str, rule: &dyn Display| {
            let (cause, remedy) = self.cause_and_remedy();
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
        // The listener needs no rule, so it is checked as the rules that it stands in for.
        if let Some(address) = policy.http.listen {
            let mut rules = listener_rules(address);
            if let Some(rule) = rules.find(|rule| !covers_network(allow, deny, rule)) {
                let (cause, _) = self.cause_and_remedy();
                return Err(Refusal::new(format!(
                    "`http-listen={address}`: {cause}; choose another address, or ask the node's \
                     operator to allow `{rule}`"
                )));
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

    /// Whether the ceiling covers `rule`. A ceiling without `ipc-allow` rules allows all IPC.
    fn allows_ipc(&self, rule: &IpcRule) -> bool {
        let listed = &self.policy.allow.ipc;
        listed.is_empty() || listed.iter().any(|allowed| covers_ipc(allowed, rule))
    }
}

/// Gives a policy that has no `ipc-allow` rule the IPC rules that all of its ceilings allow.
/// Without them its IPC would be unrestricted. If the ceilings have no rule in common, all IPC is
/// denied.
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

/// The rules that a listener on `address` amounts to. One on `[::]` takes IPv4 connections too.
fn listener_rules(address: SocketAddr) -> impl Iterator<Item = NetRule> {
    let ipv4 = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
    let addresses = [Some(address), (address.ip() == Ipv6Addr::UNSPECIFIED).then_some(ipv4)];
    (addresses.into_iter().flatten())
        .map(|address| NetRule::narrowest_for(NetOp::Listen, Protocol::Tcp, address, &[]))
}

/// Whether a ceiling with the rules `allow` and `deny` lets a task have `rule`.
fn covers_network(allow: &Rules, deny: &Rules, rule: &NetRule) -> bool {
    let mut protocols =
        Protocol::ALL.into_iter().filter(|protocol| rule.applies_to(rule.action, *protocol));
    protocols.all(|protocol| {
        let covering = |ceiling_rule: &&NetRule| {
            ceiling_rule.applies_to(rule.action, protocol)
                && ceiling_rule.address.covers(&rule.address)
        };
        let covers_port = |rules: &[NetRule], port| {
            rules.iter().filter(covering).any(|ceiling_rule| ceiling_rule.ports.contains(&port))
        };
        // The ceiling may deny a part of the rule. If it denies all of the rule, the task's author
        // has made a mistake and should be told.
        rule.ports.clone().all(|port| covers_port(&allow.net, port))
            && !rule.ports.clone().all(|port| covers_port(&deny.net, port))
    })
}

/// Whether `allow` grants all that `rule` asks for, by device rules or by a file rule on `/` or
/// `/dev`.
pub(crate) fn covers_device(allow: &Rules, rule: &DevRule) -> bool {
    let wanted = rule.access.rights();
    let by_path = |file_rule: &FileRule| {
        ["/", "/dev"].iter().any(|directory| file_rule.path.as_path() == *directory)
            && file_rule.rights().contains(wanted)
    };
    let within = |outer: Option<u32>, inner| outer.is_none() || outer == inner;
    let by_number = |asked: DevNumbers| {
        let mut given = allow
            .dev
            .iter()
            .filter(|allowed| allowed.access.rights().contains(wanted))
            .flat_map(|allowed| allowed.target.numbers());
        given.any(|numbers| {
            numbers.kind == asked.kind
                && within(numbers.major, asked.major)
                && within(numbers.minor, asked.minor)
        })
    };
    allow.fs.iter().any(by_path) || rule.target.numbers().into_iter().all(by_number)
}

/// Whether `outer` matches all the IPC that `inner` matches.
pub(crate) fn covers_ipc(outer: &IpcRule, inner: &IpcRule) -> bool {
    let signals = outer.signals.is_empty()
        || (!inner.signals.is_empty()
            && inner.signals.iter().all(|signal| outer.signals.contains(signal)));
    (outer.kind.is_none() || outer.kind == inner.kind)
        && (outer.peer.is_none() || outer.peer == inner.peer)
        && signals
}

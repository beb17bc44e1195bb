//! Checks a task's policy against the node's ceilings, which no annotation can exceed.
//!
//! This module checks the network, device and IPC rules. File rules can be compared only after
//! their paths are resolved in the container, so `wasmlsm-confine` checks those.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use crate::rule::{DevNumbers, DevRule, FileRule, IpcRule, NetRule, Protocol, RulePath};
use crate::{Ceiling, NetOp, Policy, Refusal, Rights, Rules, path};

impl Ceiling {
    /// Makes `policy` a ceiling. Its paths become optional, because one ceiling applies to many
    /// images and each may lack some of the paths.
    pub(crate) fn new(name: &str, mut policy: Policy) -> Self {
        policy.make_paths_optional();
        Self { name: name.into(), constraint: None, policy }
    }

    /// The reasons why `policy`, which is called `name`, cannot be a ceiling, each with its remedy.
    pub(crate) fn faults(name: &str, policy: &Policy) -> Vec<(String, &'static str)> {
        let mut faults = Vec::new();
        let mut rules = policy.allow.fs.iter().chain(&policy.deny.fs);
        if let Some(rule) = rules.find(|rule| rule.path.as_path().is_relative()) {
            let message = format!(
                "`{name}` has the relative path `{}`, whose meaning a task could change through its working directory",
                rule.path
            );
            faults.push((message, "make the path absolute"));
        }
        if !policy.startup.is_empty() || !policy.functions.is_empty() {
            let message = format!(
                "`{name}` has `startup` or `functions` rules, which have no meaning in a ceiling"
            );
            faults.push((message, "list everything that a task may be allowed under `allow`"));
        }
        faults
    }

    /// The cause and the remedy to report for a rule that exceeds this ceiling.
    pub fn cause_and_remedy(&self) -> (String, &'static str) {
        let name = &self.name;
        match &self.constraint {
            None => (
                format!("it is above this node's ceiling `{name}`"),
                "narrow it, or ask the node's operator",
            ),
            Some(constraint) => (
                format!("it is above the ceiling `{name}` of SandboxConstraint {constraint}"),
                "narrow it, or ask the cluster's operator",
            ),
        }
    }

    /// Refuses a file rule of `policy` that exceeds the ceiling in every container, as far as the
    /// written paths show. It is for checking a policy when there is no container to resolve it in.
    pub fn check_written_paths(&self, policy: &Policy) -> Result<(), Refusal> {
        let root = Path::new("/");
        for (when, rule) in policy.file_grants() {
            let written = rule.path.as_path();
            if rule.optional || written.is_relative() || path::standard_stream(written).is_some() {
                continue;
            }
            let segments = rule.path.segments(root);
            let covers = |outer: &&FileRule| path::covers(&outer.path.segments(root), &segments);
            // A pattern may happen to match only files that are within the ceiling.
            let may_cover = |outer: &&FileRule| match rule.path {
                RulePath::Literal(_) => covers(outer),
                RulePath::Glob(_) => path::may_overlap(&outer.path.segments(root), &segments),
            };
            let Policy { allow, deny, .. } = &self.policy;
            let granted: Rights = allow.fs.iter().filter(may_cover).map(FileRule::rights).collect();
            let denied: Rights = deny.fs.iter().filter(covers).map(FileRule::rights).collect();
            let asked = match rule.directory_only_flag() {
                Some(_) => rule.rights(),
                None => rule.rights() & Rights::ON_FILE,
            };
            let excess = asked - (granted - denied);
            if !excess.is_empty() {
                let (key, (cause, remedy)) = (policy.file_key(when), self.cause_and_remedy());
                return Err(Refusal::new(format!(
                    "`{key}={rule}`: {cause}, which does not give `{excess}` there; {remedy}"
                )));
            }
        }
        Ok(())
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

    /// Whether a task may have the network, device and IPC rules among `rules`.
    pub(crate) fn covers(&self, rules: &Rules) -> bool {
        let Policy { allow, deny, .. } = &self.policy;
        rules.net.iter().all(|rule| covers_network(allow, deny, rule))
            && rules.dev.iter().all(|rule| covers_device(allow, rule))
            && rules.ipc.iter().all(|rule| self.allows_ipc(rule))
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
        let covers_ports = |rules: &[NetRule]| {
            let mut ranges = Vec::from_iter(rules.iter().filter(covering).map(|rule| &rule.ports));
            ranges.sort_by_key(|ports| ports.start());
            let mut first_uncovered = u32::from(*rule.ports.start());
            for ports in ranges {
                if u32::from(*ports.start()) <= first_uncovered {
                    first_uncovered = first_uncovered.max(u32::from(*ports.end()) + 1);
                }
            }
            first_uncovered > u32::from(*rule.ports.end())
        };
        // The ceiling may deny a part of the rule. If it denies all of the rule, the task's author
        // has made a mistake and should be told.
        covers_ports(&allow.net) && !covers_ports(&deny.net)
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

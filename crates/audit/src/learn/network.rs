//! Learns the network rules that events need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use wasmlsm_policy::rule::{Action, Address, HostName, NetRule, Protocol, parse_list};
use wasmlsm_policy::{NetAccess, NetOp, NetVerdict, Policy};

use super::error::Error;
use crate::{Event, Op};

/// The limit on the number of distinct rules and host names that are collected.
const MAX_ENTRIES: usize = 10_000;
/// Nothing can be reached on port 0, so a rule for it allows a lookup or a socket and nothing else.
const UNREACHABLE_PORT: u16 = 0;

#[derive(Debug)]
pub(super) struct NetworkLearner {
    /// The allow rules of the base policy, including its startup rules.
    base_rules: NetAccess,
    /// The rules of the base policy without its startup rules.
    base_after_taint: NetAccess,
    /// The rules that were needed after the startup rule that covers them had ended.
    needed_after_taint: BTreeMap<String, NetRule>,
    /// The rules that the base policy lacks, sorted by operation. The order matters, because a
    /// connect rule also allows a client's implicit bind, and a bind rule also allows listening.
    needed: BTreeMap<(Op, String), NetRule>,
    lookups: BTreeSet<String>,
    sockets: Vec<Protocol>,
}

impl NetworkLearner {
    pub fn new(base: &Policy) -> Self {
        let base_rules = NetAccess { deny: Vec::new(), ..NetAccess::of(base) };
        let base_after_taint = NetAccess::after_taint(base);
        Self {
            base_rules,
            base_after_taint,
            needed_after_taint: BTreeMap::new(),
            needed: BTreeMap::new(),
            lookups: BTreeSet::new(),
            sockets: Vec::new(),
        }
    }

    pub fn observe(&mut self, event: &Event, rules: &str) -> Result<(), Error> {
        match event.op {
            Op::Socket => self
                .sockets
                .extend(event.protocol.filter(|protocol| !self.sockets.contains(protocol))),
            Op::Lookup => self.lookups.extend(event.address.clone().filter(|name| {
                HostName::new(name).is_some_and(|name| !self.base_rules.allows_lookup(&name))
            })),
            op => {
                let rules =
                    parse_list::<NetRule>(rules).into_iter().flatten().map(|(rule, _)| rule);
                for rule in rules {
                    let covers = |access: &NetAccess| {
                        access.allow.iter().any(|allowed| allowed.covers(&rule))
                    };
                    if !covers(&self.base_rules) {
                        self.needed.insert((op, rule.to_string()), rule);
                    } else if event.is_denial_with_rule() && !covers(&self.base_after_taint) {
                        self.needed_after_taint.insert(rule.to_string(), rule);
                    }
                }
            }
        }
        if self.needed.len() + self.needed_after_taint.len() + self.lookups.len() > MAX_ENTRIES {
            Err(Error::Endless("addresses"))
        } else {
            Ok(())
        }
    }

    /// The rules to add to the base policy.
    pub fn rules(&self) -> Vec<NetRule> {
        let mut access = self.base_rules.clone();
        for ((op, _), rule) in &self.needed {
            let operation = match op {
                Op::Bind => NetOp::Bind,
                Op::Listen => NetOp::Listen,
                _ => NetOp::Connect,
            };
            let is_allowed = match (&rule.address, rule.protocol) {
                (Address::Net(net), Some(protocol)) => {
                    let address = SocketAddr::new(net.addr(), *rule.ports.start());
                    access.evaluate(operation, protocol, address) == NetVerdict::Allowed
                }
                _ => false,
            };
            access.allow.extend((!is_allowed).then(|| rule.clone()));
        }
        access.allow.extend(self.needed_after_taint.values().cloned());
        let placeholder_rule = |protocol, address| NetRule {
            action: Action::Connect,
            protocol: Some(protocol),
            address,
            ports: UNREACHABLE_PORT..=UNREACHABLE_PORT,
        };
        for name in self.lookups.iter().filter_map(|name| HostName::new(name)) {
            if !access.allows_lookup(&name) {
                access.allow.push(placeholder_rule(Protocol::Tcp, Address::Name(name)));
            }
        }
        for protocol in &self.sockets {
            if !access.uses(*protocol) {
                access.allow.push(placeholder_rule(
                    *protocol,
                    Address::Net(std::net::IpAddr::from([127, 0, 0, 1]).into()),
                ));
            }
        }
        access.allow.split_off(self.base_rules.allow.len())
    }
}

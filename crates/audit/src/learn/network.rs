//! Learns the network rules that events need.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;

use wasmlsm_policy::edit::NetworkIndex;
use wasmlsm_policy::rule::{Action, Address, HostName, NetRule, Protocol, parse_list};
use wasmlsm_policy::{NetAccess, NetOp, Policy};

use super::error::Error;
use super::stand_ins::{Reason, StandIn, StandIns};
use crate::suggest::network::{EPHEMERAL_PORTS, for_host, socket_only};
use crate::{Event, Op};

/// The limit on the number of distinct rules and host names that are collected.
const MAX_ENTRIES: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct NetworkLearner {
    /// The allow rules of the base policy, including its startup rules.
    base: NetAccess,
    base_index: NetworkIndex,
    /// The rules of the base policy without its startup rules.
    base_after_taint: NetworkIndex,
    /// The rules that the base policy lacks, by their operation and their text. Each has the address
    /// of the first call that needed it.
    needed: BTreeMap<(Op, String), (NetRule, Option<SocketAddr>)>,
    /// The binds that serve other sockets, as protocol and port. Port 0 is one that the kernel chose.
    served: HashSet<(Protocol, u16)>,
    serves_udp: bool,
    stand_ins: StandIns<String>,
}

impl NetworkLearner {
    pub fn new(base: &Policy) -> Self {
        let rules = NetAccess { deny: Vec::new(), ..NetAccess::of(base) };
        Self {
            base_index: NetworkIndex::of(&rules.allow),
            base_after_taint: NetworkIndex::of(&base.allow.net),
            serves_udp: rules.ever_allows(Action::Bind, Protocol::Udp),
            base: rules,
            ..Self::default()
        }
    }

    /// Learns from `event`, which needs the network rules in the list `rules`. For a socket or a
    /// lookup the list may be empty, since only some of their records have a rule.
    pub fn observe(&mut self, event: &Event, rules: &str) -> Result<(), Error> {
        let listed = parse_list::<NetRule>(rules).into_iter().flatten();
        let mut rules = Vec::from_iter(listed.map(|(rule, _)| rule));
        let name = event.address.as_deref().and_then(HostName::new);
        match event.op {
            _ if !rules.is_empty() => {}
            Op::Socket => rules.extend(event.protocol.map(socket_only)),
            _ => rules.extend(name.as_ref().map(|name| for_host(name, advised_port(event)))),
        }
        let address = event.address.as_deref().and_then(|address| address.parse().ok());
        if let (Op::Bind | Op::Listen, Some(protocol), Some(address)) =
            (event.op, event.protocol, address)
        {
            self.note_server(event.op, protocol, address);
        }
        for rule in rules {
            // A lookup that knows its port is part of a request, which goes on to connect.
            let has_port = rule.ports.start() == rule.ports.end();
            let op = if event.op == Op::Lookup && has_port { Op::Connect } else { event.op };
            let base =
                if event.is_denial_with_rule() { &self.base_after_taint } else { &self.base_index };
            if !base.covers(&rule) {
                let rule = self.with_lasting_ports(op, rule);
                self.needed.entry((op, rule.to_string())).or_insert((rule, address));
            }
        }
        if self.needed.len() > MAX_ENTRIES { Err(Error::Endless("addresses")) } else { Ok(()) }
    }

    fn note_server(&mut self, op: Op, protocol: Protocol, address: SocketAddr) {
        if op == Op::Bind && !NetOp::Bind.is_implicit(address) {
            self.serves_udp |= protocol == Protocol::Udp;
            self.served.insert((protocol, address.port()));
        } else if op == Op::Listen && !self.served.contains(&(protocol, address.port())) {
            self.served.insert((protocol, 0));
        }
    }

    /// Widens a rule for a port that the kernel chose: that of a listener, of a client to which a
    /// UDP server replies, or of the task's own listener to which it connects.
    fn with_lasting_ports(&self, op: Op, rule: NetRule) -> NetRule {
        let (port, Some(protocol)) = (*rule.ports.start(), rule.protocol) else { return rule };
        let is_loopback = matches!(rule.address, Address::Net(net) if net.addr().is_loopback());
        let is_own_listener = is_loopback && self.served.contains(&(protocol, 0));
        let ports = match op {
            _ if !EPHEMERAL_PORTS.contains(&port) || self.served.contains(&(protocol, port)) => {
                return rule;
            }
            Op::Listen => 0..=0,
            Op::Connect if is_own_listener || (protocol == Protocol::Udp && self.serves_udp) => {
                EPHEMERAL_PORTS
            }
            _ => return rule,
        };
        NetRule { ports, ..rule }
    }

    /// The rules to add to the base policy, and those among them that are wider than what was used.
    pub fn finish(mut self) -> (Vec<NetRule>, Vec<StandIn>) {
        let mut access = self.base.clone();
        // A rule for one operation can allow a later one in this order too.
        for op in [Op::Connect, Op::Bind, Op::Listen, Op::Lookup, Op::Socket] {
            let index = NetworkIndex::of(&access.allow);
            let hosts = HashSet::<&HostName>::from_iter(access.allow.iter().filter_map(host_of));
            let connects =
                Protocol::ALL.map(|protocol| access.ever_allows(Action::Connect, protocol));
            let mut added = Vec::new();
            for (_, (rule, address)) in self.needed.iter().filter(|((own, _), _)| *own == op) {
                let protocol = rule.protocol.unwrap_or(Protocol::Tcp);
                let is_bound = |address: SocketAddr| {
                    let rule = NetRule::narrowest_for(NetOp::Bind, protocol, address, &[]);
                    index.covers(&rule) || index.covers(&NetRule { ports: 0..=0, ..rule })
                };
                let is_allowed = match op {
                    Op::Bind => address.is_some_and(|address| {
                        NetOp::Bind.is_implicit(address) && connects[protocol as usize]
                    }),
                    Op::Listen => address
                        .is_some_and(|address| !self.base_index.covers(rule) && is_bound(address)),
                    Op::Lookup => host_of(rule)
                        .is_some_and(|name| hosts.contains(name) || self.base.allows_lookup(name)),
                    Op::Socket => access.uses(protocol),
                    _ => false,
                };
                if !is_allowed {
                    note_stand_in(&mut self.stand_ins, op, rule, *address);
                    added.push(rule.clone());
                }
            }
            access.allow.extend(added);
        }
        let stand_ins = self.stand_ins.resolve(|rule| Some(rule.clone()));
        (access.allow.split_off(self.base.allow.len()), stand_ins)
    }
}

fn host_of(rule: &NetRule) -> Option<&HostName> {
    match &rule.address {
        Address::Name(name) => Some(name),
        Address::Any | Address::Net(_) => None,
    }
}

/// The port in the note of a lookup, where earlier releases put it.
fn advised_port(event: &Event) -> Option<u16> {
    event.note.as_deref()?.rsplit(':').next()?.parse().ok()
}

/// Notes `rule` if it is wider than the operation `op` on `address` that needed it.
fn note_stand_in(
    stand_ins: &mut StandIns<String>,
    op: Op,
    rule: &NetRule,
    address: Option<SocketAddr>,
) {
    let (reason, example) = match (op, address) {
        (Op::Socket, _) => (Reason::UnusedSocket, "a socket".into()),
        (Op::Lookup, _) => (Reason::UnknownPort, format!("a lookup of {}", rule.address)),
        (_, Some(address)) if rule.address == Address::Any => {
            (Reason::PortOnly, address.to_string())
        }
        (_, Some(address)) if rule.ports != (address.port()..=address.port()) => {
            (Reason::ChosenPort, address.to_string())
        }
        _ => return,
    };
    stand_ins.add(rule.to_string(), reason, example);
}

//! Decides whether the network rules allow an operation.
//!
//! `bpf/net.bpf.c` makes the same decision in the kernel, and the two must agree.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Policy;
use crate::rule::{Action, Address, HostName, NetRule, Protocol};

/// The network rules of one task.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NetAccess {
    /// The rules that allow operations.
    pub allow: Vec<NetRule>,
    /// Exceptions to the allow rules. A deny rule takes precedence over every allow rule.
    pub deny: Vec<NetRule>,
}

/// A network operation that a workload performs on an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum NetOp {
    /// Connects, or sends a datagram.
    Connect,
    /// Binds a socket.
    Bind,
    /// Listens on the socket's local address. The port is 0 if the socket is not bound.
    Listen,
}

/// Whether the rules allow a network operation, and if not, why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NetVerdict {
    /// The operation is allowed.
    Allowed,
    /// No rule allows the operation. The value is the narrowest rule that would.
    Lacks(NetRule),
    /// This deny rule forbids the operation.
    Excepted(NetRule),
}

/// A set of ports, stored as sorted ranges that neither overlap nor adjoin.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortSet(Vec<RangeInclusive<u16>>);

impl PortSet {
    /// Whether every port is in the set.
    pub fn is_everything(&self) -> bool {
        self.0 == [0..=u16::MAX]
    }

    /// Iterates over the ports in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u16> {
        self.0.iter().cloned().flatten()
    }
}

impl NetAccess {
    /// The network rules of `policy` that are active when the task starts, including the startup
    /// rules.
    pub fn of(policy: &Policy) -> Self {
        let allow = [&policy.allow.net[..], &policy.startup.net].concat();
        Self { allow, deny: policy.deny.net.clone() }
    }

    /// The network rules of `policy` that remain active after the task is tainted.
    pub fn after_taint(policy: &Policy) -> Self {
        Self { allow: policy.allow.net.clone(), deny: policy.deny.net.clone() }
    }

    /// Whether any rule allows `action` over `protocol`, for any address.
    pub fn ever_allows(&self, action: Action, protocol: Protocol) -> bool {
        self.allow.iter().any(|rule| rule.applies_to(action, protocol))
    }

    /// Whether any rule allows connecting or binding over `protocol`.
    pub fn uses(&self, protocol: Protocol) -> bool {
        self.ever_allows(Action::Connect, protocol) || self.ever_allows(Action::Bind, protocol)
    }

    /// Whether every operation is allowed.
    pub fn is_open(&self) -> bool {
        let open = |action, protocol| {
            self.allow.iter().any(|rule| {
                let everywhere = NetRule { protocol: rule.protocol, ..NetRule::everywhere(action) };
                rule.applies_to(action, protocol) && *rule == everywhere
            })
        };
        let both = |protocol| open(Action::Connect, protocol) && open(Action::Bind, protocol);
        self.deny.is_empty() && Protocol::ALL.into_iter().all(both)
    }

    /// Returns the verdict for `operation` on `address`, without regard to host names.
    pub fn evaluate(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
    ) -> NetVerdict {
        self.evaluate_resolved(operation, protocol, address, &[])
    }

    /// Whether the guest may resolve the host name `name`. It may if some `connect` rule covers the
    /// host, and no deny rule cancels that rule completely.
    pub fn allows_lookup(&self, name: &HostName) -> bool {
        let name = Address::Name(name.clone());
        let covers_host =
            |rule: &&NetRule| rule.action == Action::Connect && rule.address.covers(&name);
        let cancels = |deny: &NetRule, allow: &NetRule| {
            deny.protocol.is_none_or(|protocol| Some(protocol) == allow.protocol)
                && [allow.ports.start(), allow.ports.end()]
                    .iter()
                    .all(|port| deny.ports.contains(port))
        };
        self.allow
            .iter()
            .filter(covers_host)
            .any(|allow| !self.deny.iter().filter(covers_host).any(|deny| cancels(deny, allow)))
    }

    /// A deny rule that matches `name` by host name, not by address.
    pub fn exception_for(&self, name: &HostName) -> Option<&NetRule> {
        self.deny
            .iter()
            .find(|rule| matches!(&rule.address, Address::Name(pattern) if pattern.covers(name)))
    }

    /// Whether the rules let the guest resolve any host name at all.
    pub fn has_lookups(&self) -> bool {
        self.allow
            .iter()
            .any(|rule| rule.action == Action::Connect && !matches!(rule.address, Address::Net(_)))
    }

    /// Whether any rule has a host name in place of an address.
    pub fn names_hosts(&self) -> bool {
        self.allow.iter().chain(&self.deny).any(|rule| matches!(rule.address, Address::Name(_)))
    }

    /// Returns the verdict for `operation` on `address`. `names` are the host names that have
    /// resolved to this address.
    pub fn evaluate_resolved(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> NetVerdict {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        if operation.is_implicit(address) && self.ever_allows(Action::Connect, protocol) {
            return NetVerdict::Allowed;
        }
        let denies = |rule: &&NetRule| {
            rule.applies_to(operation.action(), protocol)
                && rule.ports.contains(&port)
                && (overlaps(&rule.address, ip) || matches_host_name(&rule.address, names))
        };
        if let Some(rule) = self.deny.iter().find(denies) {
            return NetVerdict::Excepted(rule.clone());
        }
        match self.allow.iter().any(|rule| rule.matches(operation, protocol, address, names)) {
            true => NetVerdict::Allowed,
            false => NetVerdict::Lacks(NetRule::narrowest_for(operation, protocol, address, names)),
        }
    }

    /// The ports on which `action` is allowed for at least one address. Landlock filters only by
    /// port, so this is the closest that it can come to the rules.
    pub fn ports(&self, action: Action, protocol: Protocol) -> PortSet {
        let applies = |rule: &&NetRule| rule.applies_to(action, protocol);
        let indices =
            |rule: &NetRule| usize::from(*rule.ports.start())..=usize::from(*rule.ports.end());
        let implicit = action == Action::Bind && self.ever_allows(Action::Connect, protocol);
        if !implicit && !self.ever_allows(action, protocol) {
            return PortSet(Vec::new());
        }
        let mut open = vec![false; 1 << 16];
        for rule in self.allow.iter().filter(applies) {
            open[indices(rule)].fill(true);
        }
        for rule in self.deny.iter().filter(applies).filter(|rule| rule.address == Address::Any) {
            open[indices(rule)].fill(false);
        }
        open[0] |= implicit;

        let mut ranges: Vec<RangeInclusive<u16>> = Vec::new();
        for port in (0..=u16::MAX).filter(|port| open[usize::from(*port)]) {
            match ranges.last_mut() {
                Some(last) if *last.end() + 1 == port => *last = *last.start()..=port,
                _ => ranges.push(port..=port),
            }
        }
        PortSet(ranges)
    }
}

impl NetOp {
    /// The action of the rules that apply to this operation.
    pub fn action(self) -> Action {
        if self == Self::Connect { Action::Connect } else { Action::Bind }
    }

    /// Whether this is a bind to the wildcard address and port 0, which a client makes before it
    /// connects or sends.
    pub fn is_implicit(self, address: SocketAddr) -> bool {
        self == Self::Bind && address.ip().to_canonical().is_unspecified() && address.port() == 0
    }
}

impl NetRule {
    /// The narrowest rule that allows `operation` on `address`. If host `names` have resolved to
    /// the address, the rule uses the last of them.
    pub fn narrowest_for(
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> Self {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        let address = names.last().cloned().map_or(Address::Net(ip.into()), Address::Name);
        Self { action: operation.action(), protocol: Some(protocol), address, ports: port..=port }
    }

    /// Whether this rule matches `operation` on `address`, or on one of the host `names` that have
    /// resolved to it.
    pub fn matches(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> bool {
        // A rule for port 0 covers whichever port the kernel chose for it.
        let any_port = operation == NetOp::Listen && self.ports.contains(&0);
        self.applies_to(operation.action(), protocol)
            && (self.ports.contains(&address.port()) || any_port)
            && (contains(&self.address, address.ip().to_canonical())
                || matches_host_name(&self.address, names))
    }

    /// Whether this rule matches every operation that `other` matches.
    pub fn covers(&self, other: &Self) -> bool {
        self.action == other.action
            && self.protocol.is_none_or(|protocol| Some(protocol) == other.protocol)
            && self.address.covers(&other.address)
            && [other.ports.start(), other.ports.end()].iter().all(|port| self.ports.contains(port))
    }

    /// The rule for the operations that both rules are certain to match, if there are any.
    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let protocol = self.protocol.or(other.protocol);
        let address =
            if self.address.covers(&other.address) { other } else { self }.address.clone();
        let low = *self.ports.start().max(other.ports.start());
        let ports = low..=*self.ports.end().min(other.ports.end());
        let shared = Self { action: self.action, protocol, address, ports };
        (!shared.ports.is_empty() && self.covers(&shared) && other.covers(&shared))
            .then_some(shared)
    }
}

fn matches_host_name(address: &Address, names: &[HostName]) -> bool {
    matches!(address, Address::Name(pattern) if names.iter().any(|name| pattern.covers(name)))
}

fn contains(address: &Address, ip: IpAddr) -> bool {
    match address {
        Address::Any => true,
        Address::Net(net) => net.contains(&ip),
        Address::Name(_) => false,
    }
}

/// Whether an operation on `ip` could reach one of the addresses in `address`.
///
/// `0.0.0.0` stands for every IPv4 address of the node: a bind to it binds them all, and a
/// connection to it reaches one of them. `::` does the same for both IPv4 and IPv6.
fn overlaps(address: &Address, ip: IpAddr) -> bool {
    match address {
        Address::Net(net) if ip.is_unspecified() => ip.is_ipv6() || net.addr().is_ipv4(),
        _ => contains(address, ip),
    }
}

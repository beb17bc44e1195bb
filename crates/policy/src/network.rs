//! The verdict for a network operation. `bpf/net.bpf.c` reaches the same one.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Policy;
use crate::rule::{Action, Address, HostName, NetRule, Protocol};

/// The network rules of one task.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NetAccess {
    /// What may be done.
    pub allow: Vec<NetRule>,
    /// Exceptions, which beat any allow.
    pub deny: Vec<NetRule>,
}

/// Something that a workload does with an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum NetOp {
    /// Connects, or sends a datagram.
    Connect,
    /// Binds a socket.
    Bind,
    /// Listens on the address that a socket has; port 0 if it has none.
    Listen,
}

/// Whether a network operation may go ahead.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NetVerdict {
    /// It may.
    Allowed,
    /// It may not, until this rule allows it.
    Lacks(NetRule),
    /// It may not, because of this exception.
    Excepted(NetRule),
}

/// Ports, as ranges that do not touch, in order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortSet(Vec<RangeInclusive<u16>>);

impl PortSet {
    /// Whether every port is in the set.
    pub fn is_everything(&self) -> bool {
        self.0 == [0..=u16::MAX]
    }

    /// Each port.
    pub fn iter(&self) -> impl Iterator<Item = u16> {
        self.0.iter().cloned().flatten()
    }
}

impl NetAccess {
    /// The network rules of `policy`, as they are when a task starts.
    pub fn of(policy: &Policy) -> Self {
        let allow = [&policy.allow.net[..], &policy.startup.net].concat();
        Self { allow, deny: policy.deny.net.clone() }
    }

    /// Those that are left once it is tainted.
    pub fn once_tainted(policy: &Policy) -> Self {
        Self { allow: policy.allow.net.clone(), deny: policy.deny.net.clone() }
    }

    /// Whether any rule allows `action` over `protocol`, anywhere.
    pub fn ever_allows(&self, action: Action, protocol: Protocol) -> bool {
        self.allow.iter().any(|rule| rule.is_about(action, protocol))
    }

    /// Whether a socket of `protocol` can be of any use.
    pub fn uses(&self, protocol: Protocol) -> bool {
        self.ever_allows(Action::Connect, protocol) || self.ever_allows(Action::Bind, protocol)
    }

    /// Whether every operation is allowed.
    pub fn is_open(&self) -> bool {
        let open = |action, protocol| {
            self.allow.iter().any(|rule| {
                let everywhere = NetRule { protocol: rule.protocol, ..NetRule::everywhere(action) };
                rule.is_about(action, protocol) && *rule == everywhere
            })
        };
        let both = |protocol| open(Action::Connect, protocol) && open(Action::Bind, protocol);
        self.deny.is_empty() && Protocol::ALL.into_iter().all(both)
    }

    /// Judges `operation` on `address`.
    pub fn judge(&self, operation: NetOp, protocol: Protocol, address: SocketAddr) -> NetVerdict {
        self.judge_resolved(operation, protocol, address, &[])
    }

    /// Whether `name` may be looked up: some rule is about it, and no deny takes all of that rule.
    pub fn allows_lookup(&self, name: &HostName) -> bool {
        let name = Address::Name(name.clone());
        let about = |rule: &&NetRule| rule.action == Action::Connect && rule.address.covers(&name);
        let voids = |deny: &NetRule, allow: &NetRule| {
            deny.protocol.is_none_or(|own| Some(own) == allow.protocol)
                && [allow.ports.start(), allow.ports.end()]
                    .iter()
                    .all(|port| deny.ports.contains(port))
        };
        self.allow
            .iter()
            .filter(about)
            .any(|allow| !self.deny.iter().filter(about).any(|deny| voids(deny, allow)))
    }

    /// A deny that is about `name` by its name.
    pub fn exception_for(&self, name: &HostName) -> Option<&NetRule> {
        self.deny
            .iter()
            .find(|rule| matches!(&rule.address, Address::Name(own) if own.covers(name)))
    }

    /// Whether any name at all may be looked up.
    pub fn has_lookups(&self) -> bool {
        self.allow
            .iter()
            .any(|rule| rule.action == Action::Connect && !matches!(rule.address, Address::Net(_)))
    }

    /// Judges `operation` on `address`, which each of `names` has resolved to.
    pub fn judge_resolved(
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
            rule.is_about(operation.action(), protocol)
                && rule.ports.contains(&port)
                && (overlaps(&rule.address, ip) || is_named(&rule.address, names))
        };
        if let Some(rule) = self.deny.iter().find(denies) {
            return NetVerdict::Excepted(rule.clone());
        }
        match self.allow.iter().any(|rule| rule.matches(operation, protocol, address, names)) {
            true => NetVerdict::Allowed,
            false => NetVerdict::Lacks(NetRule::just(operation, protocol, address, names)),
        }
    }

    /// The ports at which `action` is allowed for some address: as near as Landlock can get.
    pub fn ports(&self, action: Action, protocol: Protocol) -> PortSet {
        let about = |rule: &&NetRule| rule.is_about(action, protocol);
        let indices =
            |rule: &NetRule| usize::from(*rule.ports.start())..=usize::from(*rule.ports.end());
        let implicit = action == Action::Bind && self.ever_allows(Action::Connect, protocol);
        if !implicit && !self.ever_allows(action, protocol) {
            return PortSet(Vec::new());
        }
        let mut open = vec![false; 1 << 16];
        for rule in self.allow.iter().filter(about) {
            open[indices(rule)].fill(true);
        }
        for rule in self.deny.iter().filter(about).filter(|rule| rule.address == Address::Any) {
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
    /// The kind of rule that is about it.
    pub fn action(self) -> Action {
        if self == Self::Connect { Action::Connect } else { Action::Bind }
    }

    /// Whether this is the bind that a client makes before it names its peer.
    pub fn is_implicit(self, address: SocketAddr) -> bool {
        self == Self::Bind && address.ip().to_canonical().is_unspecified() && address.port() == 0
    }
}

impl NetRule {
    /// The narrowest rule for `operation` on `address`, which each of `names` has resolved to.
    pub fn just(
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> Self {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        let address = names.last().cloned().map_or(Address::Net(ip.into()), Address::Name);
        Self { action: operation.action(), protocol: Some(protocol), address, ports: port..=port }
    }

    /// Whether this rule takes that operation in.
    pub fn matches(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> bool {
        // A rule for port 0 covers whichever port the kernel chose for it.
        let any_port = operation == NetOp::Listen && self.ports.contains(&0);
        self.is_about(operation.action(), protocol)
            && (self.ports.contains(&address.port()) || any_port)
            && (contains(&self.address, address.ip().to_canonical())
                || is_named(&self.address, names))
    }

    /// Whether all that `other` is about, this is about too.
    pub fn covers(&self, other: &Self) -> bool {
        self.action == other.action
            && self.protocol.is_none_or(|own| Some(own) == other.protocol)
            && self.address.covers(&other.address)
            && [other.ports.start(), other.ports.end()].iter().all(|port| self.ports.contains(port))
    }

    /// What both rules are sure to be about.
    pub(crate) fn shared_with(&self, other: &Self) -> Option<Self> {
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

fn is_named(address: &Address, names: &[HostName]) -> bool {
    matches!(address, Address::Name(own) if names.iter().any(|name| own.covers(name)))
}

fn contains(address: &Address, ip: IpAddr) -> bool {
    match address {
        Address::Any => true,
        Address::Net(net) => net.contains(&ip),
        Address::Name(_) => false,
    }
}

/// Whether using `ip` could use one of `address`.
///
/// `0.0.0.0` stands for any address of the node: binding it binds them all, and connecting to it
/// reaches one of them. `::` does the same for both families.
fn overlaps(address: &Address, ip: IpAddr) -> bool {
    match address {
        Address::Net(net) if ip.is_unspecified() => ip.is_ipv6() || net.addr().is_ipv4(),
        _ => contains(address, ip),
    }
}

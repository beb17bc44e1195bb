//! Suggests the network rules that an operation needs.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use wasmlsm_policy::evaluator::{Evaluator, NetCall};
use wasmlsm_policy::rule::{Action, Address, HostName, NetRule, Protocol};
use wasmlsm_policy::{Acceptance, NetAccess, NetOp, Rules};

use super::{Advice, Suggestion, first_accepted};

/// The ports from which Linux, macOS and Windows choose when a program asks for any port.
pub(crate) const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=u16::MAX;
/// The number of a ceiling's rules that are tried when the usual suggestion exceeds the ceiling.
const MAX_CEILING_CANDIDATES: usize = 16;
const PORT_ONLY: &str = "this node can enforce the port but not the address";
const CHOSEN_PORT: &str = "port 0 stands for the port that the kernel chooses";
const CLIENT_PORT: &str = "a client has another port each time";

/// The policy that a rule is meant for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Base {
    /// The task's policy.
    Requested,
    /// A policy that has no other rule.
    Empty,
}

impl Base {
    fn check(self, evaluator: &Evaluator, rule: &NetRule) -> Result<(), String> {
        let rules = Rules { net: vec![rule.clone()], ..Rules::default() };
        match self {
            Self::Requested => acceptance(evaluator).check_added(rules),
            Self::Empty => acceptance(evaluator).check_alone(rules),
        }
    }
}

fn acceptance(evaluator: &Evaluator) -> &Acceptance {
    &evaluator.watched().hints.acceptance
}

fn ceiling_rules(evaluator: &Evaluator) -> impl Iterator<Item = &NetRule> {
    acceptance(evaluator).ceilings().flat_map(|ceiling| &ceiling.policy.allow.net)
}

/// The rule for a connect, bind or listen.
pub(crate) fn for_address(evaluator: &Evaluator, call: NetCall<'_>, base: Base) -> Advice {
    let NetCall { operation, protocol, address, names } = call;
    let serves_udp =
        || evaluator.requested_rules().network(false).ever_allows(Action::Bind, Protocol::Udp);
    let lasting_ports = match (operation, protocol) {
        _ if !EPHEMERAL_PORTS.contains(&address.port()) => None,
        // If the task chose this port itself, the rule for its `bind` also lets it listen.
        (NetOp::Listen, _) => Some((0..=0, Some(CHOSEN_PORT))),
        (NetOp::Connect, Protocol::Udp) if serves_udp() => {
            Some((EPHEMERAL_PORTS, Some(CLIENT_PORT)))
        }
        _ => None,
    };
    let by_address = NetRule::narrowest_for(operation, protocol, address, &[]);
    let addresses = [
        (NetRule::narrowest_for(operation, protocol, address, names).address, None),
        (by_address.address.clone(), None),
        (Address::Any, Some(PORT_ONLY)),
    ];
    let ports = lasting_ports.into_iter().chain([(by_address.ports.clone(), None)]);
    let candidates = ports.flat_map(|(ports, port_note)| {
        addresses.clone().map(|(address, address_note)| {
            let rule = NetRule { address, ports: ports.clone(), ..by_address.clone() };
            (rule, [address_note, port_note])
        })
    });
    let (rule, notes) = first_accepted(candidates, |(rule, _)| base.check(evaluator, rule))?;
    let notes = notes.into_iter().flatten().map(String::from).collect();
    Ok(Suggestion { annotation: format!("net-allow={rule}"), flag: None, notes })
}

/// The rule for a socket that is not connected yet. Nothing can be reached on port 0, so it allows
/// the socket and nothing else.
pub(crate) fn socket_only(protocol: Protocol) -> NetRule {
    NetRule::narrowest_for(NetOp::Connect, protocol, (Ipv4Addr::LOCALHOST, 0).into(), &[])
}

/// The narrowest rule that lets the task create a socket of `protocol`.
pub(crate) fn for_socket(
    evaluator: &Evaluator,
    protocol: Protocol,
    base: Base,
) -> Result<NetRule, String> {
    let usual = socket_only(protocol);
    let of_ceilings =
        ceiling_rules(evaluator).filter(|rule| rule.applies_to(rule.action, protocol));
    let of_ceilings = of_ceilings.take(MAX_CEILING_CANDIDATES).flat_map(|rule| {
        let single = match &rule.address {
            Address::Net(net) => Address::Net(net.addr().into()),
            Address::Any | Address::Name(_) => usual.address.clone(),
        };
        let ports = *rule.ports.start()..=*rule.ports.start();
        [single, rule.address.clone()].map(|address| NetRule {
            action: rule.action,
            protocol: Some(protocol),
            address,
            ports: ports.clone(),
        })
    });
    let candidates = [usual.clone(), NetRule { address: Address::Any, ..usual.clone() }];
    first_accepted(candidates.into_iter().chain(of_ceilings), |rule| base.check(evaluator, rule))
}

/// The rule for connecting to `name`, on every port if `port` is not known.
pub(crate) fn for_host(name: &HostName, port: Option<u16>) -> NetRule {
    NetRule {
        action: Action::Connect,
        protocol: Some(Protocol::Tcp),
        address: Address::Name(name.clone()),
        ports: port.map_or(0..=u16::MAX, |port| port..=port),
    }
}

/// The rule that lets the task look up `name`, and then connect to it.
pub(crate) fn for_lookup(
    evaluator: &Evaluator,
    name: &HostName,
    port: Option<u16>,
    base: Base,
) -> Result<NetRule, String> {
    let usual = for_host(name, port);
    let of_ceilings = ceiling_rules(evaluator).filter(|rule| {
        port.is_none() && rule.action == Action::Connect && rule.address.covers(&usual.address)
    });
    let of_ceilings = of_ceilings.take(MAX_CEILING_CANDIDATES).map(|rule| NetRule {
        protocol: rule.protocol.or(usual.protocol),
        ports: rule.ports.clone(),
        ..usual.clone()
    });
    let denies = evaluator.requested_rules().network(false).deny.iter();
    let denies =
        denies.filter(|deny| base == Base::Requested && deny.address.covers(&usual.address));
    first_accepted([usual.clone()].into_iter().chain(of_ceilings), |rule| {
        let cancels = |deny: &&NetRule| {
            !NetAccess { allow: vec![rule.clone()], deny: vec![(*deny).clone()] }
                .allows_lookup(name)
        };
        match denies.clone().find(cancels) {
            Some(deny) => Err(format!("`net-deny={deny}` forbids it")),
            None => base.check(evaluator, rule),
        }
    })
}

//! `connect|bind tcp|udp|any ADDRESS:PORTS`

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Fault, HostName, Rule, Text, name_of};

/// A network rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetRule {
    /// Which end of a connection the rule is about.
    pub action: Action,
    /// `None` for `any`.
    pub protocol: Option<Protocol>,
    /// The peer for `connect`, the local address for `bind`.
    pub address: Address,
    /// The ports at that address.
    pub ports: RangeInclusive<u16>,
}

/// What is done with an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Connecting to it, or sending it a datagram.
    Connect,
    /// Binding a socket to it, or listening on it.
    Bind,
}

/// A transport protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Protocol {
    Tcp,
    Udp,
}

/// The addresses that a rule is about.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Address {
    /// `*`: all of IPv4 and IPv6.
    Any,
    /// An IP address or a range of them. IPv4-mapped ones are held as IPv4.
    Net(IpNet),
    /// What a name resolves to.
    Name(HostName),
}

impl Address {
    /// Whether all that `other` stands for is sure to be among what this does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Net(own), Self::Net(other)) => own.contains(other),
            (Self::Name(own), Self::Name(other)) => own.covers(other),
            _ => false,
        }
    }
}

const ACTIONS: [(&str, Action); 2] = [("connect", Action::Connect), ("bind", Action::Bind)];
const PROTOCOLS: [(&str, Option<Protocol>); 3] =
    [("tcp", Some(Protocol::Tcp)), ("udp", Some(Protocol::Udp)), ("any", None)];
const ALL_PORTS: RangeInclusive<u16> = 0..=u16::MAX;

impl Protocol {
    /// Both of them.
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];
}

impl NetRule {
    /// The rule about every address and port.
    pub fn everywhere(action: Action) -> Self {
        Self { action, protocol: None, address: Address::Any, ports: ALL_PORTS }
    }

    /// What the rule is about, in words.
    pub fn meaning(&self) -> String {
        let verbs = match (self.action, self.protocol) {
            (Action::Connect, Some(Protocol::Tcp)) => "connect",
            (Action::Connect, _) => "connect,send",
            (Action::Bind, Some(Protocol::Udp)) => "bind",
            (Action::Bind, _) => "bind,listen",
        };
        verbs.into()
    }

    /// Whether the rule says anything about `action` over `protocol`.
    pub fn is_about(&self, action: Action, protocol: Protocol) -> bool {
        self.action == action && self.protocol.is_none_or(|own| own == protocol)
    }
}

impl Rule for NetRule {
    fn parse(rule: Text<'_>) -> Result<Self, Fault> {
        let (action, rest) = rule.word();
        let (protocol, target) = rest.word();
        let action = action.keyword("network action", &ACTIONS)?;
        let protocol = protocol.keyword("protocol", &PROTOCOLS)?;
        let colon = target.text.rfind(':').filter(|at| !target.text[*at..].contains(']'));
        let Some(colon) = colon else {
            let help = "end the rule with `ADDRESS:PORTS`, such as `10.0.0.0/8:443` or `*:*`";
            return Err(rule.fault(format!("`{}` has no port", rule.text), help));
        };
        let (address, ports) = target.around(colon);
        let parsed =
            Self { action, protocol, address: parse_address(address)?, ports: parse_ports(ports)? };
        if action == Action::Bind && matches!(parsed.address, Address::Name(_)) {
            return Err(address.fault("a host name cannot be bound", "write `*` or an address"));
        }
        Ok(parsed)
    }
}

fn parse_address(address: Text<'_>) -> Result<Address, Fault> {
    let text = address.text;
    if text == "*" {
        return Ok(Address::Any);
    }
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let bare = bracketed.map_or(text.into(), |(inside, after)| format!("{inside}{after}"));
    let net = bare.parse::<IpNet>().ok().or_else(|| bare.parse::<IpAddr>().ok().map(IpNet::from));
    // `010` is 8 to some programs and 10 to others.
    let plain = |net: &IpNet| bare.split('/').next().is_some_and(|ip| ip.parse() == Ok(net.addr()));
    let Some(net) = net.filter(plain) else {
        return HostName::pattern(text).map(Address::Name).ok_or_else(|| not_an_address(address));
    };
    if net.addr().is_ipv6() && bracketed.is_none() {
        let help = format!("write `[{bare}]:PORTS`");
        return Err(address.fault("an IPv6 address needs brackets", help));
    }
    if net != net.trunc() {
        let (range, one) = (Address::Net(net.trunc()), Address::Net(net.addr().into()));
        let help = format!("write `{range}` for the range, or `{one}` for one address");
        return Err(address.fault(format!("`{text}` has bits set past its prefix"), help));
    }
    let unmapped = match (net.addr(), net.addr().to_canonical()) {
        (IpAddr::V6(_), v4 @ IpAddr::V4(_)) => IpNet::new(v4, net.prefix_len() - 96).ok(),
        _ => None,
    };
    Ok(Address::Net(unmapped.unwrap_or(net)))
}

fn not_an_address(address: Text<'_>) -> Fault {
    let help = match address.text {
        text if text.contains("://") => "write the host alone, such as `example.com:443`",
        text if !text.is_ascii() => "write a host name in its ASCII form, which starts with `xn--`",
        _ => {
            "write `*`, an IP address, a CIDR range, a host name or `*.domain`, with `;` between rules"
        }
    };
    address.fault(format!("`{}` is not an address", address.text), help)
}

fn parse_ports(ports: Text<'_>) -> Result<RangeInclusive<u16>, Fault> {
    if ports.text == "*" {
        return Ok(ALL_PORTS);
    }
    let (low, high) = ports.text.find('-').map_or((ports, ports), |at| ports.around(at));
    match (low.number(), high.number()) {
        (Some(low), Some(high)) if low <= high => Ok(low..=high),
        _ => Err(ports.fault(
            format!("`{}` is not a port or a range of ports", ports.text),
            "write `*`, a number up to 65535, or `LOW-HIGH`; more ports need more rules",
        )),
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(name_of(&PROTOCOLS, &Some(*self)))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let net = match self {
            Self::Any => return f.write_str("*"),
            Self::Name(name) => return name.fmt(f),
            Self::Net(net) => net,
        };
        let single = net.prefix_len() == net.max_prefix_len();
        let text = if single { net.addr().to_string() } else { net.to_string() };
        match net {
            IpNet::V4(_) => f.write_str(&text),
            IpNet::V6(_) => write!(f, "[{text}]"),
        }
    }
}

impl fmt::Display for NetRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = name_of(&ACTIONS, &self.action);
        let protocol = name_of(&PROTOCOLS, &self.protocol);
        write!(f, "{action} {protocol} {}:", self.address)?;
        match (self.ports.start(), self.ports.end()) {
            _ if self.ports == ALL_PORTS => f.write_str("*"),
            (low, high) if low == high => write!(f, "{low}"),
            (low, high) => write!(f, "{low}-{high}"),
        }
    }
}

//! Network rules, written as `connect|bind tcp|udp|any ADDRESS:PORTS`.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::host::HostName;
use super::syntax::{Rule, SpannedText, name_of};
use crate::diagnostic::ParseError;

/// A network rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetRule {
    /// Whether the rule applies to connecting or to binding.
    pub action: Action,
    /// The transport protocol. `None` stands for `any`.
    pub protocol: Option<Protocol>,
    /// The remote address for `connect`, or the local address for `bind`.
    pub address: Address,
    /// The ports at that address.
    pub ports: RangeInclusive<u16>,
}

/// The use of an address that a rule applies to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Connecting to the address, or sending a datagram to it.
    Connect,
    /// Binding a socket to the address, or listening on it.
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

/// The addresses that a rule matches.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Address {
    /// `*`: all of IPv4 and IPv6.
    Any,
    /// An IP address or a CIDR range. IPv4-mapped IPv6 addresses are stored as IPv4.
    Net(IpNet),
    /// The addresses that a host name resolves to.
    Name(HostName),
}

impl Address {
    /// The addresses in `range`, whose bits past the prefix are ignored.
    pub fn from_range(range: IpNet) -> Self {
        let range = range.trunc();
        let unmapped = match (range.addr(), range.addr().to_canonical()) {
            (IpAddr::V6(_), v4 @ IpAddr::V4(_)) => IpNet::new(v4, range.prefix_len() - 96).ok(),
            _ => None,
        };
        Self::Net(unmapped.unwrap_or(range))
    }

    /// Whether every address in `other` is certain to be among these addresses.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Net(outer), Self::Net(other)) => outer.contains(other),
            (Self::Name(outer), Self::Name(other)) => outer.covers(other),
            _ => false,
        }
    }
}

const ACTIONS: [(&str, Action); 2] = [("connect", Action::Connect), ("bind", Action::Bind)];
const PROTOCOLS: [(&str, Option<Protocol>); 3] =
    [("tcp", Some(Protocol::Tcp)), ("udp", Some(Protocol::Udp)), ("any", None)];
const ALL_PORTS: RangeInclusive<u16> = 0..=u16::MAX;

impl Protocol {
    /// Every protocol that a rule can name.
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];
}

impl NetRule {
    /// The rule that matches `action` for every protocol, address and port.
    pub fn everywhere(action: Action) -> Self {
        Self { action, protocol: None, address: Address::Any, ports: ALL_PORTS }
    }

    /// The operations that the rule matches, as `wasmlsm explain` shows them.
    pub fn describe(&self) -> String {
        let verbs = match (self.action, self.protocol) {
            (Action::Connect, Some(Protocol::Tcp)) => "connect",
            (Action::Connect, _) => "connect,send",
            (Action::Bind, Some(Protocol::Udp)) => "bind",
            (Action::Bind, _) => "bind,listen",
        };
        verbs.into()
    }

    /// Whether the rule applies to `action` over `protocol`.
    pub fn applies_to(&self, action: Action, protocol: Protocol) -> bool {
        self.action == action && self.protocol.is_none_or(|rule_protocol| rule_protocol == protocol)
    }
}

impl Rule for NetRule {
    fn parse(rule: SpannedText<'_>) -> Result<Self, ParseError> {
        let (action, rest) = rule.split_word();
        let (protocol, target) = rest.split_word();
        let action = action.keyword("network action", &ACTIONS)?;
        let protocol = protocol.keyword("protocol", &PROTOCOLS)?;
        let colon = target.text.rfind(':').filter(|colon| !target.text[*colon..].contains(']'));
        let Some(colon) = colon else {
            let help = "end the rule with `ADDRESS:PORTS`, such as `10.0.0.0/8:443` or `*:*`";
            return Err(rule.error(format!("`{}` has no port", rule.text), help));
        };
        let (address, ports) = target.split_around(colon);
        let parsed =
            Self { action, protocol, address: parse_address(address)?, ports: parse_ports(ports)? };
        if action == Action::Bind && matches!(parsed.address, Address::Name(_)) {
            return Err(address.error("a host name cannot be bound", "write `*` or an address"));
        }
        Ok(parsed)
    }
}

fn parse_address(address: SpannedText<'_>) -> Result<Address, ParseError> {
    let text = address.text;
    if text == "*" {
        return Ok(Address::Any);
    }
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let bare = bracketed.map_or(text.into(), |(inside, after)| format!("{inside}{after}"));
    let net = bare.parse::<IpNet>().ok().or_else(|| bare.parse::<IpAddr>().ok().map(IpNet::from));
    // Leading zeros are refused, because some programs read `010` as 8 and others as 10.
    let is_unambiguous =
        |net: &IpNet| bare.split('/').next().is_some_and(|ip| ip.parse() == Ok(net.addr()));
    let Some(net) = net.filter(is_unambiguous) else {
        return HostName::pattern(text).map(Address::Name).ok_or_else(|| not_an_address(address));
    };
    if net.addr().is_ipv6() && bracketed.is_none() {
        let help = format!("write `[{bare}]:PORTS`");
        return Err(address.error("an IPv6 address needs brackets", help));
    }
    if net != net.trunc() {
        let (range, single) = (Address::Net(net.trunc()), Address::Net(net.addr().into()));
        let help = format!("write `{range}` for the range, or `{single}` for one address");
        return Err(address.error(format!("`{text}` has bits set past its prefix"), help));
    }
    Ok(Address::from_range(net))
}

fn not_an_address(address: SpannedText<'_>) -> ParseError {
    let help = match address.text {
        text if text.contains("://") => "write the host alone, such as `example.com:443`",
        text if !text.is_ascii() => "write a host name in its ASCII form, which starts with `xn--`",
        _ => {
            "write `*`, an IP address, a CIDR range, a host name or `*.domain`, with `;` between rules"
        }
    };
    address.error(format!("`{}` is not an address", address.text), help)
}

fn parse_ports(ports: SpannedText<'_>) -> Result<RangeInclusive<u16>, ParseError> {
    if ports.text == "*" {
        return Ok(ALL_PORTS);
    }
    let (low, high) = ports.text.find('-').map_or((ports, ports), |dash| ports.split_around(dash));
    match (low.number(), high.number()) {
        (Some(low), Some(high)) if low <= high => Ok(low..=high),
        _ => Err(ports.error(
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

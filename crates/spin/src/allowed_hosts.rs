//! Parses and matches a component's `allowed_outbound_hosts`, and turns it into network rules.
//!
//! An entry is `SCHEME://HOST[:PORT]`. Each part may be `*`. The host may also be `*.DOMAIN`, a CIDR
//! range or `self`, and the port may be a range `LOW..HIGH`, which does not include `HIGH`.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use url::Host;
use wasmlsm_policy::rule::{Action, Address, HostName, NetRule, Protocol};

/// A request for `ID.spin.internal` goes to the component `ID` of the same application.
const CHAINING_SUFFIX: &str = ".spin.internal";
const DEFAULT_PORTS: [(&str, u16); 6] = [
    ("http", 80),
    ("https", 443),
    ("mqtt", 1883),
    ("mysql", 3306),
    ("postgres", 5432),
    ("redis", 6379),
];

/// The destinations that one component may reach.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllowedHosts(Vec<Entry>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    /// `None` stands for `*`.
    scheme: Option<String>,
    /// `None` stands for `self`.
    address: Option<Address>,
    ports: RangeInclusive<u16>,
}

impl AllowedHosts {
    /// Adds an entry whose templates have been filled in. An error does not quote the entry, which
    /// may contain a secret.
    pub fn add(&mut self, entry: &str) -> Result<()> {
        self.0.push(Entry::parse(entry.trim())?);
        Ok(())
    }

    /// Whether the component may send a request to `host`, which is written as in a URL.
    pub fn allows(&self, scheme: &str, host: &str, port: u16) -> bool {
        let address = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => Some(Address::Net(ip.to_canonical().into())),
            Err(_) => HostName::new(host).map(Address::Name),
        };
        address.is_some_and(|address| self.allows_address(scheme, &address, port))
    }

    /// Whether the component may send a request to its own application.
    pub fn allows_self(&self) -> bool {
        self.0.iter().any(|entry| {
            matches!(entry.address, None | Some(Address::Any))
                && (entry.has_scheme("http") || entry.has_scheme("https"))
        })
    }

    /// Whether the component may resolve `name`, which it may if an entry covers that name.
    pub fn allows_lookup(&self, name: &HostName) -> bool {
        let name = Address::Name(name.clone());
        self.0.iter().any(|entry| entry.covers(&name))
    }

    /// Whether the component may connect or send to `address` from a socket. `names` are the host
    /// names that have resolved to the address.
    pub fn allows_socket(
        &self,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> bool {
        let (scheme, ip) = (protocol.to_string(), Address::Net(address.ip().to_canonical().into()));
        let mut addresses = names.iter().cloned().map(Address::Name).chain([ip]);
        addresses.any(|candidate| self.allows_address(&scheme, &candidate, address.port()))
    }

    /// The rules for the connections that these entries let the component make.
    pub fn rules(&self) -> impl Iterator<Item = NetRule> {
        self.0.iter().filter_map(Entry::rule)
    }

    /// The components that the entries name as `ID.spin.internal`.
    pub(crate) fn chained_components(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(Entry::chained_component).filter(|id| id != "*")
    }

    fn allows_address(&self, scheme: &str, address: &Address, port: u16) -> bool {
        (self.0.iter()).any(|entry| {
            entry.has_scheme(scheme) && entry.covers(address) && entry.ports.contains(&port)
        })
    }
}

impl Entry {
    fn parse(text: &str) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").context(
            "it has no scheme; write `SCHEME://HOST[:PORT]`, such as `https://example.com`",
        )?;
        ensure!(
            scheme == "*"
                || !scheme.is_empty() && scheme.bytes().all(|it| it.is_ascii_alphabetic()),
            "its scheme is not valid; write one word, such as `https`, or `*`"
        );
        let scheme = scheme.to_ascii_lowercase();
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        // The last colon of an IPv6 address or range does not start a port.
        let (host, port) = match rest.rsplit_once(':') {
            Some(parts) if !rest.ends_with(']') && rest.parse::<IpNet>().is_err() => parts,
            _ => (rest, ""),
        };
        let address = match host.trim() {
            "self" | "self.alt" => None,
            host => Some(parse_address(host)?),
        };
        let ports = parse_ports(port, &scheme)?;
        Ok(Self { scheme: Some(scheme).filter(|scheme| scheme != "*"), address, ports })
    }

    fn has_scheme(&self, scheme: &str) -> bool {
        self.scheme.as_deref().is_none_or(|allowed| allowed == scheme)
    }

    fn covers(&self, other: &Address) -> bool {
        self.address.as_ref().is_some_and(|address| address.covers(other))
    }

    fn chained_component(&self) -> Option<String> {
        let Some(Address::Name(name)) = &self.address else { return None };
        name.to_string().strip_suffix(CHAINING_SUFFIX).map(String::from)
    }

    /// Returns `None` for an entry that never leads to a connection: a request within the
    /// application, or a scheme such as `postgres`, whose interface wasmlsm does not provide.
    fn rule(&self) -> Option<NetRule> {
        let protocol = match self.scheme.as_deref() {
            None => None,
            Some("http" | "https" | "tcp") => Some(Protocol::Tcp),
            Some("udp") => Some(Protocol::Udp),
            Some(_) => return None,
        };
        let address = self.address.clone().filter(|_| self.chained_component().is_none())?;
        let ports = Some(self.ports.clone()).filter(|ports| !ports.is_empty())?;
        Some(NetRule { action: Action::Connect, protocol, address, ports })
    }
}

fn parse_address(host: &str) -> Result<Address> {
    const INVALID: &str = "its host is not valid; write a host name, `*.DOMAIN`, an IP address, a \
                           CIDR range, `self` or `*`";
    if host == "*" {
        return Ok(Address::Any);
    }
    if let Ok(range) = host.parse::<IpNet>() {
        return Ok(Address::from_range(range));
    }
    ensure!(!host.contains('/'), "it has a path; remove that, since only hosts can be allowed");
    let (wildcard, host) = host.strip_prefix("*.").map_or(("", host), |domain| ("*.", domain));
    // This also gives an international name its ASCII form.
    let ip = match (wildcard, Host::parse(host)) {
        (_, Ok(Host::Domain(name))) if !name.contains('*') => {
            return HostName::pattern(&format!("{wildcard}{name}"))
                .map(Address::Name)
                .context(INVALID);
        }
        ("", Ok(Host::Ipv4(ip))) => IpAddr::from(ip),
        ("", Ok(Host::Ipv6(ip))) => IpAddr::from(ip),
        _ => bail!(INVALID),
    };
    Ok(Address::from_range(ip.into()))
}

fn parse_ports(port: &str, scheme: &str) -> Result<RangeInclusive<u16>> {
    ensure!(!port.contains('/'), "it has a path; remove that, since only hosts can be allowed");
    let number = |text: &str| {
        text.parse::<u16>()
            .ok()
            .context("its port is not valid; write a number, `LOW..HIGH` or `*`")
    };
    Ok(match (port, port.split_once("..")) {
        ("*", _) => 0..=u16::MAX,
        ("", _) => {
            let known = DEFAULT_PORTS.iter().find(|(known, _)| *known == scheme);
            let (_, port) = known.context("its scheme has no default port; add `:PORT` or `:*`")?;
            *port..=*port
        }
        (_, Some((low, high))) => match (number(low)?, number(high)?.checked_sub(1)) {
            (low, Some(last)) => low..=last,
            (_, None) => RangeInclusive::new(1, 0),
        },
        (_, None) => number(port)?..=number(port)?,
    })
}

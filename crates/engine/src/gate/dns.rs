//! Decides whether the policy allows a host name lookup, and resolves the allowed ones.

use std::net::IpAddr;

use wasmlsm_audit::DescribeDecision;
use wasmlsm_policy::rule::HostName;

use super::outbound_filter::NetworkAccess;
use super::state::Gate;

/// The reason why a lookup returned no address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LookupError {
    /// The text is neither an IP address nor a valid host name.
    Invalid,
    /// The policy does not allow the lookup.
    Denied,
    /// The host name has no address, or the task has no resolver.
    NotFound,
    /// The query could not be sent or its answer read, usually because too many lookups are in
    /// progress.
    Busy,
}

/// A host as the guest named it.
pub(crate) enum Host {
    Address(IpAddr),
    Name(HostName),
}

impl Host {
    fn parse(host: &str) -> Result<Self, LookupError> {
        match host.trim_matches(['[', ']']).parse() {
            Ok(address) => Ok(Self::Address(address)),
            Err(_) => HostName::new(host).map(Self::Name).ok_or(LookupError::Invalid),
        }
    }

    /// The host as it is written in a URL.
    pub fn in_url(&self) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]"),
            Self::Address(address) => address.to_string(),
            Self::Name(name) => name.to_string(),
        }
    }
}

impl Gate {
    /// Parses `host` and, if it is a host name, checks that the guest may look it up.
    pub(crate) fn check_host(&self, host: &str) -> Result<Host, LookupError> {
        let host = Host::parse(host)?;
        match &host {
            Host::Name(name) if !self.component_allows(NetworkAccess::Lookup(name)) => {
                Err(LookupError::Denied)
            }
            _ => self.check_lookup(host, None),
        }
    }

    /// Does the same as [`Self::check_host`] for the URL of an HTTP request, which a component's
    /// list must allow with its scheme and port.
    pub(crate) fn check_url(
        &self,
        scheme: &str,
        host: &str,
        port: u16,
    ) -> Result<Host, LookupError> {
        let host = Host::parse(host)?;
        match self.component_allows(NetworkAccess::Request { scheme, host: &host.in_url(), port }) {
            true => self.check_lookup(host, Some(port)),
            false => Err(LookupError::Denied),
        }
    }

    /// Checks that the policy allows looking up `host`. `port` is used only in the rule that a
    /// denial suggests.
    fn check_lookup(&self, host: Host, port: Option<u16>) -> Result<Host, LookupError> {
        let Host::Name(name) = &host else { return Ok(host) };
        let event = self.evaluator.lookup_event(name, port, self.sync_taint());
        if self.apply_verdict(event) { Ok(host) } else { Err(LookupError::Denied) }
    }

    /// Returns at least one address for `host`, and remembers which host name led to each.
    pub(crate) async fn resolve_host(&self, host: &Host) -> Result<Vec<IpAddr>, LookupError> {
        let name = match host {
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) => name,
        };
        let resolver = self.resolver.as_ref().ok_or(LookupError::NotFound)?;
        let addresses = resolver.resolve(name).await.map_err(|_| LookupError::Busy)?;
        for address in &addresses {
            self.resolved_hosts.insert(*address, name);
        }
        if addresses.is_empty() { Err(LookupError::NotFound) } else { Ok(addresses) }
    }
}

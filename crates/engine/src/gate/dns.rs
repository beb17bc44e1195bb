//! Decides whether the policy allows a host name lookup, and resolves the allowed ones.

use std::net::IpAddr;

use wasmlsm_audit::DescribeDecision;
use wasmlsm_policy::rule::HostName;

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

impl Gate {
    /// Parses `host` and, if it is a host name, checks that the policy allows looking it up. `port`
    /// is used only in the rule that a denial suggests.
    pub(crate) fn check_host(&self, host: &str, port: Option<u16>) -> Result<Host, LookupError> {
        if let Ok(address) = host.trim_matches(['[', ']']).parse() {
            return Ok(Host::Address(address));
        }
        let name = HostName::new(host).ok_or(LookupError::Invalid)?;
        let event = self.evaluator.lookup_event(&name, port, self.sync_taint());
        if self.apply_verdict(event) { Ok(Host::Name(name)) } else { Err(LookupError::Denied) }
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

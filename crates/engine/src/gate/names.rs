//! Judges name lookups, and remembers which names led to which addresses.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use wasmlsm_policy::rule::HostName;

use super::Gate;

/// After this many, the address that was looked up longest ago is forgotten.
const MEMORY: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Resolved(Mutex<VecDeque<(IpAddr, HostName)>>);

/// Why a host has no address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Unresolved {
    Invalid,
    Denied,
    Unknown,
    /// Too many lookups are under way.
    Busy,
}

/// What a guest calls a host.
pub(super) enum Host {
    Address(IpAddr),
    Name(HostName),
}

impl Resolved {
    fn pairs(&self) -> MutexGuard<'_, VecDeque<(IpAddr, HostName)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The names that led to `address`, the latest last.
    pub fn names_of(&self, address: IpAddr) -> Vec<HostName> {
        let address = address.to_canonical();
        self.pairs()
            .iter()
            .filter(|(own, _)| *own == address)
            .map(|(_, name)| name.clone())
            .collect()
    }

    fn note(&self, address: IpAddr, name: &HostName) {
        let (pair, mut pairs) = ((address.to_canonical(), name.clone()), self.pairs());
        pairs.retain(|own| *own != pair);
        if pairs.len() == MEMORY {
            pairs.pop_front();
        }
        pairs.push_back(pair);
    }
}

impl Gate {
    /// `host`, if it is an address or a name that may be looked up. `port` is for the message.
    pub(super) fn admit_host(&self, host: &str, port: Option<u16>) -> Result<Host, Unresolved> {
        if let Ok(address) = host.trim_matches(['[', ']']).parse() {
            return Ok(Host::Address(address));
        }
        let name = HostName::new(host).ok_or(Unresolved::Invalid)?;
        let event = self.judge.lookup(&name, port, self.check_taint());
        if self.settle(event) { Ok(Host::Name(name)) } else { Err(Unresolved::Denied) }
    }

    /// At least one address.
    pub(super) async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>, Unresolved> {
        let name = match host {
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) => name,
        };
        let resolver = self.resolver.as_ref().ok_or(Unresolved::Unknown)?;
        let addresses = resolver.resolve(name).await.map_err(|_| Unresolved::Busy)?;
        for address in &addresses {
            self.resolved.note(*address, name);
        }
        if addresses.is_empty() { Err(Unresolved::Unknown) } else { Ok(addresses) }
    }
}

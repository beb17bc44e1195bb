//! Remembers which host names have resolved to which addresses.
//!
//! A guest connects to an IP address, but a rule may name a host. The gate uses this record to
//! match such a rule.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use wasmlsm_policy::rule::HostName;

/// The most pairs that are remembered. Beyond that, the least recently resolved pair is dropped.
const MAX_PAIRS: usize = 4096;

/// Pairs of an address and a host name that resolved to it, the most recent last.
#[derive(Debug, Default)]
pub(super) struct ResolvedHosts(Mutex<VecDeque<(IpAddr, HostName)>>);

impl ResolvedHosts {
    fn pairs(&self) -> MutexGuard<'_, VecDeque<(IpAddr, HostName)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the host names that have resolved to `address`, the most recent last.
    pub fn names_of(&self, address: IpAddr) -> Vec<HostName> {
        let address = address.to_canonical();
        self.pairs()
            .iter()
            .filter(|(resolved, _)| *resolved == address)
            .map(|(_, name)| name.clone())
            .collect()
    }

    pub fn insert(&self, address: IpAddr, name: &HostName) {
        let (pair, mut pairs) = ((address.to_canonical(), name.clone()), self.pairs());
        pairs.retain(|existing| *existing != pair);
        if pairs.len() == MAX_PAIRS {
            pairs.pop_front();
        }
        pairs.push_back(pair);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn a_full_record_drops_the_least_recently_resolved_address() {
        let (hosts, name) = (ResolvedHosts::default(), HostName::new("a.example").unwrap());
        let address = |index: usize| IpAddr::from(Ipv6Addr::from(1 << 64 | index as u128));
        for index in (0..MAX_PAIRS).chain([0, MAX_PAIRS]) {
            hosts.insert(address(index), &name);
        }
        assert_eq!(hosts.names_of(address(1)), []);
        for kept in [0, 2, MAX_PAIRS] {
            assert_eq!(hosts.names_of(address(kept)), std::slice::from_ref(&name));
        }
    }
}

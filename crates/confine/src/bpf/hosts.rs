//! Tells the BPF programs which addresses a Wasm guest's host names have resolved to.
//!
//! In the kernel, a rule with a host name matches only the addresses that were added here. Code
//! that has escaped from Wasm therefore cannot use the rule's port on any other host.

use std::collections::VecDeque;
use std::net::IpAddr;

use libbpf_rs::{MapCore, MapFlags};
use wasmlsm_policy::Policy;
use wasmlsm_policy::rule::{Address, HostName};
use zerocopy::{FromZeros, IntoBytes};

use super::layout::{self, HostRules};
use super::pins;
use super::programs::with_causes;
use super::skeletons::map_names::HOST_ADDRESSES;
use crate::Result;
use crate::error::Context;

/// The most addresses that one task has in the map. The gate remembers no more than this either.
const MAX_ADDRESSES: usize = 4096;

/// One task's entries in the map `host_addresses`.
pub struct HostAddresses {
    cgroup: u64,
    /// The host name or pattern of each rule that has one, with the rule's index in the kernel.
    patterns: Vec<(usize, HostName)>,
    /// A copy of the entries, the most recently resolved last.
    entries: VecDeque<(IpAddr, HostRules)>,
}

impl HostAddresses {
    /// The entries of `cgroup`, whose rules are those of `policy`. There are none yet.
    pub fn new(cgroup: u64, policy: &Policy) -> Self {
        let patterns = layout::net_rules(policy).enumerate().filter_map(|(index, (rule, _))| {
            let Address::Name(pattern) = &rule.address else { return None };
            Some((index, pattern.clone()))
        });
        Self { cgroup, patterns: patterns.collect(), entries: VecDeque::new() }
    }

    /// Makes the rules that cover `name` match `address`.
    pub fn add(&mut self, name: &HostName, address: IpAddr) -> Result<()> {
        let address = address.to_canonical();
        let position = self.entries.iter().position(|(known, _)| *known == address);
        let before = position.map_or_else(HostRules::new_zeroed, |at| self.entries[at].1);
        let mut rules = before;
        for (index, _) in self.patterns.iter().filter(|(_, pattern)| pattern.covers(name)) {
            rules.bits[index / 8] |= 1 << (index % 8);
        }
        if rules.bits != before.bits {
            self.write(address, rules, position.is_none())?;
        } else if position.is_none() {
            return Ok(());
        }
        self.entries.retain(|(known, _)| *known != address);
        self.entries.push_back((address, rules));
        Ok(())
    }

    /// Writes one entry. To make room for one that `is_new`, the oldest may be removed.
    fn write(&mut self, address: IpAddr, rules: HostRules, is_new: bool) -> Result<()> {
        // A lookup can end after its task has, and nothing would remove an entry that it added.
        let pins = pins::lock()?;
        if !pins.lists_task(self.cgroup)? {
            return Ok(());
        }
        let map = pins::open_current_map(HOST_ADDRESSES)?;
        let key = |address| layout::host_key(self.cgroup, address);
        if is_new && self.entries.len() == MAX_ADDRESSES {
            let removed = map.delete(key(self.entries[0].0).as_bytes());
            removed.map_err(with_causes).context("remove the task's oldest address")?;
            self.entries.pop_front();
        }
        let added = map.update(key(address).as_bytes(), rules.as_bytes(), MapFlags::ANY);
        added.map_err(with_causes).context(&format!("add {address} to `{HOST_ADDRESSES}`"))
    }
}

//! Decides which cgroup BPF programs a task needs on a node without the BPF LSM.

use serde::{Deserialize, Serialize};

use super::assignment::Workload;
use super::support::abi_for_ports;
use crate::rule::{Action, Address, NetRule, Protocol};
use crate::{BpfMode, NetAccess, Policy};

/// The BPF programs that are attached to a task's cgroup.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupPrograms {
    /// The programs that check and report each connect, bind and send.
    pub addresses: bool,
    /// The program that keeps connections from a listener that no rule allows.
    pub listeners: bool,
    /// The program that enforces `dev-deny`.
    pub devices: bool,
}

impl CgroupPrograms {
    /// The most network rules that the BPF programs can check for one task.
    pub const MAX_NETWORK_RULES: usize = 256;

    /// The programs for `policy`, on a node that can attach them and has the Landlock `abi`.
    pub(super) fn for_task(policy: &Policy, workload: Workload, abi: u32) -> Self {
        let network = NetAccess::of(policy);
        let is_native = workload == Workload::Native;
        let enforces = exceeds_landlock(&network, abi) && check_rule_count(policy).is_ok();
        let reports = is_native
            && (policy.trial.is_some() || !policy.audit.net.is_empty())
            && Protocol::ALL.into_iter().any(|protocol| network.uses(protocol))
            && check_rule_count(policy).is_ok();
        let addresses = enforces || reports;
        // An HTTP component's listener needs no rule, so a Wasm task cannot have the program for
        // listeners.
        let listeners = addresses && is_native && restricts_listening(&network);
        Self { addresses, listeners, devices: !policy.deny.dev.is_empty() }
    }

    /// Whether any program is attached.
    pub fn any(self) -> bool {
        self != Self::default()
    }
}

impl Policy {
    /// Whether cgroup BPF programs enforce some rule, on a node that has them and the Landlock
    /// `abi`, and that lacks the BPF LSM.
    pub fn wants_cgroup_bpf(&self, abi: u32) -> bool {
        self.bpf == BpfMode::Auto
            && (!self.deny.dev.is_empty() || exceeds_landlock(&NetAccess::of(self), abi))
    }
}

/// Fails, with the cause and a remedy, if the programs have no room for the network rules.
pub(super) fn check_rule_count(policy: &Policy) -> Result<(), String> {
    let Policy { allow, deny, startup, taint, .. } = policy;
    let count: usize = [allow, deny, startup, taint].iter().map(|rules| rules.net.len()).sum();
    let max = CgroupPrograms::MAX_NETWORK_RULES;
    if count > max {
        return Err(format!(
            "the BPF programs support at most {max} network rules for a task; merge some of its {count}"
        ));
    }
    Ok(())
}

/// Whether the kernel could enforce more of `network` than Landlock and seccomp do, which know
/// only ports and protocols.
pub(super) fn exceeds_landlock(network: &NetAccess, abi: u32) -> bool {
    let by_address = network.deny.iter().filter(|rule| !matches!(rule.address, Address::Name(_)));
    let rules = network.allow.iter().chain(by_address);
    let exceeds = |protocol| {
        let names_address =
            |rule: &NetRule| rule.address != Address::Any && rule.applies_to(rule.action, protocol);
        network.uses(protocol)
            && (abi < abi_for_ports(protocol) || rules.clone().any(names_address))
    };
    !network.is_open() && Protocol::ALL.into_iter().any(exceeds)
}

/// Whether the task can create a TCP socket, but may not listen everywhere.
fn restricts_listening(network: &NetAccess) -> bool {
    let anywhere = NetRule { protocol: Some(Protocol::Tcp), ..NetRule::everywhere(Action::Bind) };
    network.uses(Protocol::Tcp)
        && (!network.allow.iter().any(|rule| rule.covers(&anywhere))
            || network.deny.iter().any(|rule| rule.applies_to(Action::Bind, Protocol::Tcp)))
}

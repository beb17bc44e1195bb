//! Assigns each rule of a policy to the layers that can enforce it on one kernel.

use std::fmt;

use super::assignment::{Assignment, Layer, Workload};
use super::cgroup::{CgroupPrograms, check_rule_count};
use super::requirements::{appends_only, is_mountable};
use super::support::{
    ABI_ALL_THREADS, ABI_IOCTL, ABI_TRUNCATE, KernelSupport, NodeSupport, abi_for_ports,
};
use crate::rule::{Address, FileRule, NetRule, Protocol};
use crate::{BpfMode, NetAccess, Policy, Refusal, Rights};

pub(super) struct Planner<'a> {
    policy: &'a Policy,
    workload: Workload,
    pub abi: u32,
    /// Whether the task can use the BPF LSM, or the reason why it cannot.
    pub bpf: Result<(), String>,
    /// Whether the task can use cgroup BPF programs, or the reason why it cannot.
    cgroup_bpf: Result<(), String>,
    pub cgroup_programs: CgroupPrograms,
    network: NetAccess,
    /// The protocols that some rule allows.
    protocols: Vec<Protocol>,
    /// Whether the policy allows every network operation.
    is_open: bool,
}

impl<'a> Planner<'a> {
    pub fn new(
        policy: &'a Policy,
        workload: Workload,
        support: &NodeSupport,
    ) -> Result<Self, Refusal> {
        if policy.wasm_only && workload == Workload::Native {
            let place =
                if policy.in_pod { ", or in a SandboxConstraint `native: false`" } else { "" };
            return Err(Refusal::new(format!(
                "the entrypoint is a native program, and this node runs only Wasm (`native = false`{place}); use another runtime for it"
            )));
        }
        let abi = support.kernel.usable_landlock().map_err(Refusal::new)?;
        let [bpf, cgroup_bpf] =
            [&support.kernel.bpf, &support.cgroup_bpf].map(|on_node| match policy.bpf {
                BpfMode::Off => Err("`bpf=off` turns it off; remove that annotation".into()),
                _ => on_node.clone(),
            });
        let cgroup_programs = match (&bpf, &cgroup_bpf) {
            (Err(_), Ok(())) => CgroupPrograms::for_task(policy, workload, abi),
            _ => CgroupPrograms::default(),
        };
        let network = NetAccess::of(policy);
        let protocols =
            Protocol::ALL.into_iter().filter(|protocol| network.uses(*protocol)).collect();
        let is_open = network.is_open();
        Ok(Self {
            policy,
            workload,
            abi,
            bpf,
            cgroup_bpf,
            cgroup_programs,
            network,
            protocols,
            is_open,
        })
    }

    pub fn assignments(&self) -> Vec<Assignment> {
        let Policy { allow, deny, audit, startup, taint, functions, .. } = self.policy;
        let mut rows = Vec::new();
        let mut row = |key, rule: &dyn fmt::Display, rights: String, layers| {
            rows.push(Assignment { key, rule: rule.to_string(), rights, layers });
        };
        for rule in &allow.fs {
            row("fs-allow", rule, rule.rights().to_single_flags(), self.file_allow_layers(rule));
        }
        for rule in &deny.fs {
            row("fs-deny", rule, rule.rights().to_single_flags(), self.file_deny_layers(rule));
        }
        for (key, rules) in [("net-allow", &allow.net), ("net-deny", &deny.net)] {
            for rule in rules {
                row(key, rule, rule.describe(), self.network_layers(rule, key == "net-deny"));
            }
        }
        for rule in &allow.dev {
            row("dev-allow", rule, rule.describe(), Ok(self.with_gate([Layer::Landlock])));
        }
        for rule in &deny.dev {
            let layer = self.require_either_bpf(self.cgroup_bpf.clone());
            row("dev-deny", rule, rule.describe(), layer.map(|layer| vec![layer]));
        }
        for (key, rules) in [("ipc-allow", &allow.ipc), ("ipc-deny", &deny.ipc)] {
            for rule in rules {
                row(key, rule, rule.describe(), self.require_bpf().map(|bpf| vec![bpf]));
            }
        }
        for rule in &startup.fs {
            row(
                "startup.fs",
                rule,
                rule.rights().to_single_flags(),
                self.file_allow_layers(rule).and(self.taint_layers()),
            );
        }
        for rule in &startup.net {
            row(
                "startup.net",
                rule,
                rule.describe(),
                self.network_layers(rule, false).and(self.taint_layers()),
            );
        }
        for rule in &taint.fs {
            row("taint.fs", rule, rule.rights().to_single_flags(), self.taint_layers());
        }
        for rule in &taint.net {
            row(
                "taint.net",
                rule,
                rule.describe(),
                self.check_host_name(rule).and(self.taint_layers()),
            );
        }
        for (name, rule) in
            functions.iter().flat_map(|(name, rules)| rules.iter().map(move |rule| (name, rule)))
        {
            let layers = match self.workload {
                Workload::Wasm => self.file_allow_layers(rule).map(|_| vec![Layer::Gate]),
                Workload::Native => {
                    Err("a native program has no Wasm function; move it to `allow`".into())
                }
            };
            row(
                "functions",
                &format_args!("{name}: {rule}"),
                rule.rights().to_single_flags(),
                layers,
            );
        }
        let audit_layers =
            || vec![if self.workload == Workload::Wasm { Layer::Gate } else { Layer::Watch }];
        for rule in &audit.fs {
            row("audit.fs", rule, rule.rights().to_single_flags(), Ok(audit_layers()));
        }
        for rule in &audit.net {
            row(
                "audit.net",
                rule,
                rule.describe(),
                self.check_host_name(rule).map(|()| audit_layers()),
            );
        }
        if let Some(kept) = &self.policy.capabilities {
            row("capabilities", kept, "at most these".into(), Ok(vec![Layer::Capabilities]));
        }
        if self.policy.bpf == BpfMode::Required {
            let rights = "no bpf(), module, mount or other cgroup".into();
            row("bpf", &"required", rights, self.require_bpf().map(|bpf| vec![bpf]));
        }
        rows
    }

    /// The layers that can revoke the startup rules when the task is tainted.
    fn taint_layers(&self) -> Result<Vec<Layer>, String> {
        if self.workload == Workload::Wasm {
            let landlock = (self.abi >= ABI_ALL_THREADS).then_some(Layer::Landlock);
            return Ok(self.with_gate(landlock.into_iter().chain(self.require_bpf().ok())));
        }
        if self.policy.taint.is_empty() {
            return Err("nothing would ever taint this native program and end its startup rules; add a `taint` rule".into());
        }
        self.require_bpf()
            .map(|bpf| vec![bpf])
            .map_err(|reason| format!("for a native program {reason}"))
    }

    /// Refuses a host name in a rule for a native program, whose DNS lookups do not go through the
    /// gate.
    fn check_host_name(&self, rule: &NetRule) -> Result<(), String> {
        match (&rule.address, self.workload) {
            (Address::Name(_), Workload::Native) => {
                Err("a native program resolves host names by itself; write IP addresses".into())
            }
            _ => Ok(()),
        }
    }

    fn require_bpf(&self) -> Result<Layer, String> {
        match &self.bpf {
            Ok(()) => Ok(Layer::Bpf),
            Err(reason) => Err(format!("it needs the BPF LSM, and {reason}")),
        }
    }

    /// The BPF LSM if the task can use it, and otherwise the cgroup programs if they are `usable`.
    fn require_either_bpf(&self, usable: Result<(), String>) -> Result<Layer, String> {
        self.require_bpf().or_else(|_| match usable {
            Ok(()) => Ok(Layer::CgroupBpf),
            Err(reason) => Err(format!("it needs the BPF LSM or cgroup BPF, and {reason}")),
        })
    }

    /// Returns `layers`, with the gate first for a Wasm workload, and without Landlock if the node
    /// does not use it.
    fn with_gate(&self, layers: impl IntoIterator<Item = Layer>) -> Vec<Layer> {
        let gate = (self.workload == Workload::Wasm).then_some(Layer::Gate);
        let is_present = |layer: &Layer| {
            *layer != Layer::Landlock || self.abi != KernelSupport::WITHOUT_LANDLOCK
        };
        gate.into_iter().chain(layers).filter(is_present).collect()
    }

    fn file_allow_layers(&self, rule: &FileRule) -> Result<Vec<Layer>, String> {
        let too_old = |flag, abi, linux| {
            format!(
                "`{flag}` needs Landlock ABI {abi} and this kernel has {}; remove the flag, or use \
                 Linux {linux} or later",
                self.abi
            )
        };
        if self.abi < ABI_TRUNCATE && rule.removes(Rights::TRUNCATE) {
            return Err(too_old("-Trunc", ABI_TRUNCATE, "6.2"));
        }
        if self.abi < ABI_IOCTL && rule.removes(Rights::IOCTL) {
            return Err(too_old("-Ioctl", ABI_IOCTL, "6.10"));
        }
        let mut layers = self.with_gate([Layer::Landlock, Layer::Mounts]);
        if appends_only(rule) {
            layers.extend([Layer::Seccomp, self.require_bpf()?]);
        }
        Ok(layers)
    }

    fn file_deny_layers(&self, rule: &FileRule) -> Result<Vec<Layer>, String> {
        let mut layers = self.with_gate([Layer::Mounts]);
        if !is_mountable(rule) {
            let hint = |reason| format!("{reason} (`:*` and `:write` work on every kernel)");
            layers.push(self.require_bpf().map_err(hint)?);
        }
        Ok(layers)
    }

    fn network_layers(&self, rule: &NetRule, is_deny: bool) -> Result<Vec<Layer>, String> {
        let access = &self.network;
        // If no allow rule uses a protocol, seccomp already stops the task from creating such a
        // socket, and Landlock need not support the protocol.
        let used_protocols = self
            .protocols
            .iter()
            .copied()
            .filter(|protocol| rule.applies_to(rule.action, *protocol));
        let needed_abi = used_protocols.map(abi_for_ports).max();
        let mut layers = self.with_gate([Layer::Seccomp]);
        let Some(needed_abi) = needed_abi.filter(|_| !self.is_open) else {
            return Ok(layers);
        };
        if matches!(rule.address, Address::Name(_)) {
            self.check_host_name(rule)?;
            let bypasses_deny = |allow: &NetRule| {
                allow.action == rule.action
                    && !matches!(allow.address, Address::Name(_))
                    && allow.ports.start() <= rule.ports.end()
                    && rule.ports.start() <= allow.ports.end()
            };
            if is_deny && access.allow.iter().any(bypasses_deny) {
                return Err("an allow rule for IP addresses lets the guest reach that host by its address; deny its addresses, or allow only host names".into());
            }
            if is_deny {
                return Ok(vec![Layer::Gate]);
            }
        }
        let landlock_filters_ports = self.abi >= needed_abi;
        if landlock_filters_ports && (!is_deny || rule.address == Address::Any) {
            layers.push(Layer::Landlock);
        }
        match self.require_either_bpf(self.cgroup_bpf.clone().and(check_rule_count(self.policy))) {
            // Landlock enforces all the rules, so the task is spared the programs.
            Ok(Layer::CgroupBpf) if !self.cgroup_programs.addresses => {}
            Ok(bpf) => layers.push(bpf),
            Err(_) if self.workload == Workload::Wasm => {}
            Err(reason) if rule.address != Address::Any => {
                return Err(format!(
                    "for a native program {reason} (Landlock knows only `*:PORTS`)"
                ));
            }
            Err(reason) if !landlock_filters_ports => {
                return Err(format!(
                    "for a native program {reason} (Landlock ABI {needed_abi} would do too; this \
                     kernel has {})",
                    self.abi
                ));
            }
            Err(_) => {}
        }
        Ok(layers)
    }
}

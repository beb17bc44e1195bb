//! Which layers enforce each rule on one node, or why the node cannot run the policy.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::rule::{Action, Address, FileRule, NetRule, Protocol};
use crate::{BpfMode, NetAccess, Policy, Rights};

/// The first Landlock ABI with which files can be moved between folders at all.
const ABI_LEAST: u32 = 2;
const ABI_TRUNCATE: u32 = 3;
const ABI_TCP: u32 = 4;
const ABI_IOCTL: u32 = 5;
const ABI_UDP: u32 = 10;

/// What a node's kernel offers. An `Err` says what is missing and how to get it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Support {
    /// The Landlock ABI.
    pub landlock: Result<u32, String>,
    /// Whether the BPF LSM denies what it is told to.
    pub bpf: Result<(), String>,
}

/// What the entrypoint is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Workload {
    /// A module or a component, whose calls pass the gate.
    Wasm,
    /// An ELF program or a script.
    Native,
}

/// Something that can hold a rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layer {
    /// The check on each WASI call.
    Gate,
    /// The Landlock ruleset.
    Landlock,
    /// Read-only, empty and unopenable mounts.
    Mounts,
    /// The system call filter.
    Seccomp,
    /// The BPF LSM programs.
    Bpf,
    /// The process's capability sets.
    Capabilities,
}

/// One rule and the layers that hold it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Assignment {
    /// The annotation key, without its prefix.
    pub key: &'static str,
    /// The rule.
    pub rule: String,
    /// What it comes to.
    pub rights: String,
    /// Never empty; or why no layer can hold the rule.
    pub layers: Result<Vec<Layer>, String>,
}

/// Why a node cannot run a policy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal(String);

/// A policy of which one node can enforce every rule.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    policy: Policy,
    workload: Workload,
    abi: u32,
    registered: bool,
}

impl Policy {
    /// Whether the task is registered with the BPF LSM on a node that has it.
    pub fn wants_bpf(&self) -> bool {
        let gains = self.name.is_some()
            || !self.deny.dev.is_empty()
            || self.has_ipc_rules()
            || self.needs_file_hooks()
            || !(self.allow.net.is_empty() || NetAccess::of(self).is_open());
        self.bpf == BpfMode::Required || (self.bpf == BpfMode::Auto && gains)
    }

    /// Whether any rule restricts IPC.
    pub fn has_ipc_rules(&self) -> bool {
        !self.allow.ipc.is_empty() || !self.deny.ipc.is_empty()
    }

    /// Whether some file may be written only at its end.
    pub fn has_append_only(&self) -> bool {
        let spares_append =
            |rule: &FileRule| rule.rights() & (Rights::WRITE | Rights::APPEND) == Rights::WRITE;
        self.allow.fs.iter().any(appends_only) || self.deny.fs.iter().any(spares_append)
    }

    /// Whether a file rule says what neither Landlock nor a mount can.
    pub fn needs_file_hooks(&self) -> bool {
        self.allow.fs.iter().any(appends_only) || !self.deny.fs.iter().all(is_mountable)
    }
}

fn appends_only(rule: &FileRule) -> bool {
    rule.rights() & (Rights::WRITE | Rights::APPEND) == Rights::APPEND
}

fn is_mountable(deny: &FileRule) -> bool {
    deny.rights().is_all() || deny.rights() == Rights::CHANGE
}

impl Plan {
    /// The plan for running `policy` around `workload` on a node with `support`.
    pub fn new(policy: Policy, workload: Workload, support: &Support) -> Result<Self, Refusal> {
        let planner = Planner::new(&policy, workload, support)?;
        for Assignment { key, rule, layers, .. } in planner.assignments() {
            layers.map_err(|why| Refusal(format!("`{key}={rule}` cannot be enforced: {why}")))?;
        }
        let (abi, registered) = (planner.abi, planner.bpf.is_ok() && policy.wants_bpf());
        Ok(Self { policy, workload, abi, registered })
    }

    /// Each rule of `policy` with its layers, including those for which [`Plan::new`] refuses.
    pub fn explain(
        policy: &Policy,
        workload: Workload,
        support: &Support,
    ) -> Result<Vec<Assignment>, Refusal> {
        Ok(Planner::new(policy, workload, support)?.assignments())
    }

    /// The rules.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// What runs under them.
    pub fn workload(&self) -> Workload {
        self.workload
    }

    /// The node's Landlock ABI.
    pub fn abi(&self) -> u32 {
        self.abi
    }

    /// Whether the task's cgroup is registered with the BPF LSM.
    pub fn is_registered(&self) -> bool {
        self.registered
    }

    /// Whether every kind of socket may be made. A raw one would get round any exception.
    pub fn every_socket(&self) -> bool {
        self.policy.every_socket && self.policy.deny.net.is_empty()
    }

    /// What the user should know about how far the layers of this node go.
    pub fn warnings(&self) -> Vec<String> {
        let network = NetAccess::of(&self.policy);
        let ports = network.ports(Action::Bind, Protocol::Tcp);
        let is_unheld = self.workload == Workload::Native
            && !self.registered
            && network.ever_allows(Action::Bind, Protocol::Tcp)
            && !ports.is_everything();
        let all = [
            (
                !self.has_landlock(),
                "this node runs tasks without Landlock, so the kernel does not limit what they read",
            ),
            (
                is_unheld,
                "without the BPF LSM, a native program with a `bind tcp` rule can also listen on a port that the kernel picks",
            ),
        ];
        all.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }

    /// Whether the task runs under Landlock at all.
    pub fn has_landlock(&self) -> bool {
        self.abi != Support::WITHOUT_LANDLOCK
    }

    /// Whether Landlock can keep a file from being truncated.
    pub fn landlock_truncates(&self) -> bool {
        self.abi >= ABI_TRUNCATE
    }
}

struct Planner<'a> {
    policy: &'a Policy,
    workload: Workload,
    abi: u32,
    bpf: Result<(), String>,
    network: NetAccess,
}

impl<'a> Planner<'a> {
    fn new(policy: &'a Policy, workload: Workload, support: &Support) -> Result<Self, Refusal> {
        if policy.wasm_only && workload == Workload::Native {
            return Err(Refusal("the entrypoint is a native program, and this node runs only Wasm (`native = false`); use another runtime for it".into()));
        }
        let abi = support.usable_landlock().map_err(Refusal)?;
        let bpf = match policy.bpf {
            BpfMode::Off => Err("`bpf=off` turns it off; remove that annotation".into()),
            _ => support.bpf.clone(),
        };
        Ok(Self { policy, workload, abi, bpf, network: NetAccess::of(policy) })
    }

    fn assignments(&self) -> Vec<Assignment> {
        let Policy { allow, deny, .. } = self.policy;
        let mut rows = Vec::new();
        let mut row = |key, rule: &dyn fmt::Display, rights: String, layers| {
            rows.push(Assignment { key, rule: rule.to_string(), rights, layers });
        };
        for rule in &allow.fs {
            row("fs-allow", rule, rule.rights().spelled_out(), self.file_allow(rule));
        }
        for rule in &deny.fs {
            row("fs-deny", rule, rule.rights().spelled_out(), self.file_deny(rule));
        }
        for (key, rules) in [("net-allow", &allow.net), ("net-deny", &deny.net)] {
            for rule in rules {
                row(key, rule, rule.meaning(), self.network(rule, key == "net-deny"));
            }
        }
        for rule in &allow.dev {
            row("dev-allow", rule, rule.meaning(), Ok(self.gated([Layer::Landlock])));
        }
        for rule in &deny.dev {
            row("dev-deny", rule, rule.meaning(), self.need_bpf().map(|bpf| vec![bpf]));
        }
        for (key, rules) in [("ipc-allow", &allow.ipc), ("ipc-deny", &deny.ipc)] {
            for rule in rules {
                row(key, rule, rule.meaning(), self.need_bpf().map(|bpf| vec![bpf]));
            }
        }
        if let Some(kept) = &self.policy.capabilities {
            row("capabilities", kept, "at most these".into(), Ok(vec![Layer::Capabilities]));
        }
        if self.policy.bpf == BpfMode::Required {
            let rights = "no bpf(), module, mount or other cgroup".into();
            row("bpf", &"required", rights, self.need_bpf().map(|bpf| vec![bpf]));
        }
        rows
    }

    fn need_bpf(&self) -> Result<Layer, String> {
        match &self.bpf {
            Ok(()) => Ok(Layer::Bpf),
            Err(why) => Err(format!("it needs the BPF LSM, and {why}")),
        }
    }

    fn gated(&self, layers: impl IntoIterator<Item = Layer>) -> Vec<Layer> {
        let gate = (self.workload == Workload::Wasm).then_some(Layer::Gate);
        gate.into_iter().chain(layers).collect()
    }

    fn file_allow(&self, rule: &FileRule) -> Result<Vec<Layer>, String> {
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
        let mut layers = self.gated([Layer::Landlock, Layer::Mounts]);
        if appends_only(rule) {
            layers.extend([Layer::Seccomp, self.need_bpf()?]);
        }
        Ok(layers)
    }

    fn file_deny(&self, rule: &FileRule) -> Result<Vec<Layer>, String> {
        let mut layers = self.gated([Layer::Mounts]);
        if !is_mountable(rule) {
            let hint = |why| format!("{why} (`:*` and `:write` work on every kernel)");
            layers.push(self.need_bpf().map_err(hint)?);
        }
        Ok(layers)
    }

    fn network(&self, rule: &NetRule, is_deny: bool) -> Result<Vec<Layer>, String> {
        let access = &self.network;
        // Seccomp already keeps the task from making a socket that no allow rule has a use for.
        let live = Protocol::ALL
            .into_iter()
            .filter(|protocol| rule.is_about(rule.action, *protocol) && access.uses(*protocol));
        let needed_abi = live.map(|p| if p == Protocol::Tcp { ABI_TCP } else { ABI_UDP }).max();
        let mut layers = self.gated([Layer::Seccomp]);
        let Some(needed_abi) = needed_abi.filter(|_| !access.is_open()) else {
            return Ok(layers);
        };
        if matches!(rule.address, Address::Name(_)) {
            if self.workload == Workload::Native {
                return Err("a native program looks names up by itself; write addresses".into());
            }
            let goes_round = |own: &NetRule| {
                own.action == rule.action
                    && !matches!(own.address, Address::Name(_))
                    && own.ports.start() <= rule.ports.end()
                    && rule.ports.start() <= own.ports.end()
            };
            if is_deny && access.allow.iter().any(goes_round) {
                return Err("a rule for addresses lets the guest reach that host by its address; deny addresses, or allow only names".into());
            }
            if is_deny {
                return Ok(vec![Layer::Gate]);
            }
        }
        let by_port = self.abi >= needed_abi;
        if by_port && (!is_deny || rule.address == Address::Any) {
            layers.push(Layer::Landlock);
        }
        match self.need_bpf() {
            Ok(bpf) => layers.push(bpf),
            Err(_) if self.workload == Workload::Wasm => {}
            Err(why) if rule.address != Address::Any => {
                return Err(format!("for a native program {why} (Landlock knows only `*:PORTS`)"));
            }
            Err(why) if !by_port => {
                return Err(format!(
                    "for a native program {why} (Landlock ABI {needed_abi} would do too; this \
                     kernel has {})",
                    self.abi
                ));
            }
            Err(_) => {}
        }
        Ok(layers)
    }
}

impl Refusal {
    pub(crate) fn new(why: String) -> Self {
        Self(why)
    }
}

impl Support {
    /// In place of an ABI, where the operator lets tasks run without Landlock.
    pub const WITHOUT_LANDLOCK: u32 = 0;

    /// The Landlock ABI, if tasks can run under it.
    pub fn usable_landlock(&self) -> Result<u32, String> {
        match &self.landlock {
            Ok(abi) if *abi >= ABI_LEAST || *abi == Self::WITHOUT_LANDLOCK => Ok(*abi),
            Ok(abi) => Err(format!(
                "this kernel has Landlock ABI {abi}, and wasmlsm needs {ABI_LEAST}; use Linux 5.19 \
                 or later"
            )),
            Err(why) => Err(why.clone()),
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gate => "gate",
            Self::Landlock => "Landlock",
            Self::Mounts => "mounts",
            Self::Seccomp => "seccomp",
            Self::Bpf => "BPF LSM",
            Self::Capabilities => "capability sets",
        })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

//! Which layers enforce each rule on one node, or why the node cannot run the policy.

mod planner;

use std::fmt;

use planner::Planner;
use serde::{Deserialize, Serialize};

use crate::rule::{Action, FileRule, IpcKind, Protocol};
use crate::{BpfMode, NetAccess, Policy, Rights};

/// The first Landlock ABI with which files can be moved between folders at all.
const ABI_LEAST: u32 = 2;
const ABI_TRUNCATE: u32 = 3;
/// From here on, one thread can put all of a process under a further ruleset.
const ABI_ALL_THREADS: u32 = 8;

/// What a node's kernel offers. An `Err` says what is missing and how to get it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Support {
    /// The Landlock ABI whose features the kernel has, which may be lower than the one it reports.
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
    /// The BPF programs that only report.
    Watch,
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
    /// Or why no layer can hold the rule. It is empty only on a node that runs without Landlock.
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
            || !(self.startup.is_empty() && self.taint.is_empty())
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
        self.file_grants().any(|(_, rule)| appends_only(rule))
            || self.deny.fs.iter().any(spares_append)
    }

    /// Whether a file rule says what neither Landlock nor a mount can.
    pub fn needs_file_hooks(&self) -> bool {
        self.file_grants().any(|(_, rule)| appends_only(rule))
            || !self.deny.fs.iter().all(is_mountable)
    }
}

fn appends_only(rule: &FileRule) -> bool {
    rule.rights() & (Rights::WRITE | Rights::APPEND) == Rights::APPEND
}

fn is_mountable(deny: &FileRule) -> bool {
    deny.rights().is_all() || deny.rights() == Rights::CHANGE
}

impl Plan {
    /// What the user is told on a node that runs tasks without Landlock.
    pub const WITHOUT_LANDLOCK_WARNING: &str =
        "this node runs tasks without Landlock, so the kernel does not limit what they read";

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

    /// For each deny of `policy` that can name a file which appears after the task has started,
    /// a sentence that says what enforces it on such a file.
    pub fn explain_later_files(policy: &Policy, workload: Workload) -> Vec<String> {
        let layer = match workload {
            Workload::Wasm => "only the gate enforces it",
            Workload::Native => "no layer enforces it, and the task gets a warning",
        };
        let rules = policy.deny.fs.iter().filter(|rule| rule.may_match_later());
        rules
            .map(|rule| {
                format!(
                    "`fs-deny={rule}`: on a file that appears after the task has started, {layer}"
                )
            })
            .collect()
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

    /// Whether connecting to a path-named unix socket takes a file rule, where Landlock can tell.
    ///
    /// An `ipc-allow` for unix sockets names the peers instead, and the BPF LSM enforces that. It
    /// does not count under a ceiling, since it would let the task out of the ceiling's paths.
    pub fn restricts_unix_sockets(&self) -> bool {
        let Policy { allow, ceilings, any_unix_socket, .. } = &self.policy;
        let names_peers =
            allow.ipc.iter().any(|rule| rule.kind.is_none_or(|kind| kind == IpcKind::Unix));
        !(*any_unix_socket || (names_peers && ceilings.is_empty()))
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
            (!self.has_landlock(), Self::WITHOUT_LANDLOCK_WARNING),
            (
                self.policy.trial.is_some(),
                "audit mode: what the file and network rules would deny is allowed, and recorded",
            ),
            (
                self.policy.trial.as_ref().is_some_and(|own| {
                    own.has_ipc_rules() || !own.deny.dev.is_empty() || own.capabilities.is_some()
                }),
                "IPC rules, `dev-deny` and `capabilities` are enforced in audit mode too",
            ),
            (
                is_unheld,
                "without the BPF LSM, a native program with a `bind tcp` rule can also listen on a port that the kernel picks",
            ),
        ];
        all.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }

    /// Whether the BPF LSM takes the `startup` rules away when the task is tainted.
    pub fn bpf_taints(&self) -> bool {
        self.registered && !self.policy.startup.is_empty()
    }

    /// Whether a Wasm process does that to itself too, with a second Landlock ruleset.
    pub fn landlock_taints(&self) -> bool {
        self.abi >= ABI_ALL_THREADS
            && self.workload == Workload::Wasm
            && !self.policy.startup.is_empty()
    }

    /// Whether the BPF LSM judges the task's files.
    pub fn has_file_hooks(&self) -> bool {
        self.policy.needs_file_hooks() || self.bpf_taints()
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

impl Refusal {
    pub(crate) fn new(why: String) -> Self {
        Self(why)
    }
}

impl Support {
    /// In place of an ABI, where the operator lets tasks run without Landlock.
    pub const WITHOUT_LANDLOCK: u32 = 0;

    /// The same on a node where Landlock `is_optional`, which runs tasks without an unusable one.
    pub fn with_optional_landlock(mut self, is_optional: bool) -> Self {
        if is_optional && self.usable_landlock().is_err() {
            self.landlock = Ok(Self::WITHOUT_LANDLOCK);
        }
        self
    }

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
            Self::Watch => "BPF watch",
        })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

//! The enforcement layers, and the assignment of a rule to them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The kind of program that a task's entrypoint is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Workload {
    /// A Wasm module or component. Its WASI calls go through the gate.
    Wasm,
    /// An ELF program or a script.
    Native,
}

/// A mechanism that enforces a rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layer {
    /// The gate: the policy check in front of each WASI call.
    Gate,
    /// The Landlock ruleset.
    Landlock,
    /// Read-only, empty and unopenable mounts.
    Mounts,
    /// The seccomp system call filter.
    Seccomp,
    /// The BPF LSM programs.
    Bpf,
    /// The process's capability sets.
    Capabilities,
    /// The BPF programs that report operations and deny nothing.
    Watch,
    /// The BPF programs that are attached to the task's cgroup on a node without the BPF LSM.
    CgroupBpf,
}

/// One rule and the layers that enforce it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Assignment {
    /// The annotation key, without its prefix.
    pub key: &'static str,
    /// The text of the rule.
    pub rule: String,
    /// The rights or operations that the rule is about, written out for the user.
    pub rights: String,
    /// The layers that enforce the rule, or the reason why none can. The list is empty only on a
    /// node that runs tasks without Landlock.
    pub layers: Result<Vec<Layer>, String>,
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
            Self::CgroupBpf => "cgroup BPF",
        })
    }
}

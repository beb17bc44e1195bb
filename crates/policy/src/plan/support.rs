//! The features of a node's kernel that a plan depends on.

use serde::{Deserialize, Serialize};

use crate::rule::Protocol;

/// The first Landlock ABI that lets a file be moved between directories at all.
const MIN_ABI: u32 = 2;
/// The first Landlock ABI that can deny truncation.
pub(super) const ABI_TRUNCATE: u32 = 3;
/// The first Landlock ABI with rules for TCP ports.
const ABI_TCP: u32 = 4;
/// The first Landlock ABI that can deny `ioctl` on devices.
pub(super) const ABI_IOCTL: u32 = 5;
/// The first Landlock ABI with which one thread can apply a ruleset to all threads of its process.
pub(super) const ABI_ALL_THREADS: u32 = 8;
/// The first Landlock ABI with rules for UDP ports.
const ABI_UDP: u32 = 10;

/// The first Landlock ABI with rules for the ports of `protocol`.
pub(super) fn abi_for_ports(protocol: Protocol) -> u32 {
    if protocol == Protocol::Tcp { ABI_TCP } else { ABI_UDP }
}

/// The security features of a node's kernel. An `Err` says what is missing and how to get it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelSupport {
    /// The Landlock ABI whose features the kernel has, which may be lower than the one it reports.
    pub landlock: Result<u32, String>,
    /// Whether the BPF LSM is available and really denies operations.
    pub bpf: Result<(), String>,
}

/// Every mechanism that a plan can use on a node: the kernel's security modules, and cgroup BPF.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSupport {
    /// Landlock and the BPF LSM.
    pub kernel: KernelSupport,
    /// Whether BPF programs can be attached to a task's cgroup, or why not. They are used only if
    /// the BPF LSM is unavailable.
    pub cgroup_bpf: Result<(), String>,
}

impl From<&KernelSupport> for NodeSupport {
    /// A node that lacks cgroup BPF if it lacks the BPF LSM, and for the same reason.
    fn from(kernel: &KernelSupport) -> Self {
        Self { kernel: kernel.clone(), cgroup_bpf: kernel.bpf.clone() }
    }
}

impl From<&Self> for NodeSupport {
    fn from(support: &Self) -> Self {
        support.clone()
    }
}

impl KernelSupport {
    /// The value that replaces the ABI on a node whose operator lets tasks run without Landlock.
    pub const WITHOUT_LANDLOCK: u32 = 0;

    /// Applies the node's `landlock` setting. If Landlock `is_optional` and is missing or too old,
    /// tasks run without it.
    pub fn with_optional_landlock(mut self, is_optional: bool) -> Self {
        if is_optional && self.usable_landlock().is_err() {
            self.landlock = Ok(Self::WITHOUT_LANDLOCK);
        }
        self
    }

    /// The Landlock ABI, or the reason why tasks cannot run on this kernel.
    pub fn usable_landlock(&self) -> Result<u32, String> {
        match &self.landlock {
            Ok(abi) if *abi >= MIN_ABI || *abi == Self::WITHOUT_LANDLOCK => Ok(*abi),
            Ok(abi) => Err(format!(
                "this kernel has Landlock ABI {abi}, and wasmlsm needs {MIN_ABI}; use Linux 5.19 \
                 or later"
            )),
            Err(reason) => Err(reason.clone()),
        }
    }
}

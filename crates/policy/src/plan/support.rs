//! The features of a node's kernel that a plan depends on.

/// The first Landlock ABI that lets a file be moved between directories at all.
const MIN_ABI: u32 = 2;
/// The first Landlock ABI that can deny truncation.
pub(super) const ABI_TRUNCATE: u32 = 3;
/// The first Landlock ABI with rules for TCP ports.
pub(super) const ABI_TCP: u32 = 4;
/// The first Landlock ABI that can deny `ioctl` on devices.
pub(super) const ABI_IOCTL: u32 = 5;
/// The first Landlock ABI with which one thread can apply a ruleset to all threads of its process.
pub(super) const ABI_ALL_THREADS: u32 = 8;
/// The first Landlock ABI with rules for UDP ports.
pub(super) const ABI_UDP: u32 = 10;

/// The security features of a node's kernel. An `Err` says what is missing and how to get it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KernelSupport {
    /// The Landlock ABI whose features the kernel has, which may be lower than the one it reports.
    pub landlock: Result<u32, String>,
    /// Whether the BPF LSM is available and really denies operations.
    pub bpf: Result<(), String>,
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

//! The user-space side of the BPF LSM. Its programs are loaded once for the node and pinned, and
//! they look a task's rules up by its cgroup id.
//!
//! Because they are pinned, the programs outlive every shim and containerd. A task's map entries
//! are removed only after its cgroup has been removed.
//!
//! On a node without the BPF LSM, [`cgroup`] enforces network rules and `dev-deny`.

pub mod cgroup;
mod event;
pub mod failed_calls;
mod hosts;
mod layout;
mod pins;
mod probe;
mod programs;
mod skeletons;
pub mod verify;
pub mod watch;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

pub use hosts::HostAddresses;
pub use pins::{PinnedVersion, keep_attached, remove_stale_entries, status, unload};
pub use probe::{Availability, Keep, probe, try_probe};
use programs::Family;
pub use programs::version;
use skeletons::map_names;
use wasmlsm_policy::{BpfMode, KernelSupport, NetAccess, NodeSupport, Plan, Policy};
use zerocopy::IntoBytes;

use crate::Result;
#[allow(deprecated)]
pub use crate::deprecated::{Version, collect};
use crate::error::{Context, syscall_result};
use crate::files::MountLimits;

/// The `fcntl` command with which a task taints itself. `bpf/file.bpf.c` has the same number.
pub(crate) const TAINT_COMMAND: libc::c_int = 0x7761_736d;
/// The maximum number of mounts with limits in one task, so that no task can fill the node's map.
const MAX_MOUNTS_PER_TASK: usize = 1024;

/// Finds out how this node can enforce `policy`. Only the programs that it needs are loaded.
pub fn node_support(policy: &Policy, keep: Keep) -> Result<NodeSupport> {
    let landlock = crate::landlock::abi();
    let bpf = if policy.wants_bpf() { try_probe(keep)? } else { Err("it is not in use".into()) };
    let abi = *landlock.as_ref().unwrap_or(&KernelSupport::WITHOUT_LANDLOCK);
    let cgroup_bpf = match bpf {
        _ if policy.bpf == BpfMode::Off => Err("it is not in use".into()),
        Err(_) if policy.wants_cgroup_bpf(abi) => cgroup::try_probe(keep)?,
        _ => cgroup::expected()?,
    };
    Ok(NodeSupport { kernel: KernelSupport { landlock, bpf }, cgroup_bpf })
}

/// What [`register`] writes into the BPF maps for one task.
#[derive(Debug, Clone, Copy)]
pub struct Registration<'a> {
    /// The id of the task's cgroup, which must contain no other process.
    pub cgroup: u64,
    /// The task's rules.
    pub plan: &'a Plan,
    /// The task's [`Confinement::mount_limits`](crate::files::Confinement).
    pub mount_limits: &'a [(u64, MountLimits)],
    /// The pod or containerd namespace within which IPC rules refer to other policies by name.
    pub scope: &'a str,
}

/// Makes the BPF LSM enforce the rules of `task`. Loads the programs that it needs, unless they are
/// already loaded.
///
/// A failure may leave some map entries behind. [`remove_stale_entries`] removes them once the
/// cgroup is gone.
pub fn register(task: Registration<'_>) -> Result<()> {
    let policy = task.plan.policy();
    let key = task.cgroup.as_bytes();
    let network = NetAccess::of(policy);
    if task.mount_limits.len() > MAX_MOUNTS_PER_TASK {
        return Err(layout::too_many("paths with `append` or an exception", MAX_MOUNTS_PER_TASK));
    }

    let pins = pins::lock()?;
    let insert = |family, map, key: &[u8], value: &[u8]| pins.insert(family, map, key, value);

    // This entry comes first, because `remove_stale_entries` finds a task's other entries through
    // it.
    insert(Family::Guard, map_names::TASKS, key, &[1])?;
    if task.plan.bpf_enforces_taint() {
        insert(Family::File, map_names::TAINTS, key, 0_u32.as_bytes())?;
    }
    if !network.is_open() || task.plan.bpf_enforces_taint() {
        insert(Family::Net, map_names::NET_POLICIES, key, layout::net_policy(policy)?.as_bytes())?;
    }
    if !policy.deny.dev.is_empty() || !task.mount_limits.is_empty() {
        insert(
            Family::File,
            map_names::FILE_POLICIES,
            key,
            layout::file_policy(&policy.deny.dev)?.as_bytes(),
        )?;
        for (mount, limits) in task.mount_limits {
            let key = layout::MountKey { cgroup: task.cgroup, mount: *mount };
            let entry = layout::MountEntry {
                denied: limits.refused.bits(),
                denied_once_tainted: limits.refused_once_tainted.bits(),
                tainting: limits.tainting.bits(),
            };
            insert(Family::File, map_names::MOUNT_LIMITS, key.as_bytes(), entry.as_bytes())?;
        }
    }
    if policy.name.is_some() || policy.has_ipc_rules() {
        let name = policy.name.as_ref().map_or(0, |name| layout::peer_id(task.scope, name));
        insert(Family::Ipc, map_names::PEERS, key, name.as_bytes())?;
    }
    if policy.has_ipc_rules() {
        let action = "identify the mount namespace";
        let namespace = std::fs::metadata("/proc/self/ns/mnt").context(action)?;
        let namespace =
            u32::try_from(namespace.ino()).map_err(std::io::Error::other).context(action)?;
        let rules = layout::ipc_policy(policy, task.scope, namespace)?;
        insert(Family::Ipc, map_names::IPC_POLICIES, key, rules.as_bytes())?;
    }
    Ok(())
}

/// Asks the BPF LSM to taint the calling task. `any_fd` may be any open descriptor.
pub fn taint_self(any_fd: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the kernel does not know this command, so it reads no argument and changes no
    // descriptor.
    let result = unsafe { libc::fcntl(any_fd.as_raw_fd(), TAINT_COMMAND) };
    match syscall_result(result.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EXDEV) => Ok(()),
        other => other
            .and(Err(std::io::ErrorKind::Unsupported.into()))
            .context("taint the task in the BPF LSM"),
    }
}

/// Loads and pins all the LSM programs in advance and keeps them attached, so that no task has to
/// wait for them.
pub fn load() -> Result<()> {
    let pins = pins::lock()?;
    keep_attached()?;
    Family::LSM.into_iter().try_for_each(|family| pins.ensure_attached(family))
}

//! The BPF LSM: node-wide programs, loaded once and pinned, that know a task by its cgroup.
//!
//! No process holds them, so they outlive shims and containerd. A task's entries are removed only
//! once its cgroup is gone.

mod layout;
mod pins;
mod programs;
mod sight;
mod support;
pub mod verify;
pub mod watch;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

pub use pins::{Version, collect, status, unload};
use programs::Family;
pub use programs::version;
pub use support::{Availability, Keep, probe, try_probe};
use wasmlsm_policy::{NetAccess, Plan};
use zerocopy::IntoBytes;

use crate::Result;
use crate::error::{Doing, checked};
use crate::files::MountLimits;

/// The `fcntl` by which a task taints itself.
pub(crate) const TAINT_COMMAND: libc::c_int = 0x7761_736d;
/// The mounts that one task may have limits on, so that none can use up the node's share.
const MAX_MOUNTS_PER_TASK: usize = 1024;

/// A task, as the programs are told about it.
#[derive(Debug, Clone, Copy)]
pub struct Registration<'a> {
    /// The id of its cgroup, which must hold nothing else.
    pub cgroup: u64,
    /// Its rules.
    pub plan: &'a Plan,
    /// [`Confinement::mount_limits`](crate::files::Confinement).
    pub mount_limits: &'a [(u64, MountLimits)],
    /// The pod or containerd namespace within which policy names mean something.
    pub scope: &'a str,
}

/// Loads the programs that `task` needs, unless they are loaded, and puts it under them.
///
/// If this fails, some entries may have been made; [`collect`] removes them with the cgroup.
pub fn register(task: Registration<'_>) -> Result<()> {
    let policy = task.plan.policy();
    let key = task.cgroup.as_bytes();
    let network = NetAccess::of(policy);
    if task.mount_limits.len() > MAX_MOUNTS_PER_TASK {
        return Err(layout::too_many("paths with `append` or an exception", MAX_MOUNTS_PER_TASK));
    }

    let pins = pins::lock()?;
    let insert = |family, map, key: &[u8], value: &[u8]| pins.insert(family, map, key, value);

    // First, since `collect` starts from this map.
    insert(Family::Guard, pins::TASKS, key, &[1])?;
    if task.plan.bpf_taints() {
        insert(Family::File, "taints", key, 0_u32.as_bytes())?;
    }
    if !network.is_open() || task.plan.bpf_taints() {
        insert(Family::Net, "net_policies", key, layout::net_policy(policy)?.as_bytes())?;
    }
    if !policy.deny.dev.is_empty() || !task.mount_limits.is_empty() {
        insert(
            Family::File,
            "file_policies",
            key,
            layout::file_policy(&policy.deny.dev)?.as_bytes(),
        )?;
        for (mount, limits) in task.mount_limits {
            let key = layout::MountKey { cgroup: task.cgroup, mount: *mount };
            let entry = layout::MountEntry {
                refused: limits.refused.bits(),
                refused_once_tainted: limits.refused_once_tainted.bits(),
                tainting: limits.tainting.bits(),
            };
            insert(Family::File, "mount_limits", key.as_bytes(), entry.as_bytes())?;
        }
    }
    if policy.name.is_some() || policy.has_ipc_rules() {
        let name = policy.name.as_ref().map_or(0, |name| layout::peer(task.scope, name));
        insert(Family::Ipc, pins::PEERS, key, name.as_bytes())?;
    }
    if policy.has_ipc_rules() {
        let node = std::fs::metadata("/proc/self/ns/mnt").doing("identify the mount namespace")?;
        let node = u32::try_from(node.ino()).map_err(std::io::Error::other);
        let rules =
            layout::ipc_policy(policy, task.scope, node.doing("identify the mount namespace")?)?;
        insert(Family::Ipc, "ipc_policies", key, rules.as_bytes())?;
    }
    Ok(())
}

/// Has the programs taint the calling task. `any` is some open descriptor of its.
pub fn taint_self(any: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: no kernel knows this command, so it reads no argument and changes no descriptor.
    let result = unsafe { libc::fcntl(any.as_raw_fd(), TAINT_COMMAND) };
    match checked(result.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EXDEV) => Ok(()),
        other => other
            .and(Err(std::io::ErrorKind::Unsupported.into()))
            .doing("taint the task in the BPF LSM"),
    }
}

/// Loads and pins every program of the LSM, so that no task has to wait for that.
pub fn load() -> Result<()> {
    let pins = pins::lock()?;
    Family::LSM.into_iter().try_for_each(|family| pins.ensure(family))
}

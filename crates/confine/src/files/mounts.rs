//! Makes the mounts that enforce what Landlock cannot: exceptions, and the protection of file modes
//! and times.
//!
//! First every mount is made read-only. Then, from the outermost path inwards, a new mount is
//! placed over each path that must be treated differently from its parent.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};
use wasmlsm_policy::{Plan, Rights, When};

use super::audit_taint::MatchedFiles;
use super::grants::Grants;
use super::tree::FileTree;
use crate::Result;
use crate::error::Context;
use crate::mount;
use crate::mount_api::{self, Attributes};

/// The restrictions that the BPF LSM enforces on the files of one mount.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountLimits {
    /// The rights that are always denied.
    pub refused: Rights,
    /// The rights that are also denied once the task is tainted.
    pub refused_once_tainted: Rights,
    /// The rights whose use taints the task.
    pub tainting: Rights,
}

/// How a path and everything beneath it are mounted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum MountKind {
    /// The real files are visible, and the BPF LSM enforces `limits` on them.
    Visible { writable: bool, devices: bool, limits: MountLimits },
    /// An empty directory covers the path, and only the files that rules name are mounted into it.
    Sealed,
    /// An empty directory or an unopenable file covers the path.
    Hidden,
}

/// Changes the container's mounts, and returns the limits for the BPF LSM by mount id.
pub(super) fn apply(
    tree: &FileTree,
    plan: &Plan,
    grants: &Grants,
    taint: &MatchedFiles,
) -> Result<Vec<(u64, MountLimits)>> {
    let planner = MountPlanner {
        grants,
        taint: Some(taint).filter(|_| plan.bpf_enforces_taint()),
        has_hooks: plan.has_file_hooks(),
        has_append_only: plan.policy().has_append_only(),
    };
    let root = Path::new("/");
    let planned_mounts = planner.planned_mounts(tree);

    // Our mounts must not propagate to the node, and the node's mounts must not propagate to a path
    // beneath an exception.
    let is_private = planner.has_hooks || !plan.policy().deny.fs.is_empty();
    let propagation = if is_private { libc::MS_PRIVATE } else { libc::MS_SLAVE };
    let change = Attributes { propagation, ..Attributes::NONE };
    change
        .apply_recursively(mount::open_path(root)?.as_fd())
        .context("stop mounts from propagating to the node")?;

    // The mounts are cloned before everything becomes read-only, so that each clone is writable
    // exactly where the spec made it writable.
    let prepared =
        planned_mounts.iter().map(|&(path, kind)| planner.prepare(path, kind, &planned_mounts));
    let prepared = prepared.collect::<Result<Vec<_>>>()?;
    if grants.access.write_root(root).is_none() {
        Attributes::READ_ONLY
            .apply_recursively(mount::open_path(root)?.as_fd())
            .context("make the mounts read-only")?;
    }
    for ((path, _), copy) in planned_mounts.iter().zip(prepared) {
        mount::attach(copy.as_fd(), path)?;
    }

    if !planner.has_hooks {
        return Ok(Vec::new());
    }
    let mounts = tree.read_mounts()?;
    let limits = mounts.iter().map(|mount| (mount.id, planner.limits(&mount.point)));
    Ok(limits.filter(|(_, limits)| *limits != MountLimits::default()).collect())
}

/// Decides which mounts a task's resolved rules need.
struct MountPlanner<'a> {
    grants: &'a Grants,
    /// The files that taint the task, if the BPF LSM is responsible for tainting it.
    taint: Option<&'a MatchedFiles>,
    has_hooks: bool,
    has_append_only: bool,
}

impl<'a> MountPlanner<'a> {
    /// The paths that need a mount of their own, outermost first.
    fn planned_mounts(&self, tree: &FileTree) -> Vec<(&'a Path, MountKind)> {
        let Grants { list, exceptions, sealed, unrenamable, .. } = self.grants;
        let granted: BTreeSet<_> = list.iter().map(|grant| &*grant.path).collect();
        let tainting = self.taint.iter().flat_map(|taint| &taint.paths);
        let others =
            exceptions.iter().chain(sealed).chain(unrenamable).chain(tainting).map(|path| &**path);
        // In sorted order, a directory comes immediately before everything beneath it.
        let paths: BTreeSet<_> = granted.iter().copied().chain(others).collect();
        let kernel_mounts = tree.kernel_mounts();

        let root = Path::new("/");
        let mut enclosing = vec![(root, self.kind(root, &granted))];
        let mut planned_mounts = Vec::new();
        for path in paths.into_iter().filter(|path| *path != root) {
            enclosing.retain(|(directory, _)| path.starts_with(directory));
            let (outer_path, outer) = enclosing[enclosing.len() - 1];
            let kind = self.kind(path, &granted);
            let needed = match outer {
                MountKind::Hidden => false,
                MountKind::Sealed => granted.contains(path) && kind != MountKind::Hidden,
                // A Landlock rule applies to one inode, and procfs replaces an inode unless a mount
                // keeps it alive.
                MountKind::Visible { .. } => {
                    let is_volatile =
                        |directory: &&Path| path != *directory && path.starts_with(directory);
                    kind != outer
                        || unrenamable.iter().any(|directory| directory == path)
                        || (granted.contains(path)
                            && kernel_mounts.iter().any(is_volatile)
                            && !kernel_mounts
                                .iter()
                                .any(|directory| outer_path.starts_with(directory)))
                }
            };
            if needed {
                planned_mounts.push((path, kind));
                enclosing.push((path, kind));
            }
        }
        planned_mounts
    }

    fn kind(&self, path: &Path, granted: &BTreeSet<&Path>) -> MountKind {
        let access = &self.grants.access;
        let denied = access.denied(path);
        let parent_is_granted =
            || path.parent().is_some_and(|parent| !access.granted(parent).is_empty());
        if denied.is_all() {
            return MountKind::Hidden;
        }
        if self.grants.sealed.iter().any(|sealed| sealed == path)
            && !granted.contains(path)
            && parent_is_granted()
        {
            return MountKind::Sealed;
        }
        // A device can be written to even on a read-only mount.
        let exposed =
            denied.contains(Rights::CHANGE) && access.granted(path).contains(Rights::WRITE);
        MountKind::Visible {
            writable: access.write_root(path).is_some(),
            devices: self.has_hooks || !exposed,
            limits: self.limits(path),
        }
    }

    fn limits(&self, path: &Path) -> MountLimits {
        let access = &self.grants.access;
        let mut refused = if self.has_hooks { access.denied(path) } else { Rights::empty() };
        // Landlock does not distinguish appending from writing.
        if self.has_append_only && access.write_root(path).is_some() {
            refused |= (Rights::WRITE | Rights::TRUNCATE) - access.granted(path);
        }
        let Some(taint) = self.taint else {
            return MountLimits { refused, ..MountLimits::default() };
        };
        let after_taint = access.granted_when(path, &|when| when != When::Startup);
        let refused_once_tainted = access.granted(path) - after_taint;
        MountLimits { refused, refused_once_tainted, tainting: taint.access.granted(path) }
    }

    /// Creates the detached mount that will be attached over `path`.
    fn prepare(
        &self,
        path: &Path,
        kind: MountKind,
        planned_mounts: &[(&Path, MountKind)],
    ) -> Result<OwnedFd> {
        let (copy, set) = match kind {
            MountKind::Visible { writable, devices, .. } => {
                let read_only = if writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
                let no_devices = if devices { 0 } else { libc::MOUNT_ATTR_NODEV };
                (mount_api::clone(mount::open_path(path)?.as_fd(), true), read_only | no_devices)
            }
            _ if !wasmlsm_longpath::is_directory(path).path_context("inspect", path)? => {
                (unopenable_file(), libc::MOUNT_ATTR_RDONLY)
            }
            MountKind::Hidden => (mount::tmpfs("0").map_err(Into::into), libc::MOUNT_ATTR_RDONLY),
            MountKind::Sealed => (
                self.sealed_directory(path, planned_mounts).map_err(Into::into),
                libc::MOUNT_ATTR_RDONLY,
            ),
        };
        let copy = copy.path_context("prepare a mount for", path)?;
        if set != 0 {
            Attributes { set, ..Attributes::NONE }
                .apply_recursively(copy.as_fd())
                .path_context("restrict", path)?;
        }
        Ok(copy)
    }

    /// Creates a tmpfs to cover `directory`. It contains only the mount points and symlinks through
    /// which rules reach into that directory.
    fn sealed_directory(
        &self,
        directory: &Path,
        planned_mounts: &[(&Path, MountKind)],
    ) -> rustix::io::Result<OwnedFd> {
        let root = mount::tmpfs("555")?;
        let ignore_existing = |result| if result == Err(Errno::EXIST) { Ok(()) } else { result };
        let mode = Mode::from_raw_mode(0o555);
        let mount_points = planned_mounts.iter().map(|(path, _)| (*path, None));
        let symlinks = self.grants.symlinks.iter().map(|(path, target)| (&**path, Some(target)));
        for (path, target) in mount_points.chain(symlinks).filter(|(path, _)| *path != directory) {
            let Ok(inside) = path.strip_prefix(directory) else { continue };
            let mut parents: Vec<_> =
                inside.ancestors().skip(1).filter(|parent| *parent != "").collect();
            while let Some(parent) = parents.pop() {
                ignore_existing(rustix::fs::mkdirat(&root, parent, mode))?;
            }
            ignore_existing(match target {
                Some(target) => rustix::fs::symlinkat(target, &root, inside),
                None if wasmlsm_longpath::is_directory(path)? => {
                    rustix::fs::mkdirat(&root, inside, mode)
                }
                None => rustix::fs::mknodat(&root, inside, FileType::RegularFile, mode, 0),
            })?;
        }
        Ok(root)
    }
}

/// Creates a mount of a single file that not even root can open: a device node on a `nodev` mount.
fn unopenable_file() -> std::io::Result<OwnedFd> {
    use rustix::mount::MoveMountFlags;
    let tmpfs = mount::tmpfs("0")?;
    rustix::fs::mknodat(&tmpfs, "denied", FileType::CharacterDevice, Mode::empty(), 0)?;
    // Before Linux 6.15, only an attached mount can be cloned. It is attached on top of `/`, where
    // no path leads to it.
    rustix::mount::move_mount(
        &tmpfs,
        "",
        rustix::fs::CWD,
        "/",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?;
    let node = rustix::fs::openat(&tmpfs, "denied", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let copy = mount_api::clone(node.as_fd(), false);
    rustix::process::fchdir(&tmpfs)?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    copy
}

//! The mounts that say what Landlock cannot.
//!
//! Everything becomes read-only. Then, outermost first, a mount goes over each path that is to be
//! treated otherwise than what is around it.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};
use wasmlsm_policy::{Plan, Rights, When};

use super::grants::Grants;
use super::tree::Tree;
use super::watched::Listed;
use crate::Result;
use crate::error::Doing;
use crate::mount;
use crate::mount_api::{self, Attributes};

/// What the BPF LSM does with the files of one mount.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountLimits {
    /// The rights that it refuses.
    pub refused: Rights,
    /// Those that it refuses too once the task is tainted.
    pub refused_once_tainted: Rights,
    /// Those whose use taints the task.
    pub tainting: Rights,
}

/// How a path and all beneath it are mounted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Treatment {
    /// Its own files. The BPF LSM holds `limits` on them.
    Shown { writable: bool, devices: bool, limits: MountLimits },
    /// Nothing but what rules name in it.
    Sealed,
    /// Nothing.
    Hidden,
}

/// Changes the container's mounts, and returns what the BPF LSM must do on each.
pub(super) fn apply(
    tree: &Tree,
    plan: &Plan,
    grants: &Grants,
    taint: &Listed,
) -> Result<Vec<(u64, MountLimits)>> {
    let view = View {
        grants,
        taint: Some(taint).filter(|_| plan.bpf_taints()),
        has_hooks: plan.has_file_hooks(),
        has_append_only: plan.policy().has_append_only(),
    };
    let root = Path::new("/");
    let layers = view.layers(tree);

    // Our mounts must not reach the node, and none of the node's may arrive beneath an exception.
    let shut = view.has_hooks || !plan.policy().deny.fs.is_empty();
    let propagation = if shut { libc::MS_PRIVATE } else { libc::MS_SLAVE };
    let change = Attributes { propagation, ..Attributes::NONE };
    change.set_beneath(mount::pin(root)?.as_fd()).doing("detach the mounts from the node's")?;

    // Copies are taken first, so that they are writable just where the spec made them so.
    let prepared = layers.iter().map(|&(path, treatment)| view.prepare(path, treatment, &layers));
    let prepared = prepared.collect::<Result<Vec<_>>>()?;
    if grants.access.write_root(root).is_none() {
        Attributes::READ_ONLY
            .set_beneath(mount::pin(root)?.as_fd())
            .doing("make the mounts read-only")?;
    }
    for ((path, _), copy) in layers.iter().zip(prepared) {
        mount::attach(copy.as_fd(), path)?;
    }

    if !view.has_hooks {
        return Ok(Vec::new());
    }
    let mounts = tree.read_mounts()?;
    let limits = mounts.iter().map(|mount| (mount.id, view.limits(&mount.point)));
    Ok(limits.filter(|(_, limits)| *limits != MountLimits::default()).collect())
}

struct View<'a> {
    grants: &'a Grants,
    /// If the BPF LSM is to taint the task.
    taint: Option<&'a Listed>,
    has_hooks: bool,
    has_append_only: bool,
}

impl<'a> View<'a> {
    fn layers(&self, tree: &Tree) -> Vec<(&'a Path, Treatment)> {
        let Grants { list, exceptions, sealed, pinned, .. } = self.grants;
        let granted: BTreeSet<_> = list.iter().map(|grant| &*grant.path).collect();
        let tainting = self.taint.iter().flat_map(|taint| &taint.paths);
        let others =
            exceptions.iter().chain(sealed).chain(pinned).chain(tainting).map(|path| &**path);
        // In this order a folder comes right before all that is beneath it.
        let paths: BTreeSet<_> = granted.iter().copied().chain(others).collect();
        let kernel_mounts = tree.kernel_mounts();

        let root = Path::new("/");
        let mut around = vec![(root, self.treatment(root, &granted))];
        let mut layers = Vec::new();
        for path in paths.into_iter().filter(|path| *path != root) {
            around.retain(|(folder, _)| path.starts_with(folder));
            let (outer_path, outer) = around[around.len() - 1];
            let treatment = self.treatment(path, &granted);
            let needed = match outer {
                Treatment::Hidden => false,
                Treatment::Sealed => granted.contains(path) && treatment != Treatment::Hidden,
                // A rule holds for one inode, and `/proc` makes a new one unless a mount keeps it.
                Treatment::Shown { .. } => {
                    let is_volatile = |folder: &&Path| path != *folder && path.starts_with(folder);
                    treatment != outer
                        || pinned.iter().any(|own| own == path)
                        || (granted.contains(path)
                            && kernel_mounts.iter().any(is_volatile)
                            && !kernel_mounts.iter().any(|folder| outer_path.starts_with(folder)))
                }
            };
            if needed {
                layers.push((path, treatment));
                around.push((path, treatment));
            }
        }
        layers
    }

    fn treatment(&self, path: &Path, granted: &BTreeSet<&Path>) -> Treatment {
        let access = &self.grants.access;
        let denied = access.denied(path);
        let reached_from_above =
            || path.parent().is_some_and(|above| !access.granted(above).is_empty());
        if denied.is_all() {
            return Treatment::Hidden;
        }
        if self.grants.sealed.iter().any(|own| own == path)
            && !granted.contains(path)
            && reached_from_above()
        {
            return Treatment::Sealed;
        }
        // A read-only mount still lets a device be written.
        let exposed =
            denied.contains(Rights::CHANGE) && access.granted(path).contains(Rights::WRITE);
        Treatment::Shown {
            writable: access.write_root(path).is_some(),
            devices: self.has_hooks || !exposed,
            limits: self.limits(path),
        }
    }

    fn limits(&self, path: &Path) -> MountLimits {
        let access = &self.grants.access;
        let mut refused = if self.has_hooks { access.denied(path) } else { Rights::empty() };
        // To Landlock, appending is writing.
        if self.has_append_only && access.write_root(path).is_some() {
            refused |= (Rights::WRITE | Rights::TRUNCATE) - access.granted(path);
        }
        let Some(taint) = self.taint else {
            return MountLimits { refused, ..MountLimits::default() };
        };
        let lasting = access.granted_when(path, &|when| when != When::Startup);
        let refused_once_tainted = access.granted(path) - lasting;
        MountLimits { refused, refused_once_tainted, tainting: taint.access.granted(path) }
    }

    /// The detached mount that goes over `path`.
    fn prepare(
        &self,
        path: &Path,
        treatment: Treatment,
        layers: &[(&Path, Treatment)],
    ) -> Result<OwnedFd> {
        let (copy, set) = match treatment {
            Treatment::Shown { writable, devices, .. } => {
                let read_only = if writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
                let no_devices = if devices { 0 } else { libc::MOUNT_ATTR_NODEV };
                (mount_api::clone(mount::pin(path)?.as_fd(), true), read_only | no_devices)
            }
            _ if !wasmlsm_longpath::is_directory(path).doing_to("inspect", path)? => {
                (unopenable_file(), libc::MOUNT_ATTR_RDONLY)
            }
            Treatment::Hidden => (mount::tmpfs("0").map_err(Into::into), libc::MOUNT_ATTR_RDONLY),
            Treatment::Sealed => {
                (self.skeleton(path, layers).map_err(Into::into), libc::MOUNT_ATTR_RDONLY)
            }
        };
        let copy = copy.doing_to("prepare a mount for", path)?;
        if set != 0 {
            Attributes { set, ..Attributes::NONE }
                .set_beneath(copy.as_fd())
                .doing_to("restrict", path)?;
        }
        Ok(copy)
    }

    /// An empty folder, but for the places and links by which rules reach into `folder`.
    fn skeleton(
        &self,
        folder: &Path,
        layers: &[(&Path, Treatment)],
    ) -> rustix::io::Result<OwnedFd> {
        let root = mount::tmpfs("555")?;
        let tolerant = |result| if result == Err(Errno::EXIST) { Ok(()) } else { result };
        let mode = Mode::from_raw_mode(0o555);
        let places = layers.iter().map(|(path, _)| (*path, None));
        let links = self.grants.links.iter().map(|(path, target)| (&**path, Some(target)));
        for (path, target) in places.chain(links).filter(|(path, _)| *path != folder) {
            let Ok(inside) = path.strip_prefix(folder) else { continue };
            let mut parents: Vec<_> = inside.ancestors().skip(1).filter(|own| *own != "").collect();
            while let Some(parent) = parents.pop() {
                tolerant(rustix::fs::mkdirat(&root, parent, mode))?;
            }
            tolerant(match target {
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

/// A mount of one file that not even root can open: a device node, where devices are not allowed.
fn unopenable_file() -> std::io::Result<OwnedFd> {
    use rustix::mount::MoveMountFlags;
    let home = mount::tmpfs("0")?;
    rustix::fs::mknodat(&home, "denied", FileType::CharacterDevice, Mode::empty(), 0)?;
    // Before Linux 6.15 only an attached mount can be copied. On top of `/` no path leads to it.
    rustix::mount::move_mount(
        &home,
        "",
        rustix::fs::CWD,
        "/",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?;
    let node = rustix::fs::openat(&home, "denied", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let copy = mount_api::clone(node.as_fd(), false);
    rustix::process::fchdir(&home)?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    copy
}

//! The mounts that say what Landlock cannot.
//!
//! Everything becomes read-only. Then, outermost first, a mount goes over each path that is to be
//! treated otherwise than what is around it.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use wasmlsm_policy::{Plan, Rights};

use super::grants::Grants;
use super::tree::Tree;
use crate::Result;
use crate::error::Doing;
use crate::mount::{self, Change};

/// How a path and all beneath it are mounted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Treatment {
    /// Its own files. The BPF LSM refuses `limits` on them.
    Shown { writable: bool, devices: bool, limits: Rights },
    /// Nothing but what rules name in it.
    Sealed,
    /// Nothing.
    Hidden,
}

/// Changes the container's mounts, and returns the rights that the BPF LSM must refuse on each.
pub(super) fn apply(tree: &Tree, plan: &Plan, grants: &Grants) -> Result<Vec<(u64, Rights)>> {
    let view = View {
        grants,
        has_hooks: plan.policy().needs_file_hooks(),
        has_append_only: plan.policy().has_append_only(),
    };
    let root = Path::new("/");
    let layers = view.layers(tree);

    // Our mounts must not reach the node, and none of the node's may arrive beneath an exception.
    let shut = view.has_hooks || !plan.policy().deny.fs.is_empty();
    let propagation = if shut { libc::MS_PRIVATE } else { libc::MS_SLAVE };
    let change = Change { propagation, ..Change::default() };
    change.apply(mount::pin(root)?.as_fd()).doing("detach the mounts from the node's")?;

    // Copies are taken first, so that they are writable just where the spec made them so.
    let prepared = layers.iter().map(|&(path, treatment)| view.prepare(path, treatment, &layers));
    let prepared = prepared.collect::<Result<Vec<_>>>()?;
    if grants.access.write_root(root).is_none() {
        Change::READ_ONLY.apply(mount::pin(root)?.as_fd()).doing("make the mounts read-only")?;
    }
    for ((path, _), copy) in layers.iter().zip(prepared) {
        mount::attach(copy.as_fd(), path)?;
    }

    if !view.has_hooks {
        return Ok(Vec::new());
    }
    let mounts = tree.read_mounts()?;
    let limits = mounts.iter().map(|mount| (mount.id, view.limits(&mount.point)));
    Ok(limits.filter(|(_, limits)| !limits.is_empty()).collect())
}

struct View<'a> {
    grants: &'a Grants,
    has_hooks: bool,
    has_append_only: bool,
}

impl<'a> View<'a> {
    fn layers(&self, tree: &Tree) -> Vec<(&'a Path, Treatment)> {
        let Grants { list, exceptions, sealed, .. } = self.grants;
        let granted: BTreeSet<_> = list.iter().map(|grant| &*grant.path).collect();
        let others = exceptions.iter().chain(sealed).map(|path| &**path);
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

    fn limits(&self, path: &Path) -> Rights {
        let access = &self.grants.access;
        let mut limits = if self.has_hooks { access.denied(path) } else { Rights::empty() };
        // To Landlock, appending is writing.
        if self.has_append_only && access.write_root(path).is_some() {
            limits |= (Rights::WRITE | Rights::TRUNCATE) - access.granted(path);
        }
        limits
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
                (mount::copy_tree(mount::pin(path)?.as_fd(), ""), read_only | no_devices)
            }
            _ if !path.is_dir() => (unopenable_file(), libc::MOUNT_ATTR_RDONLY),
            Treatment::Hidden => (mount::tmpfs("0"), libc::MOUNT_ATTR_RDONLY),
            Treatment::Sealed => (self.skeleton(path, layers), libc::MOUNT_ATTR_RDONLY),
        };
        let copy = copy.doing_to("prepare a mount for", path)?;
        if set != 0 {
            Change { set, ..Change::default() }.apply(copy.as_fd()).doing_to("restrict", path)?;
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
                None if path.is_dir() => rustix::fs::mkdirat(&root, inside, mode),
                None => rustix::fs::mknodat(&root, inside, FileType::RegularFile, mode, 0),
            })?;
        }
        Ok(root)
    }
}

/// A mount of one file that not even root can open: a device node, where devices are not allowed.
fn unopenable_file() -> rustix::io::Result<OwnedFd> {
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
    let copy = mount::copy_tree(home.as_fd(), "denied");
    rustix::process::fchdir(&home)?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    copy
}

//! Finishes the container's root file system: the steps of runc that libcontainer omits or takes in
//! the wrong order.
//!
//! [`remove_from_spec`] removes these steps from libcontainer's spec. A worker then performs them
//! as the node's root user, in the container's mount namespace. The image is untrusted and init's
//! descriptors are visible in `/proc`, so no path is opened through a magic link.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use oci_spec::runtime::Mount;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use rustix::thread::ThreadNameSpaceType;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wasmlsm_confine::mount_api::{self, Attributes};
use wasmlsm_policy::image::POLICY_PATH;
use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{Acceptance, FileAccess, Rights, path, printable};

use crate::oci::bundle::Bundle;
use crate::sys::json::items;

const DEV: &str = "/dev";
/// libcontainer creates these files in `/dev`, and fails if one of them already exists.
const DEFAULT_DEVICES: &str = "null zero full tty urandom random ptmx fd stdin stdout stderr kcore";

/// What remains to be done to a container's root after libcontainer has set it up.
#[derive(Debug, Serialize, Deserialize)]
pub struct RootFixups {
    /// The destinations of the volumes that libcontainer has mounted at a [`staging_path`] instead.
    /// The index in this list is the index of that path.
    staged: Vec<PathBuf>,
    /// The path of init's terminal inside the container.
    console: Option<PathBuf>,
    cwd: PathBuf,
    /// The uid and gid on the node of the container's root user.
    owner: (u32, u32),
    read_only_paths: Vec<PathBuf>,
    /// The mounts that become read-only after the directories and devices in them have been
    /// created.
    read_only_mounts: Vec<PathBuf>,
}

fn destination(mount: &Mount) -> PathBuf {
    path::absolute("/".as_ref(), mount.destination())
}

fn staging_path(index: usize) -> PathBuf {
    format!("/dev/.wasmlsm-{index}").into()
}

/// Returns the indices of the mounts that would conflict with the files that libcontainer creates
/// in `/dev`.
///
/// If the node's own `/dev` were bound there, libcontainer would even create and delete files in
/// it.
fn mounts_to_stage(bundle: &Bundle) -> Vec<usize> {
    let mounts = bundle.spec.mounts().as_deref().unwrap_or_default();
    let devices = bundle.spec.linux().iter().flat_map(|linux| linux.devices()).flatten();
    let made = DEFAULT_DEVICES.split(' ').map(|name| Path::new(DEV).join(name));
    let made = Vec::from_iter(made.chain(devices.map(|device| device.path().clone())));
    let mut staged: Vec<usize> = Vec::new();
    for (index, mount) in mounts.iter().enumerate() {
        let at = destination(mount);
        let conflicts =
            bundle.bind_source(mount).is_some() && (at == Path::new(DEV) || made.contains(&at));
        if conflicts || staged.iter().any(|outer| at.starts_with(destination(&mounts[*outer]))) {
            staged.push(index);
        }
    }
    staged
}

/// libcontainer adds `noexec`, `nosuid` and `nodev` to a read-only path. That is harmless only
/// beneath `/proc`, which has these flags already.
fn is_left_to_libcontainer(read_only_path: &str) -> bool {
    Path::new(read_only_path).starts_with("/proc")
}

/// Removes from `spec` the steps that [`RootFixups`] performs.
pub(super) fn remove_from_spec(spec: &mut Value, bundle: &Bundle) {
    spec["root"]["readonly"] = false.into();
    if let Some(paths) = spec["linux"].get_mut("readonlyPaths").and_then(Value::as_array_mut) {
        paths.retain(|path| path.as_str().is_some_and(is_left_to_libcontainer));
    }
    for (position, index) in mounts_to_stage(bundle).into_iter().enumerate() {
        spec["mounts"][index]["destination"] = json!(staging_path(position));
    }
    // libcontainer can fill only an empty `/dev`, and init takes its terminal from `/dev/pts`.
    let needed = [
        (DEV, "tmpfs", ["nosuid", "strictatime", "mode=755", "size=65536k"]),
        ("/dev/pts", "devpts", ["nosuid", "noexec", "newinstance", "ptmxmode=0666"]),
    ];
    if !items(&mut spec["mounts"])
        .iter()
        .any(|mount| mount["destination"].as_str().map(Path::new) == Some(DEV.as_ref()))
        && let Some(mounts) = spec["mounts"].as_array_mut()
    {
        let mount = |(at, kind, options)| json!({ "destination": at, "type": kind, "source": kind, "options": options });
        let has_terminal = bundle.process().is_ok_and(|process| process.terminal() == Some(true));
        mounts.splice(..0, needed.map(mount).into_iter().take(1 + usize::from(has_terminal)));
    }
}

impl RootFixups {
    /// Collects the fixups for `bundle`. `terminal` is the master side of init's terminal.
    pub fn of(bundle: &Bundle, terminal: Option<BorrowedFd<'_>>) -> Result<Self> {
        let mounts = bundle.spec.mounts().as_deref().unwrap_or_default();
        let staged = Vec::from_iter(
            mounts_to_stage(bundle).iter().map(|index| destination(&mounts[*index])),
        );
        let has_private_dev = !staged.iter().any(|at| at == Path::new(DEV));
        let console =
            terminal.filter(|_| has_private_dev).map(|terminal| rustix::pty::ptsname(terminal, []));
        let console = console.transpose()?.map(|name| PathBuf::from(&*name.to_string_lossy()));

        let is_read_only_dev = |mount: &Mount| {
            destination(mount) == Path::new(DEV)
                && mount.options().iter().flatten().any(|option| option == "ro")
        };
        let is_read_only_root = bundle.spec.root().as_ref().and_then(|root| root.readonly());
        let read_only_mounts =
            [(DEV, mounts.iter().any(is_read_only_dev)), ("/", is_read_only_root == Some(true))];
        let read_only_paths = bundle.linux()?.readonly_paths().iter().flatten();
        Ok(Self {
            staged,
            console,
            cwd: bundle.process()?.cwd().clone(),
            owner: (bundle.node_uid(0), bundle.node_gid(0)),
            read_only_paths: read_only_paths
                .filter(|path| !is_left_to_libcontainer(path))
                .map(Into::into)
                .collect(),
            read_only_mounts: read_only_mounts
                .into_iter()
                .filter(|(_, is_read_only)| *is_read_only)
                .map(|(at, _)| at.into())
                .collect(),
        })
    }

    /// Moves this process to the mount namespace of `init`, and applies the fixups there. The
    /// process must have only one thread.
    pub fn apply(&self, init: BorrowedFd<'_>) -> Result<()> {
        rustix::thread::move_into_thread_name_spaces(init, ThreadNameSpaceType::MOUNT)
            .context("cannot enter the container's mount namespace")?;
        rustix::process::umask(Mode::from_raw_mode(crate::oci::process::DEFAULT_UMASK));

        crate::runtime::userns::with_file_owner(self.owner, || {
            self.finish_dev().context("cannot set up /dev")?;
            // A volume belongs to the node, so an image's `WORKDIR` is created in one only if a
            // rule allows it. That happens in `make_cwd_in_volume`.
            let root = mount_id(open("/".as_ref(), OFlags::empty())?)?;
            let made = make_directories(&self.cwd, &|parent| {
                Ok(mount_id(open(parent, OFlags::empty())?)? == root)
            });
            made.map(drop).with_context(|| failure_to("make the working directory", &self.cwd))
        })?;
        // As under runc, mounts that the node later makes in the bundle must not appear in the
        // container.
        let root = open("/".as_ref(), OFlags::empty())?;
        Attributes::PRIVATE.apply_to(root.as_fd()).context("cannot make the root mount private")?;
        for at in &self.read_only_paths {
            let bind_read_only = || -> std::io::Result<()> {
                let mount_point = match open(at, OFlags::empty()) {
                    Err(Errno::NOENT) => return Ok(()),
                    mount_point => mount_point?,
                };
                let copy = mount_api::clone(mount_point.as_fd(), true)?;
                Attributes::READ_ONLY.apply_to(copy.as_fd())?;
                mount_api::attach(copy.as_fd(), mount_point.as_fd())
            };
            bind_read_only().with_context(|| failure_to("make a read-only mount of", at))?;
        }
        for at in &self.read_only_mounts {
            let made = open(at, OFlags::empty())
                .map_err(Into::into)
                .and_then(|mount| Attributes::READ_ONLY.apply_to(mount.as_fd()));
            made.with_context(|| failure_to("make a read-only mount of", at))?;
        }
        Ok(())
    }

    /// Creates a working directory that lies in a volume. This runs after the rules have been
    /// resolved, because they must allow it.
    pub fn make_cwd_in_volume(&self, access: &FileAccess, node: &Acceptance) -> Result<()> {
        let may_make =
            |parent: &Path| Ok(access.allowed(&parent.canonicalize()?).contains(Rights::MAKE_DIR));
        let refused = crate::runtime::userns::with_file_owner(self.owner, || {
            Ok(make_directories(&self.cwd, &may_make)?)
        });
        let failure = || failure_to("make the working directory", &self.cwd);
        let Some(parent) = refused.with_context(failure)? else { return Ok(()) };
        let parent = parent.canonicalize()?;
        let advice = match node.accepted_path(&parent, &parent, Rights::MAKE_DIR) {
            Ok(path) => {
                format!("or allow with fs-allow={}", FileRule::text_for(&path, Rights::MAKE_DIR))
            }
            Err(reason) => format!("as no rule can allow it: {reason}"),
        };
        bail!("{}, since no rule lets the task do so; make it in the volume, {advice}", failure())
    }

    /// Creates an empty file in place of a missing image policy, so that it can be made read-only.
    pub fn reserve_image_policy(&self) -> Result<()> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let created = crate::runtime::userns::with_file_owner(self.owner, || {
            match rustix::fs::open(POLICY_PATH, flags, Mode::from_raw_mode(0o644)) {
                // In a read-only root, the task cannot create the file either.
                Ok(_) | Err(Errno::EXIST | Errno::ROFS) => Ok(()),
                Err(errno) => Err(errno.into()),
            }
        });
        created.with_context(|| failure_to("make", POLICY_PATH.as_ref()))
    }

    fn finish_dev(&self) -> std::io::Result<()> {
        let dev = open(DEV.as_ref(), OFlags::DIRECTORY)?;
        // runc calls this symlink `core`. It is absent if the kernel has no `/proc/kcore`.
        match rustix::fs::renameat(&dev, "kcore", &dev, "core") {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut volumes = Vec::new();
        for (index, at) in self.staged.iter().enumerate() {
            let mount_point = staging_path(index);
            let staged = open(&mount_point, OFlags::NOFOLLOW)?;
            let is_directory = open(&mount_point, OFlags::DIRECTORY).is_ok();
            volumes.push((mount_api::clone(staged.as_fd(), true)?, at.clone(), is_directory));
            // If the volume is a shared mount, the unmount would otherwise propagate to the node.
            Attributes::PRIVATE.apply_recursively(staged.as_fd())?;
            rustix::mount::unmount(&mount_point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
            let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            rustix::fs::unlinkat(&dev, mount_point.file_name().unwrap_or_default(), flags)?;
        }
        if let Some(terminal) = &self.console {
            let copy = mount_api::clone(open(terminal, OFlags::NOFOLLOW)?.as_fd(), false)?;
            volumes.insert(0, (copy, "/dev/console".into(), false));
        }
        for (volume, at, is_directory) in volumes {
            make_directories(if is_directory { &at } else { at.parent().unwrap_or(&at) }, &|_| {
                Ok(true)
            })?;
            // A mount can cover a symlink such as `/dev/stdout`, provided that the symlink is not
            // followed.
            let mount_point = match open(&at, OFlags::NOFOLLOW) {
                Err(Errno::NOENT) => {
                    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                    rustix::fs::openat2(
                        CWD,
                        &at,
                        flags,
                        Mode::from_raw_mode(0o644),
                        ResolveFlags::NO_MAGICLINKS,
                    )?
                }
                mount_point => mount_point?,
            };
            mount_api::attach(volume.as_fd(), mount_point.as_fd())?;
        }
        Ok(())
    }
}

fn open(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
}

fn failure_to(action: &str, path: &Path) -> String {
    format!("cannot {action} {}", printable(&path.to_string_lossy()))
}

fn mount_id(file: OwnedFd) -> std::io::Result<u64> {
    Ok(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// Works like `mkdir -p`, but stops at the first directory for which `may_make_in` is false, and
/// returns that directory.
fn make_directories<'a>(
    path: &'a Path,
    may_make_in: &dyn Fn(&Path) -> std::io::Result<bool>,
) -> std::io::Result<Option<&'a Path>> {
    let opened = open(path, OFlags::DIRECTORY);
    let (Err(Errno::NOENT), Some(parent), Some(name)) = (&opened, path.parent(), path.file_name())
    else {
        return Ok(opened.map(|_| None)?);
    };
    if let Some(refused) = make_directories(parent, may_make_in)? {
        return Ok(Some(refused));
    }
    if !may_make_in(parent)? {
        return Ok(Some(parent));
    }
    rustix::fs::mkdirat(open(parent, OFlags::DIRECTORY)?, name, Mode::from_raw_mode(0o755))?;
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bind_mount_of_dev_is_staged_with_the_mounts_beneath_it() {
        let bind = |at: &str| json!({ "destination": at, "type": "bind", "source": "/node" });
        let shm = json!({ "destination": "/dev/shm", "type": "tmpfs", "source": "shm" });
        let staged =
            |mounts: Value| mounts_to_stage(&Bundle::for_test(json!({ "mounts": mounts })));
        assert_eq!(staged(json!([bind("/data"), bind("/dev"), shm])), [1, 2]);
        assert_eq!(staged(json!([shm, bind("/dev/fuse"), bind("/dev/null")])), [2]);
    }

    #[test]
    fn directories_are_made_only_where_that_is_allowed() {
        let root = tempfile::tempdir().unwrap();
        let (allowed, deepest) = (root.path().join("a"), root.path().join("a/b/c"));
        let refused = make_directories(&deepest, &|parent| Ok(parent == root.path())).unwrap();
        assert_eq!(refused, Some(&*allowed));
        assert!(allowed.is_dir() && !allowed.join("b").exists());
        assert_eq!(make_directories(&deepest, &|_| Ok(true)).unwrap(), None);
        assert!(deepest.is_dir());
    }
}

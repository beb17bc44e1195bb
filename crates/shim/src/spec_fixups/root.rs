//! What runc does to a container's root and libcontainer does not, or does in the wrong order.
//!
//! [`take_out`] removes it from libcontainer's spec. A worker then does it as the node's root, in the
//! container's mount namespace. The image is hostile and init's descriptors show in `/proc`, so every
//! path is opened without following such magic links.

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
use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{FileAccess, Rights, path, printable};

use super::items;
use crate::bundle::Bundle;

const DEV: &str = "/dev";
/// libcontainer makes these in `/dev`, and fails if one exists.
const DEFAULT_DEVICES: &str = "null zero full tty urandom random ptmx fd stdin stdout stderr kcore";

#[derive(Debug, Serialize, Deserialize)]
pub struct RootFixups {
    /// The volumes that libcontainer has mounted at [`parking_place`], by their index here.
    parked: Vec<PathBuf>,
    /// The terminal of init, as the container knows it.
    console: Option<PathBuf>,
    cwd: PathBuf,
    /// The node's ids of the container's root.
    owner: (u32, u32),
    read_only_paths: Vec<PathBuf>,
    /// The mounts that become read-only once all that must be made in them has been.
    read_only_mounts: Vec<PathBuf>,
}

fn destination(mount: &Mount) -> PathBuf {
    path::absolute("/".as_ref(), mount.destination())
}

fn parking_place(index: usize) -> PathBuf {
    format!("/dev/.wasmlsm-{index}").into()
}

/// The indices of the mounts that would be in libcontainer's way when it fills `/dev`.
///
/// With the node's own `/dev` bound there, it would even make and delete files in that.
fn mounts_to_park(bundle: &Bundle) -> Vec<usize> {
    let mounts = bundle.spec.mounts().as_deref().unwrap_or_default();
    let devices = bundle.spec.linux().iter().flat_map(|linux| linux.devices()).flatten();
    let made = DEFAULT_DEVICES.split(' ').map(|name| Path::new(DEV).join(name));
    let made = Vec::from_iter(made.chain(devices.map(|device| device.path().clone())));
    let mut parked: Vec<usize> = Vec::new();
    for (index, mount) in mounts.iter().enumerate() {
        let at = destination(mount);
        let is_in_the_way =
            bundle.bound_by(mount).is_some() && (at == Path::new(DEV) || made.contains(&at));
        if is_in_the_way || parked.iter().any(|outer| at.starts_with(destination(&mounts[*outer])))
        {
            parked.push(index);
        }
    }
    parked
}

/// libcontainer would add `noexec`, `nosuid` and `nodev`, which only `/proc` has anyway.
fn is_left_to_libcontainer(read_only_path: &str) -> bool {
    Path::new(read_only_path).starts_with("/proc")
}

/// Removes from `spec` what [`RootFixups`] does.
pub(super) fn take_out(spec: &mut Value, bundle: &Bundle) {
    spec["root"]["readonly"] = false.into();
    if let Some(paths) = spec["linux"].get_mut("readonlyPaths").and_then(Value::as_array_mut) {
        paths.retain(|path| path.as_str().is_some_and(is_left_to_libcontainer));
    }
    for (place, index) in mounts_to_park(bundle).into_iter().enumerate() {
        spec["mounts"][index]["destination"] = json!(parking_place(place));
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
    /// `terminal` is the other side of init's terminal.
    pub fn of(bundle: &Bundle, terminal: Option<BorrowedFd<'_>>) -> Result<Self> {
        let mounts = bundle.spec.mounts().as_deref().unwrap_or_default();
        let parked =
            Vec::from_iter(mounts_to_park(bundle).iter().map(|index| destination(&mounts[*index])));
        let has_own_dev = !parked.iter().any(|at| at == Path::new(DEV));
        let console =
            terminal.filter(|_| has_own_dev).map(|terminal| rustix::pty::ptsname(terminal, []));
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
            parked,
            console,
            cwd: bundle.process()?.cwd().clone(),
            owner: (bundle.node_uid(0), bundle.node_gid(0)),
            read_only_paths: read_only_paths
                .filter(|path| !is_left_to_libcontainer(path))
                .map(Into::into)
                .collect(),
            read_only_mounts: read_only_mounts
                .into_iter()
                .filter(|(_, is_so)| *is_so)
                .map(|(at, _)| at.into())
                .collect(),
        })
    }

    /// Moves this process, which must have one thread, to the mount namespace of `init`, and does it.
    pub fn apply(&self, init: BorrowedFd<'_>) -> Result<()> {
        rustix::thread::move_into_thread_name_spaces(init, ThreadNameSpaceType::MOUNT)
            .context("cannot enter the container's mount namespace")?;
        rustix::process::umask(Mode::from_raw_mode(super::process::DEFAULT_UMASK));

        crate::userns::creating_as(self.owner, || {
            self.finish_dev().context("cannot set up /dev")?;
            // A volume is the node's, so only a rule can let an image's `WORKDIR` change it.
            let root = mount_id(open("/".as_ref(), OFlags::empty())?)?;
            let made = make_directories(&self.cwd, &|parent| {
                Ok(mount_id(open(parent, OFlags::empty())?)? == root)
            });
            made.map(drop).with_context(|| cannot("make the working directory", &self.cwd))
        })?;
        // As under runc, nothing that the node later mounts in the bundle appears in the container.
        let root = open("/".as_ref(), OFlags::empty())?;
        Attributes::PRIVATE.set_on(root.as_fd()).context("cannot make the root mount private")?;
        for at in &self.read_only_paths {
            let bind_read_only = || -> std::io::Result<()> {
                let place = match open(at, OFlags::empty()) {
                    Err(Errno::NOENT) => return Ok(()),
                    place => place?,
                };
                let copy = mount_api::clone(place.as_fd(), true)?;
                Attributes::READ_ONLY.set_on(copy.as_fd())?;
                mount_api::attach(copy.as_fd(), place.as_fd())
            };
            bind_read_only().with_context(|| cannot("make a read-only mount of", at))?;
        }
        for at in &self.read_only_mounts {
            let made = open(at, OFlags::empty())
                .map_err(Into::into)
                .and_then(|mount| Attributes::READ_ONLY.set_on(mount.as_fd()));
            made.with_context(|| cannot("make a read-only mount of", at))?;
        }
        Ok(())
    }

    /// Makes the working directory where it is in a volume, once the task's rules are known.
    pub fn make_cwd_in_volume(&self, access: &FileAccess) -> Result<()> {
        let may_make =
            |parent: &Path| Ok(access.allowed(&parent.canonicalize()?).contains(Rights::MAKE_DIR));
        let refused =
            crate::userns::creating_as(self.owner, || Ok(make_directories(&self.cwd, &may_make)?));
        match refused.with_context(|| cannot("make the working directory", &self.cwd))? {
            None => Ok(()),
            Some(parent) => bail!(
                "{}, since no rule lets the task do so; make it in the volume, or allow with fs-allow={}",
                cannot("make the working directory", &self.cwd),
                FileRule::text_for(&parent.canonicalize()?, Rights::MAKE_DIR)
            ),
        }
    }

    fn finish_dev(&self) -> std::io::Result<()> {
        let dev = open(DEV.as_ref(), OFlags::DIRECTORY)?;
        // This is runc's name for it. There is none if the kernel has no `/proc/kcore`.
        match rustix::fs::renameat(&dev, "kcore", &dev, "core") {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut volumes = Vec::new();
        for (index, at) in self.parked.iter().enumerate() {
            let place = parking_place(index);
            let parked = open(&place, OFlags::NOFOLLOW)?;
            let is_directory = open(&place, OFlags::DIRECTORY).is_ok();
            volumes.push((mount_api::clone(parked.as_fd(), true)?, at.clone(), is_directory));
            // If the volume shares mount events with the node, unmounting would reach the node.
            Attributes::PRIVATE.set_beneath(parked.as_fd())?;
            rustix::mount::unmount(&place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
            let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            rustix::fs::unlinkat(&dev, place.file_name().unwrap_or_default(), flags)?;
        }
        if let Some(terminal) = &self.console {
            let copy = mount_api::clone(open(terminal, OFlags::NOFOLLOW)?.as_fd(), false)?;
            volumes.insert(0, (copy, "/dev/console".into(), false));
        }
        for (volume, at, is_directory) in volumes {
            make_directories(if is_directory { &at } else { at.parent().unwrap_or(&at) }, &|_| {
                Ok(true)
            })?;
            // A mount can go over a symlink such as `/dev/stdout`, if that is not followed.
            let place = match open(&at, OFlags::NOFOLLOW) {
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
                place => place?,
            };
            mount_api::attach(volume.as_fd(), place.as_fd())?;
        }
        Ok(())
    }
}

fn open(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
}

fn cannot(action: &str, path: &Path) -> String {
    format!("cannot {action} {}", printable(&path.to_string_lossy()))
}

fn mount_id(file: OwnedFd) -> std::io::Result<u64> {
    Ok(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// `mkdir -p`. It stops at the first directory in which it may not make one, and returns that.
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

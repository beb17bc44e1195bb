//! Mounts and unmounts a task's root file system, as its snapshotter describes it.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use containerd_shim::protos::api::Mount;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use wasmlsm_confine::mount_api;

use super::userns::rootfs::{MountIdmapped, is_mapping};
use crate::worker::Job;

/// The kernel reads at most one page of mount options.
const MAX_OPTIONS_LENGTH: usize = 4000;

/// Makes one of the snapshotter's mounts on `target`.
pub fn mount(mount: &Mount, target: &Path) -> Result<()> {
    let Mount { type_, source, options, target: inside, .. } = mount;
    ensure!(
        inside.is_empty(),
        "the snapshotter wants a mount at {inside} within the root; use another one"
    );
    // The parents are not created, because a bundle that containerd has just removed must stay
    // removed.
    match std::fs::create_dir(target) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
        made => made.with_context(|| format!("cannot make {}", target.display()))?,
    }
    // `containerd_shim` handles mount flags and shortens long options, but it forks the whole
    // server to do so. A plain overlay is therefore mounted directly.
    let data = options.join(",");
    let is_plain =
        options.iter().all(|option| option.contains('=')) && data.len() < MAX_OPTIONS_LENGTH;
    let mounted: Result<()> = if options.iter().any(|option| is_mapping(option)) {
        let (kind, source, options) = (type_.clone(), source.clone(), options.clone());
        let job = MountIdmapped { kind, source, options, target: target.into() };
        job.run_in_worker()
            .and_then(|root| Ok(mount_api::attach(root.as_fd(), File::open(target)?.as_fd())?))
    } else if type_ == "overlay" && is_plain {
        let data = CString::new(data)?;
        rustix::mount::mount(source, target, type_, MountFlags::empty(), &*data).map_err(Into::into)
    } else {
        containerd_shim::mount::mount_rootfs(Some(type_), Some(source), options, target)
            .map_err(Into::into)
    };
    mounted.with_context(|| format!("cannot mount the root file system ({type_})"))
}

/// Unmounts everything that is mounted on `target`.
pub fn unmount_all(target: &Path) -> Result<()> {
    loop {
        match rustix::mount::unmount(target, UnmountFlags::DETACH) {
            Ok(()) => {}
            // There is nothing left to unmount.
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error).context("cannot unmount the root file system"),
        }
    }
}

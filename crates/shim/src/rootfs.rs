//! Mounts a task's root file system as its snapshotter describes it.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use containerd_shim::protos::api::Mount;
use rustix::mount::MountFlags;
use wasmlsm_confine::mount_api;

use crate::userns::rootfs::{MountIdmapped, is_mapping};
use crate::worker::Job;

/// The kernel reads one page of options.
const LONGEST_OPTIONS: usize = 4000;

pub fn mount(mount: &Mount, target: &Path) -> Result<()> {
    let Mount { type_, source, options, target: inside, .. } = mount;
    ensure!(
        inside.is_empty(),
        "the snapshotter wants a mount at {inside} within the root; use another one"
    );
    // Not its parents: a bundle that containerd has removed meanwhile must stay removed.
    match std::fs::create_dir(target) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
        made => made.with_context(|| format!("cannot make {}", target.display()))?,
    }
    // The library knows flags and can shorten options, but forks the whole server to do it.
    let data = options.join(",");
    let is_plain = options.iter().all(|own| own.contains('=')) && data.len() < LONGEST_OPTIONS;
    let mounted: Result<()> = if options.iter().any(|option| is_mapping(option)) {
        let (kind, source, options) = (type_.clone(), source.clone(), options.clone());
        let job = MountIdmapped { kind, source, options, target: target.into() };
        job.run().and_then(|root| Ok(mount_api::attach(root.as_fd(), File::open(target)?.as_fd())?))
    } else if type_ == "overlay" && is_plain {
        let data = CString::new(data)?;
        rustix::mount::mount(source, target, type_, MountFlags::empty(), &*data).map_err(Into::into)
    } else {
        containerd_shim::mount::mount_rootfs(Some(type_), Some(source), options, target)
            .map_err(Into::into)
    };
    mounted.with_context(|| format!("cannot mount the root file system ({type_})"))
}

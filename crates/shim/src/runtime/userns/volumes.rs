//! Mounts a task's volumes in a directory that the task's root user can reach, idmapped if the spec
//! asks for that.
//!
//! These mounts exist only in the worker's mount namespace. In the node's namespace they could
//! outlive a killed shim, and containerd would then delete the volumes' files together with the
//! bundle.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::Mount;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::mount::{MountFlags, MountPropagationFlags};
use serde::Deserialize;
use serde_json::{Value, json};
use wasmlsm_confine::mount_api::{self, Attributes};
use wasmlsm_policy::printable;

use super::namespace;
use crate::oci::bundle::Bundle;

fn has_option(mount: &Mount, wanted: &str) -> bool {
    mount.options().iter().flatten().any(|option| option == wanted)
}

fn has_mappings(mount: &Mount) -> bool {
    [mount.uid_mappings(), mount.gid_mappings()]
        .into_iter()
        .flatten()
        .any(|ranges| !ranges.is_empty())
}

fn is_idmapped(mount: &Mount) -> bool {
    has_mappings(mount) || has_option(mount, "idmap") || has_option(mount, "ridmap")
}

/// Replaces the source of each of `mounts` that must be idmapped or that the task could not reach.
/// `user_namespace` is the task's user namespace.
pub(super) fn stage(
    mounts: &mut [Value],
    bundle: &Bundle,
    user_namespace: Option<OwnedFd>,
) -> Result<()> {
    let (staging, root) = (Bundle::state_directory(&bundle.path).join("volumes"), bundle.root());
    let mut is_unshared = false;
    for (index, json) in mounts.iter_mut().enumerate() {
        let mut mount = Mount::deserialize(&*json)?;
        // A source in the task's root depends on earlier mounts, and the task's cgroup does not
        // exist yet, so neither can be staged. The task's root user can reach both anyway.
        let is_needed = |source: &Path| {
            let is_reachable =
                source.starts_with(&root) || source.starts_with(crate::cgroups::ROOT);
            is_idmapped(&mount) || (user_namespace.is_some() && !is_reachable)
        };
        let Some(source) = bundle.bind_source(&mount).filter(|source| is_needed(source)) else {
            continue;
        };
        if !std::mem::replace(&mut is_unshared, true) {
            make_staging_directory(&staging).context("cannot prepare the task's volumes")?;
        }
        let mount_point = staging.join(index.to_string());
        bind(&source, &mount_point, &mount, user_namespace.as_ref())
            .with_context(|| format!("cannot mount {}", printable(&source.to_string_lossy())))?;

        let options = mount.options().iter().flatten().filter(|option| !option.ends_with("idmap"));
        let options = options.cloned().collect();
        mount.set_options(Some(options)).set_source(Some(mount_point));
        mount.set_uid_mappings(None).set_gid_mappings(None);
        *json = json!(mount);
    }
    Ok(())
}

fn make_staging_directory(staging: &Path) -> Result<()> {
    fs::create_dir(staging)?;
    namespace::unshare_mounts()?;
    // Only the mount that contains the staging directory stops propagating. Volumes and hooks may
    // rely on the propagation of the others.
    let is_mount = |path: &&Path| {
        let status = rustix::fs::statx(CWD, *path, AtFlags::empty(), StatxFlags::empty());
        status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    };
    let staging = staging.canonicalize()?;
    let parent_mount = staging.ancestors().find(is_mount).context("the bundle is on no mount")?;
    rustix::mount::mount_change(parent_mount, MountPropagationFlags::DOWNSTREAM)?;
    Ok(rustix::mount::mount("tmpfs", &staging, "tmpfs", MountFlags::empty(), c"mode=755")?)
}

fn bind(
    source: &Path,
    mount_point: &Path,
    mount: &Mount,
    user_namespace: Option<&OwnedFd>,
) -> Result<()> {
    let source =
        File::from(rustix::fs::open(source, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    let copy = mount_api::clone(source.as_fd(), has_option(mount, "rbind"))?;
    if is_idmapped(mount) {
        let namespace = match user_namespace.filter(|_| !has_mappings(mount)) {
            Some(task_namespace) => task_namespace.try_clone()?,
            None => namespace::create(
                &namespace::id_map(mount.uid_mappings()),
                &namespace::id_map(mount.gid_mappings()),
            )?,
        };
        let idmap = Attributes::idmap(namespace.as_fd());
        let mapped = if has_option(mount, "ridmap") {
            idmap.apply_recursively(copy.as_fd())
        } else {
            idmap.apply_to(copy.as_fd())
        };
        mapped.context("its file system has no idmapped mounts on this kernel; keep the volume on one that has, such as ext4 or XFS")?;
    }
    if source.metadata()?.is_dir() {
        fs::create_dir(mount_point)?;
    } else {
        File::create_new(mount_point)?;
    }
    Ok(mount_api::attach(copy.as_fd(), File::open(mount_point)?.as_fd())?)
}

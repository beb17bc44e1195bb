//! Mounts a task's volumes, idmapped if the spec asks, where the task's root user can reach them.
//!
//! Those mounts are only in the worker's mount namespace. On the node they could outlive a killed
//! shim, and containerd would then delete the volumes' files along with the bundle.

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

use crate::bundle::Bundle;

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

/// Replaces the source of each of `mounts` that needs it. `user_namespace` is the task's.
pub(super) fn stage(
    mounts: &mut [Value],
    bundle: &Bundle,
    user_namespace: Option<OwnedFd>,
) -> Result<()> {
    let (staging, root) = (Bundle::own_folder(&bundle.path).join("volumes"), bundle.root());
    let mut is_unshared = false;
    for (index, json) in mounts.iter_mut().enumerate() {
        let mut mount = Mount::deserialize(&*json)?;
        // Another source is what earlier mounts have made of the root, or the task's cgroup, which
        // does not exist yet. The task's root user can reach both.
        let is_needed = |source: &Path| {
            let is_reachable =
                source.starts_with(&root) || source.starts_with(crate::cgroups::ROOT);
            is_idmapped(&mount) || (user_namespace.is_some() && !is_reachable)
        };
        let Some(source) = bundle.bound_by(&mount).filter(|source| is_needed(source)) else {
            continue;
        };
        if !std::mem::replace(&mut is_unshared, true) {
            make_staging_directory(&staging).context("cannot prepare the task's volumes")?;
        }
        let place = staging.join(index.to_string());
        bind(&source, &place, &mount, user_namespace.as_ref())
            .with_context(|| format!("cannot mount {}", printable(&source.to_string_lossy())))?;

        let options = mount.options().iter().flatten().filter(|option| !option.ends_with("idmap"));
        let options = options.cloned().collect();
        mount.set_options(Some(options)).set_source(Some(place));
        mount.set_uid_mappings(None).set_gid_mappings(None);
        *json = json!(mount);
    }
    Ok(())
}

fn make_staging_directory(staging: &Path) -> Result<()> {
    fs::create_dir(staging)?;
    super::unshare_mounts()?;
    // Every other mount keeps its propagation, which volumes and hooks may rely on.
    let is_mount = |path: &&Path| {
        let status = rustix::fs::statx(CWD, *path, AtFlags::empty(), StatxFlags::empty());
        status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    };
    let staging = staging.canonicalize()?;
    let holder = staging.ancestors().find(is_mount).context("the bundle is on no mount")?;
    rustix::mount::mount_change(holder, MountPropagationFlags::DOWNSTREAM)?;
    Ok(rustix::mount::mount("tmpfs", &staging, "tmpfs", MountFlags::empty(), c"mode=755")?)
}

fn bind(
    source: &Path,
    place: &Path,
    mount: &Mount,
    user_namespace: Option<&OwnedFd>,
) -> Result<()> {
    let source =
        File::from(rustix::fs::open(source, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    let copy = mount_api::clone(source.as_fd(), has_option(mount, "rbind"))?;
    if is_idmapped(mount) {
        let namespace = match user_namespace.filter(|_| !has_mappings(mount)) {
            Some(of_task) => of_task.try_clone()?,
            None => super::create(
                &super::id_map(mount.uid_mappings()),
                &super::id_map(mount.gid_mappings()),
            )?,
        };
        let idmap = Attributes::idmap(namespace.as_fd());
        let mapped = if has_option(mount, "ridmap") {
            idmap.set_beneath(copy.as_fd())
        } else {
            idmap.set_on(copy.as_fd())
        };
        mapped.context("its file system has no idmapped mounts on this kernel; keep the volume on one that has, such as ext4 or XFS")?;
    }
    if source.metadata()?.is_dir() {
        fs::create_dir(place)?;
    } else {
        File::create_new(place)?;
    }
    Ok(mount_api::attach(copy.as_fd(), File::open(place)?.as_fd())?)
}

//! Implements `fs-review`, which puts a copy-on-write overlay between a task and a volume.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use wasmlsm_audit::Identity;
use wasmlsm_confine::mount_table::Location;
use wasmlsm_policy::node::Storage;
use wasmlsm_policy::{Policy, path, printable};
use wasmlsm_review::{QuotaMonitor, Review, ReviewedDirectory};

use crate::oci::bundle::Bundle;
use crate::worker::Job;

/// The symlink in the bundle through which the teardown finds the task's review.
fn symlink_path(bundle: &Bundle) -> PathBuf {
    Bundle::state_directory(&bundle.path).join("review")
}

/// The job that creates a review. It runs in a worker, because it waits for `mkfs.ext4` and
/// `mount`.
#[derive(Serialize, Deserialize)]
struct CreateReview {
    storage: Storage,
    identity: Identity,
    directories: Vec<ReviewedDirectory>,
    symlink_path: PathBuf,
}

impl Job for CreateReview {
    type Output = ();

    fn execute(self) -> Result<()> {
        let review = Review::create_bounded(&self.storage, self.identity, self.directories)?;
        if let Err(error) = std::os::unix::fs::symlink(review.path(), &self.symlink_path) {
            review.discard()?;
            bail!("cannot make {}: {error}", self.symlink_path.display());
        }
        Ok(())
    }
}

/// Mounts an overlay for each volume that `policy` puts under review, and returns a copy of
/// `bundle` whose spec binds the overlays in place of the volumes.
///
/// While the returned guard exists, the changes cannot be committed and cannot grow past the size
/// limit.
pub fn mount_overlays(
    bundle: &Bundle,
    storage: &Storage,
    policy: &Policy,
) -> Result<(Bundle, Option<QuotaMonitor>)> {
    if policy.reviewed.is_empty() {
        return Ok((bundle.clone(), None));
    }
    let mut mount_indices = Vec::new();
    for name in &policy.reviewed {
        let item = || format!("`fs-review={}`", printable(name));
        mount_indices.push(find_volume(bundle, Path::new(name)).with_context(item)?);
    }
    mount_indices.sort_by_key(|(at, _)| *at);
    mount_indices.dedup_by_key(|(at, _)| *at);
    let (mount_indices, directories): (Vec<_>, Vec<_>) = mount_indices.into_iter().unzip();

    let (identity, symlink_path) = (bundle.identity(), symlink_path(bundle));
    CreateReview {
        storage: storage.clone(),
        identity,
        directories,
        symlink_path: symlink_path.clone(),
    }
    .run_before_teardown(bundle)?;
    let review = Review::open(&symlink_path)?;
    let (id, cgroup, max_mib) = (bundle.id.clone(), bundle.cgroup.clone(), storage.max_size >> 20);
    let guard = review.monitor_quota(storage, move || {
        log::error!("task {id}: killed, since the changes held for review exceed {max_mib} MiB; commit or discard some, or raise `max-size` under `[reviews]`");
        if let Err(error) = cgroup.signal_all(Signal::KILL) {
            log::error!("task {id}: cannot kill it: {error:#}");
        }
    })?;
    let mut reviewed = bundle.clone();
    let mounts = reviewed.spec.mounts_mut().get_or_insert_default();
    for (index, mount_index) in mount_indices.into_iter().enumerate() {
        let view = review.mount_point(index);
        review.mount(index, &view)?;
        mounts[mount_index].set_source(Some(view));
    }
    Ok((reviewed, Some(guard)))
}

/// Returns the index of the spec's mount at `name`, and the directory that it binds.
fn find_volume(bundle: &Bundle, name: &Path) -> Result<(usize, ReviewedDirectory)> {
    let absolute = |path| path::absolute(Path::new("/"), path);
    let mounts = bundle.spec.mounts().as_deref().unwrap_or_default();
    let mount_index =
        mounts.iter().rposition(|mount| absolute(mount.destination()) == absolute(name));
    let Some((mount_index, source)) = mount_index
        .and_then(|mount_index| Some((mount_index, bundle.bind_source(&mounts[mount_index])?)))
    else {
        bail!(
            "no volume is mounted there; name where one is, and in a pod use `fs-review.CONTAINER`"
        );
    };
    anyhow::ensure!(
        source.is_dir(),
        "only a directory can be held for review; mount the directory that the file is in"
    );
    let location = Location::of(&source)?;
    for (_, other) in mounts.iter().enumerate().filter(|(at, _)| *at != mount_index) {
        let is_writable =
            !other.options().iter().flatten().any(|option| option == "ro" || option == "rro");
        let Some(bound) = bundle.bind_source(other).filter(|_| is_writable) else { continue };
        let contains_source = source.canonicalize()?.starts_with(bound.canonicalize()?);
        if contains_source || Location::of(&bound)?.overlaps(&location) {
            bail!(
                "the same files are mounted at {} too, where changes would not be held; mount that read-only",
                other.destination().display()
            );
        }
    }
    Ok((mount_index, ReviewedDirectory::new(&absolute(name), &source)?))
}

/// Unmounts the overlays of a task that has ended, and removes its review if that has no changes.
pub fn unmount_overlays(bundle: &Bundle) -> Result<()> {
    Ok(Review::open_if_exists(&symlink_path(bundle))?.map_or(Ok(()), |review| review.close())?)
}

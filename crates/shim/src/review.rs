//! `fs-review`: puts a copy-on-write layer between a task and a volume.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use wasmlsm_audit::Identity;
use wasmlsm_confine::mount_table::Location;
use wasmlsm_policy::node::Storage;
use wasmlsm_policy::{Policy, path, printable};
use wasmlsm_review::{Folder, Guard, Review};

use crate::bundle::Bundle;
use crate::worker::Job;

/// While it lives, the task's changes can be neither committed nor grow past the limit.
pub type Held = Guard;

/// Leads to the task's review, for whoever tears the task down.
fn link(bundle: &Bundle) -> PathBuf {
    Bundle::own_folder(&bundle.path).join("review")
}

/// Makes a review. It is a worker's job, since it waits for `mkfs.ext4` and `mount`.
#[derive(Serialize, Deserialize)]
struct CreateReview {
    storage: Storage,
    identity: Identity,
    folders: Vec<Folder>,
    link: PathBuf,
}

impl Job for CreateReview {
    type Output = ();

    fn perform(self) -> Result<()> {
        let review = Review::create_bounded(&self.storage, self.identity, self.folders)?;
        if let Err(error) = std::os::unix::fs::symlink(review.path(), &self.link) {
            review.discard()?;
            bail!("cannot make {}: {error}", self.link.display());
        }
        Ok(())
    }
}

/// Mounts a layer for each volume that `policy` names, and returns the bundle that binds those.
pub fn hold(bundle: &Bundle, storage: &Storage, policy: &Policy) -> Result<(Bundle, Option<Held>)> {
    if policy.reviewed.is_empty() {
        return Ok((bundle.clone(), None));
    }
    let mut places = Vec::new();
    for name in &policy.reviewed {
        let item = || format!("`fs-review={}`", printable(name));
        places.push(place_of(bundle, Path::new(name)).with_context(item)?);
    }
    places.sort_by_key(|(at, _)| *at);
    places.dedup_by_key(|(at, _)| *at);
    let (places, folders): (Vec<_>, Vec<_>) = places.into_iter().unzip();

    let (identity, link) = (bundle.identity(), link(bundle));
    CreateReview { storage: storage.clone(), identity, folders, link: link.clone() }.run()?;
    let review = Review::open(&link)?;
    let (id, cgroup, most) = (bundle.id.clone(), bundle.cgroup.clone(), storage.max_size >> 20);
    let guard = review.guard(storage, move || {
        log::error!("task {id}: killed, since the changes held for review exceed {most} MiB; commit or discard some, or raise `max-size` under `[reviews]`");
        if let Err(error) = cgroup.signal_all(Signal::KILL) {
            log::error!("task {id}: cannot kill it: {error:#}");
        }
    })?;
    let mut reviewed = bundle.clone();
    let mounts = reviewed.spec.mounts_mut().get_or_insert_default();
    for (index, place) in places.into_iter().enumerate() {
        let view = review.view(index);
        review.mount(index, &view)?;
        mounts[place].set_source(Some(view));
    }
    Ok((reviewed, Some(guard)))
}

/// Which of the spec's mounts is at `name`, and the folder that it binds.
fn place_of(bundle: &Bundle, name: &Path) -> Result<(usize, Folder)> {
    let absolute = |path| path::absolute(Path::new("/"), path);
    let mounts = bundle.spec.mounts().as_deref().unwrap_or_default();
    let place = mounts.iter().rposition(|mount| absolute(mount.destination()) == absolute(name));
    let Some((place, source)) =
        place.and_then(|place| Some((place, bundle.bound_by(&mounts[place])?)))
    else {
        bail!(
            "no volume is mounted there; name where one is, and in a pod use `fs-review.CONTAINER`"
        );
    };
    anyhow::ensure!(
        source.is_dir(),
        "only a folder can be held for review; mount the folder that the file is in"
    );
    let location = Location::of(&source)?;
    for (_, other) in mounts.iter().enumerate().filter(|(at, _)| *at != place) {
        let is_writable = !other.options().iter().flatten().any(|own| own == "ro" || own == "rro");
        let Some(bound) = bundle.bound_by(other).filter(|_| is_writable) else { continue };
        let holds_it = source.canonicalize()?.starts_with(bound.canonicalize()?);
        if holds_it || Location::of(&bound)?.overlaps(&location) {
            bail!(
                "the same files are mounted at {} too, where changes would not be held; mount that read-only",
                other.destination().display()
            );
        }
    }
    Ok((place, Folder::new(&absolute(name), &source)?))
}

/// Unmounts the layers of a task that has ended, and drops its review if nothing is in it.
pub fn release(bundle: &Bundle) -> Result<()> {
    Ok(Review::open_if_held(&link(bundle))?.map_or(Ok(()), |review| review.close())?)
}

//! The node's directories for the code cache, the audit logs and the reviews.
//!
//! They are made before each task starts. A task that made one itself would choose what is in it,
//! and only a directory that exists can be hidden from the task.

use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wasmlsm_confine::mount_table::Location;
use wasmlsm_policy::node::Config;

use crate::bundle::Bundle;

/// Whether an error of this kind means that the disk is full or read-only.
pub fn is_unwritable(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::ReadOnlyFilesystem | ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}

/// Makes the three directories and locates them, in the order above.
///
/// One is `None` if its disk is full or read-only, and the task of `bundle` could not make it later.
pub fn prepare(bundle: &Bundle, config: &Config) -> Result<[Option<Location>; 3]> {
    let paths = [&config.cache, &config.logs.dir, &config.reviews.dir].map(PathBuf::as_path);
    let exists = [
        make(bundle, paths[0], "cache")?,
        make(bundle, paths[1], "logs")?,
        make(bundle, paths[2], "reviews")?,
    ];
    let [cache, logs, reviews] = Location::of_each(paths)?;
    Ok([
        exists[0].then_some(cache).transpose()?,
        exists[1].then_some(logs).transpose()?,
        exists[2].then_some(reviews).transpose()?,
    ])
}

/// Returns whether the directory exists. `section` of the node's configuration names it.
fn make(bundle: &Bundle, path: &Path, section: &str) -> Result<bool> {
    let Err(error) = DirBuilder::new().recursive(true).mode(0o700).create(path) else {
        return Ok(true);
    };
    if is_unwritable(error.kind()) && !task_could_make(bundle, path)? {
        log::warn!("task {}: cannot make {}: {error}", bundle.id, path.display());
        return Ok(false);
    }
    Err(error).with_context(|| {
        format!(
            "cannot make {}, which must exist to be kept from the task; make it, or name another `dir` under `[{section}]`",
            path.display()
        )
    })
}

/// Whether the task's root or one of its volumes has the place where `path` would be.
/// The disk may have room later, or be writable through that mount.
fn task_could_make(bundle: &Bundle, path: &Path) -> Result<bool> {
    let parent = path.ancestors().find(|parent| parent.exists()).unwrap_or(path).canonicalize()?;
    let location = Location::of(&parent)?;
    let mounts = bundle.spec.mounts().iter().flatten();
    let root = bundle.spec.root().iter().map(|root| bundle.path.join(root.path()));
    for source in mounts.filter_map(|mount| bundle.bound_by(mount)).chain(root) {
        let source = source.canonicalize()?;
        // A volume beneath the parent overlaps it too, but does not have the missing directory.
        let is_beneath = source != parent && source.starts_with(&parent);
        if parent.starts_with(&source) || !is_beneath && Location::of(&source)?.overlaps(&location)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

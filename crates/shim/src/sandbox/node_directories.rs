//! Creates the node's directories for the code cache, the audit logs and the reviews.
//!
//! They are created before each task starts, for two reasons. A task that created one of them
//! itself could choose its contents, and only a directory that exists can be hidden from the task.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wasmlsm_confine::cluster::StateDirectory;
use wasmlsm_confine::files::Layout;
use wasmlsm_confine::mount_table::Location;
use wasmlsm_policy::node::Config;

use crate::oci::bundle::Bundle;
use crate::sys::is_unwritable;

/// Returns the layout that a task's rules are resolved against: its volumes, and the node's
/// directories that no rule may expose.
pub fn layout(bundle: &Bundle, config: &Config) -> Result<Layout> {
    let [cache, logs, reviews] = create_all(bundle, config)?;
    let (volumes, cwd) = (bundle.volumes()?, bundle.process()?.cwd().clone());
    let review_file_systems = wasmlsm_review::mounted_file_systems(&config.reviews.dir)?;
    let state = StateDirectory::default();
    let cluster_state = state.exists().then(|| Location::of(&state.0)).transpose()?;
    let termination_log = bundle.termination_log();
    Ok(Layout {
        volumes,
        cwd,
        init_pid: 0,
        cache,
        logs,
        reviews,
        review_file_systems,
        cluster_state,
        termination_log,
        ..Layout::default()
    })
}

/// Creates the directories of the cache, the logs and the reviews, and returns their locations in
/// that order.
///
/// A location is `None` if the directory's disk is full or read-only and the task could not create
/// the directory later either.
fn create_all(bundle: &Bundle, config: &Config) -> Result<[Option<Location>; 3]> {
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

/// Creates one directory, and returns whether it exists. `section` is the part of the node's
/// configuration that names it.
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

/// Whether the task's root or one of its volumes contains the place where `path` would be. The task
/// could then create it, because the disk may have room later or be writable through that mount.
fn task_could_make(bundle: &Bundle, path: &Path) -> Result<bool> {
    let parent = path.ancestors().find(|parent| parent.exists()).unwrap_or(path).canonicalize()?;
    let location = Location::of(&parent)?;
    let mounts = bundle.spec.mounts().iter().flatten();
    let root = bundle.spec.root().iter().map(|root| bundle.path.join(root.path()));
    for source in mounts.filter_map(|mount| bundle.bind_source(mount)).chain(root) {
        let source = source.canonicalize()?;
        // A volume beneath the parent overlaps it too, but cannot contain the missing directory.
        let is_beneath = source != parent && source.starts_with(&parent);
        if parent.starts_with(&source) || !is_beneath && Location::of(&source)?.overlaps(&location)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

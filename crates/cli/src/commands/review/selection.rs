//! Finds the review that the user names, and the changes in it that the user's paths select.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use wasmlsm_policy::{path, printable};
use wasmlsm_review::{Change, ChangeKind, Layer, Review};

use crate::support::directories::{ConfigArg, non_root_hint};
use crate::support::review_output::full_id;
use crate::support::task_selector::TaskSelector;

/// The arguments that name one review.
#[derive(clap::Args)]
pub struct ReviewSelector {
    /// An id that `wasmlsm reviews` lists, a container name, POD or POD/CONTAINER
    id: String,
    #[command(flatten)]
    tasks: TaskSelector,
    #[command(flatten)]
    config: ConfigArg,
}

/// Returns the reviews in the node's and the user's review directories.
pub fn all_reviews(config: &ConfigArg) -> Result<Vec<Review>> {
    let mut reviews = Vec::new();
    for dir in config.storage_directories(|config| config.reviews)? {
        reviews.extend(wasmlsm_review::reviews(&dir)?);
    }
    Ok(reviews)
}

impl ReviewSelector {
    /// Returns the one review that the id matches, and fails if there is none or several.
    pub fn find(&self) -> Result<Review> {
        let reviews = all_reviews(&self.config)?;
        if let Some(review) = reviews.iter().find(|review| full_id(review) == self.id) {
            return Ok(review.clone());
        }
        let (id, known) = (
            printable(&self.id),
            reviews.into_iter().map(|review| (review.about.identity.clone(), review)).collect(),
        );
        match &self.tasks.select(&self.id, known)?[..] {
            [] => bail!(
                "no change of `{id}` is held{}: it changed nothing, or its changes were committed or discarded; `wasmlsm reviews` lists the held changes",
                non_root_hint()
            ),
            [(_, review)] => Ok(review.clone()),
            several => bail!(
                "several runs of `{id}` have changes; name one, the oldest first: {}",
                Vec::from_iter(several.iter().map(|(_, review)| full_id(review))).join(", ")
            ),
        }
    }
}

/// Returns each layer with its changes at or beneath `paths`, or with all of its changes if `paths`
/// is empty. A selected change also selects what it needs on the way to its path: the new parent
/// directories, and the deletion of the files that they replace.
pub fn select_changes(review: &Review, paths: &[PathBuf]) -> Result<Vec<(Layer, Vec<Change>)>> {
    let (mut selected, mut is_used) = (Vec::new(), vec![false; paths.len()]);
    for layer in review.layers()? {
        let mut changes = layer.changes()?;
        let (name, source) =
            (path::absolute("/".as_ref(), &layer.folder.name), &layer.folder.source);
        let mut wanted = Vec::new();
        for (path, is_used) in paths.iter().zip(&mut is_used) {
            let absolute = path::absolute(&std::env::current_dir()?, path);
            let layer_roots = path.is_absolute().then_some(&name).into_iter().chain([source]);
            let relative_paths =
                layer_roots.filter_map(|layer_root| match layer_root.starts_with(&absolute) {
                    true => Some("".as_ref()),
                    false => absolute.strip_prefix(layer_root).ok(),
                });
            let found = relative_paths
                .map(PathBuf::from)
                .find(|relative| changes.iter().any(|change| change.path.starts_with(relative)));
            *is_used |= found.is_some();
            wanted.extend(found);
        }
        let is_needed = |change: &Change, path: &PathBuf| {
            let is_ancestor = path.starts_with(&change.path)
                && (change.kind == ChangeKind::New) == change.is_folder;
            change.path.starts_with(path) || is_ancestor && change.kind != ChangeKind::Changed
        };
        changes
            .retain(|change| paths.is_empty() || wanted.iter().any(|path| is_needed(change, path)));
        selected.push((layer, changes));
    }
    for (path, is_used) in paths.iter().zip(is_used) {
        ensure!(
            is_used,
            "no change is held at {}; `wasmlsm diff --name-only` lists them",
            printable(&path.to_string_lossy())
        );
    }
    Ok(selected)
}

/// Warns if the review may lack some of the task's writes.
pub fn warn_if_incomplete(review: &Review, is_running: bool) {
    if review.has_overflowed() {
        anstream::eprintln!(
            "warning: the space for reviews ran out while the task was writing, so its changes are incomplete"
        );
    } else if review.may_have_lost_writes() && !is_running {
        anstream::eprintln!(
            "warning: the task's last writes may be missing, since it was not deleted, the node crashed or its disk was full"
        );
    }
}

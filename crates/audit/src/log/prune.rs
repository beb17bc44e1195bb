//! Keeps the logs within `max-size` by removing the logs of the oldest runs that have ended.

use std::fs::{self, DirEntry, File};
use std::io;
use std::time::Duration;

use wasmlsm_policy::node::Storage;

use super::layout::{list_directory, none_if_missing};
use super::reader::{Run, runs};

/// Each run counts as at least this many bytes, which limits the number of runs that are kept.
const MIN_RUN_SIZE: u64 = 64 << 10;
/// The file whose modification time says when the logs were last pruned.
const TIMESTAMP_FILE: &str = "pruned";
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);

/// Prunes the logs, unless some process has done so within the last `PRUNE_INTERVAL`.
pub(super) fn prune_if_due(storage: &Storage) {
    let last = storage.dir.join(TIMESTAMP_FILE).metadata().and_then(|stamp| stamp.modified());
    if !last.is_ok_and(|last| last.elapsed().is_ok_and(|age| age < PRUNE_INTERVAL)) {
        prune_now(storage);
    }
}

/// Prunes the logs, and returns whether they now fit. They may not, because the logs of running
/// tasks are never removed.
pub(super) fn prune_now(storage: &Storage) -> bool {
    // If the timestamp cannot be written, the only effect is that pruning runs more often.
    let _ = File::create(storage.dir.join(TIMESTAMP_FILE));
    remove_oldest_runs(storage).unwrap_or_else(|error| {
        ::log::warn!("cannot prune the audit logs in {}: {error}", storage.dir.display());
        // On `false`, the caller would remove records to free space that may not be needed.
        true
    })
}

fn remove_oldest_runs(storage: &Storage) -> io::Result<bool> {
    let runs = runs(&storage.dir)?;
    let sizes: Vec<_> = runs.iter().map(run_size).collect();
    let mut total: u64 = sizes.iter().sum();
    for (run, size) in runs.iter().zip(sizes) {
        if total > storage.max_size && !run.is_live() {
            // Another task's shim may have removed the directory first.
            match none_if_missing(fs::remove_dir_all(run.directory())) {
                Ok(_) => total -= size,
                Err(error) => ::log::warn!("cannot remove {}: {error}", run.directory().display()),
            }
        }
    }
    Ok(total <= storage.max_size)
}

/// The size of a run's log. A run that cannot be measured counts as `MIN_RUN_SIZE`, so that it does
/// not prevent the other runs from being pruned.
fn run_size(run: &Run) -> u64 {
    let length =
        |file: &DirEntry| Ok(none_if_missing(file.metadata())?.map_or(0, |file| file.len()));
    let size = list_directory(run.directory()).and_then(|files| files.iter().map(length).sum());
    size.inspect_err(|error| ::log::warn!("cannot measure {}: {error}", run.directory().display()))
        .map_or(MIN_RUN_SIZE, |size: u64| size.max(MIN_RUN_SIZE))
}

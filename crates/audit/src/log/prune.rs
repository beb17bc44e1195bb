//! Keeps the logs within their room, by removing those of the oldest runs that have ended.

use std::fs::{self, DirEntry, File};
use std::io;
use std::time::Duration;

use wasmlsm_policy::node::Storage;

use super::{Run, entries, runs, unless_missing};

/// A run counts as at least this many bytes, which bounds how many there are.
const LEAST: u64 = 64 << 10;
/// A file whose time says when the logs were last measured.
const STAMP: &str = "pruned";
const INTERVAL: Duration = Duration::from_secs(60);

pub(super) fn now_and_then(storage: &Storage) {
    let last = storage.dir.join(STAMP).metadata().and_then(|stamp| stamp.modified());
    if !last.is_ok_and(|last| last.elapsed().is_ok_and(|since| since < INTERVAL)) {
        now(storage);
    }
}

/// Returns whether the logs fit. They may not, since those of running tasks stay.
pub(super) fn now(storage: &Storage) -> bool {
    // Without the stamp, the logs are only measured more often.
    let _ = File::create(storage.dir.join(STAMP));
    prune(storage).unwrap_or_else(|error| {
        ::log::warn!("cannot prune the audit logs in {}: {error}", storage.dir.display());
        // The caller would otherwise remove records to make room that may not be lacking.
        true
    })
}

fn prune(storage: &Storage) -> io::Result<bool> {
    let runs = runs(&storage.dir)?;
    let sizes: Vec<_> = runs.iter().map(size).collect();
    let mut total: u64 = sizes.iter().sum();
    for (run, size) in runs.iter().zip(sizes) {
        if total > storage.max_size && !run.is_live() {
            // Another task's shim may have removed it first.
            match unless_missing(fs::remove_dir_all(run.folder())) {
                Ok(_) => total -= size,
                Err(error) => ::log::warn!("cannot remove {}: {error}", run.folder().display()),
            }
        }
    }
    Ok(total <= storage.max_size)
}

/// One run that cannot be measured must not keep the others from being pruned.
fn size(run: &Run) -> u64 {
    let length =
        |file: &DirEntry| Ok(unless_missing(file.metadata())?.map_or(0, |file| file.len()));
    let size = entries(run.folder()).and_then(|files| files.iter().map(length).sum());
    size.inspect_err(|error| ::log::warn!("cannot measure {}: {error}", run.folder().display()))
        .map_or(LEAST, |size: u64| size.max(LEAST))
}

//! Keeps the logs within their room, by removing those of the oldest runs that have ended.

use std::fs::{self, File};
use std::time::Duration;

use wasmlsm_policy::node::Storage;

use super::{Run, runs};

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
    let _ = File::create(storage.dir.join(STAMP));
    let size = |run: &Run| {
        let files = run.folder().read_dir().into_iter().flatten().flatten();
        files.filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>().max(LEAST)
    };
    let runs = runs(&storage.dir).unwrap_or_default();
    let sizes: Vec<_> = runs.iter().map(size).collect();
    let mut total: u64 = sizes.iter().sum();
    for (run, size) in runs.iter().zip(sizes) {
        if total > storage.max_size && !run.is_live() && fs::remove_dir_all(run.folder()).is_ok() {
            total -= size;
        }
    }
    total <= storage.max_size
}

//! File system helpers for the cache, in which another process may remove any file at any time.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Converts the errors that mean "no such file" to `None`.
pub(super) fn none_if_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Deletes `path`, whether it is a directory or a file. A missing file is not an error.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => fs::remove_file(path),
        other => other,
    }
}

/// Whether `path` still names the open `directory`.
pub(super) fn is_still_at(directory: &File, path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|named| directory.metadata().is_ok_and(|opened| opened.ino() == named.ino()))
}

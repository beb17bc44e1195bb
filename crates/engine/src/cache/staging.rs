//! The staging directory in which a cache entry is written.
//!
//! The directory doubles as a lock, so that only one process compiles a module at a time. The
//! kernel releases the lock if that process dies, which is how an abandoned directory is recognized.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::files::{is_still_at, remove};

/// The extension of a directory that is not a cache entry: either one that is being written, or one
/// that was evicted while it was locked.
pub(super) const STAGING_EXTENSION: &str = "new";
/// How often a cancellable caller checks whether another process has finished compiling.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Creates the directory `staged` and locks it exclusively, waiting for any other process that has
/// it locked. The caller must remove the directory before it releases the lock.
pub(super) fn lock_staging_directory(
    staged: &Path,
    cancelled: Option<&AtomicBool>,
) -> io::Result<File> {
    loop {
        match DirBuilder::new().recursive(true).mode(0o700).create(staged) {
            // Another process removed its staging directory between our `mkdir` and the check that
            // the existing file is a directory.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !staged.is_symlink() => {}
            created => created?,
        }
        let directory = match File::open(staged) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            directory => directory?,
        };
        match cancelled {
            Some(cancelled) => lock_unless_cancelled(cancelled, &directory)?,
            None => directory.lock()?,
        }
        if is_still_at(&directory, staged) {
            return Ok(directory);
        }
    }
}

fn lock_unless_cancelled(cancelled: &AtomicBool, file: &File) -> io::Result<()> {
    while !cancelled.load(Ordering::SeqCst) {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_POLL_INTERVAL),
            locked => return Ok(locked?),
        }
    }
    Err(io::Error::other("cancelled while waiting for another process to compile the module"))
}

/// Deletes each staging or evicted directory in `cache` that no process has locked. Errors are
/// ignored, because the next call tries again.
pub(super) fn clear_abandoned(cache: &Path) {
    let paths = cache.read_dir().into_iter().flatten().flatten().map(|dir_entry| dir_entry.path());
    for staged in paths
        .filter(|path| path.extension().is_some_and(|extension| extension == STAGING_EXTENSION))
    {
        let locked = File::open(&staged).ok().filter(|directory| directory.try_lock().is_ok());
        if locked.as_ref().is_some_and(|directory| is_still_at(directory, &staged)) {
            let _ = remove(&staged);
        }
    }
}

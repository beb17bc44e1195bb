//! Writes, verifies, locks and evicts one cache entry.
//!
//! Removing an entry does not harm a task that has already mapped its code. Until then, the task
//! keeps a shared lock on the entry's directory. Evicting a locked entry only renames it out of the
//! cache, and the last process to unlock it deletes it.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::files::{is_still_at, none_if_missing, remove};
use super::staging::{STAGING_EXTENSION, clear_abandoned};

/// The name of the code file in an entry's directory.
pub const CODE_FILE: &str = "code";
/// The mode of a code file. It is world-readable because a task of any user maps it; the mode of
/// the cache's root keeps those users from reaching it by path. No WASI call creates a file with
/// this mode, so a guest cannot forge an entry.
const CODE_MODE: u32 = 0o555;

/// A cache entry whose code stays readable until this value is dropped, even if the entry is
/// evicted in the meantime.
#[derive(Debug)]
pub struct LockedEntry {
    directory: File,
    /// The entry's path in the cache. After an eviction the directory is no longer there.
    cache_path: PathBuf,
}

impl LockedEntry {
    pub(super) fn lock(directory: &Path, cache_path: &Path) -> io::Result<Self> {
        let directory = File::open(directory)?;
        directory.lock_shared()?;
        Ok(Self { directory, cache_path: cache_path.into() })
    }

    /// A path to the entry's directory that is valid in this process and in those forked from it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.directory.as_raw_fd()).into()
    }
}

impl Drop for LockedEntry {
    fn drop(&mut self) {
        // The unlock must come before the check. A process that evicts the entry after the check
        // then finds it unlocked, and deletes it itself.
        if self.directory.unlock().is_ok() && !is_still_at(&self.directory, &self.cache_path) {
            self.cache_path.parent().inspect(|cache| clear_abandoned(cache));
        }
    }
}

/// Writes `code` beneath `staged`, renames it atomically to `entry`, and returns the entry locked.
pub(super) fn store(code: &[u8], staged: &Path, entry: &Path) -> io::Result<LockedEntry> {
    // The entry is built in a subdirectory. If `staged` itself were renamed, a waiting process
    // would create it again.
    let directory = staged.join("entry");
    remove(&directory)?;
    fs::create_dir(&directory)?;
    let mut file = File::create(directory.join(CODE_FILE))?;
    file.write_all(code)?;
    file.set_permissions(Permissions::from_mode(CODE_MODE))?;
    file.set_modified(intact_mtime(code.len() as u64))?;
    fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
    file.sync_all()?;
    let locked = LockedEntry::lock(&directory, entry)?;
    fs::rename(directory, entry).map(|()| locked)
}

/// The modification time that marks a code file of `size` bytes as unmodified. Any write or
/// truncation sets the time to the present, which reveals the change without hashing the file.
fn intact_mtime(size: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(size % (1 << 30))
}

/// Whether the code file in `entry` still has the mode and modification time that [`store`] gave
/// it.
pub(super) fn is_intact(entry: &Path) -> bool {
    entry.join(CODE_FILE).symlink_metadata().is_ok_and(|code| {
        code.mode() == libc::S_IFREG | CODE_MODE
            && code.modified().is_ok_and(|time| time == intact_mtime(code.len()))
    })
}

/// Removes `entry` from the cache. If the entry is locked it is only renamed, so this neither waits
/// for its users nor takes their code away.
pub(super) fn evict(entry: &Path) -> io::Result<()> {
    let Some(directory) = none_if_missing(File::open(entry))? else { return remove(entry) };
    match directory.try_lock() {
        Ok(()) if is_still_at(&directory, entry) => return remove(entry),
        Ok(()) => return Ok(()),
        // This blocks only while another process is deleting the entry.
        Err(TryLockError::WouldBlock) => directory.lock_shared()?,
        Err(TryLockError::Error(error)) => return Err(error),
    }
    let evicted =
        entry.with_extension(format!("{}.{STAGING_EXTENSION}", directory.metadata()?.ino()));
    // If every other user has unlocked the entry by the time this is dropped, the drop deletes it.
    let locked = LockedEntry { directory, cache_path: entry.into() };
    match is_still_at(&locked.directory, entry).then(|| fs::rename(entry, evicted)) {
        // The failure does not matter if another process has evicted the entry in the meantime.
        Some(Err(error)) if is_still_at(&locked.directory, entry) => Err(error),
        _ => Ok(()),
    }
}

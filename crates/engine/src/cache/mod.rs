//! The on-disk cache of compiled code. Each entry is the file `ROOT/v1/COMPILER-SHA256/code`.
//!
//! An entry is native code that tasks execute without verification, so only the cache's owner may
//! write to the cache. An entry appears atomically and never changes. Each entry has its own
//! directory, which can be handed to a task without exposing the other entries. The directory's
//! modification time records when the entry was last used.
//!
//! This file has the lookup and eviction policy. `entry` writes, locks and removes single entries,
//! and `staging` makes sure that only one process compiles a module at a time.

mod entry;
mod files;
mod staging;

use std::cell::OnceCell;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
pub use entry::{CODE_FILE, LockedEntry};
use entry::{evict, is_intact, store};
use files::{none_if_missing, remove};
use staging::{STAGING_EXTENSION, clear_abandoned, lock_staging_directory};

use crate::address_space::MemoryLayout;
use crate::compiler::WasmCompiler;
#[allow(deprecated)]
pub use crate::deprecated::{CODE, HeldEntry};
pub use crate::digest::Digest;

const LAYOUT_VERSION: &str = "v1";
/// An entry's time of last use is updated at most this often.
const LAST_USE_RESOLUTION: Duration = Duration::from_secs(60);

/// A handle to the cache. It finds and adds entries for this build's compiler, and lists and evicts
/// those of any compiler.
#[derive(Debug)]
pub struct Cache {
    directory: PathBuf,
    compiler: WasmCompiler,
    max_size: u64,
    cancelled: Option<Arc<AtomicBool>>,
}

/// A description of one cache entry, which another build's compiler may have written.
#[derive(Debug, Clone)]
pub struct Entry {
    directory: PathBuf,
    /// The digest of the module that the entry was compiled from.
    pub digest: Digest,
    /// The size of the compiled code in bytes.
    pub size: u64,
    /// When a task last started from this entry.
    pub used: SystemTime,
    /// Whether this build would run the entry: its compiler wrote it, and it is unmodified.
    pub is_usable: bool,
}

impl Entry {
    /// Removes the entry from the cache. Tasks that are using it are not affected.
    pub fn remove(&self) -> io::Result<()> {
        evict(&self.directory)
    }
}

impl Cache {
    /// Creates the cache at `root` if it is missing, and checks that no other user can write to it.
    pub fn prepare(root: &Path) -> Result<()> {
        let created =
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(LAYOUT_VERSION));
        created.with_context(|| format!("cannot create the code cache {}", root.display()))?;
        for directory in [root, &root.join(LAYOUT_VERSION)] {
            let metadata = directory.metadata()?;
            ensure!(
                metadata.uid() == rustix::process::geteuid().as_raw()
                    && metadata.mode() & 0o022 == 0,
                "the code cache {} can be written by another user; remove it, and wasmlsm will create it again",
                directory.display()
            );
        }
        Ok(())
    }

    /// Opens the cache at `root`, which [`Self::prepare`] must have checked.
    pub fn open(root: &Path) -> Result<Self> {
        Self::open_for(root, MemoryLayout::default())
    }

    /// Does the same as [`Self::open`], to find and add the code for memories with `layout`.
    pub fn open_for(root: &Path, layout: MemoryLayout) -> Result<Self> {
        Ok(Self {
            directory: root.join(LAYOUT_VERSION),
            compiler: WasmCompiler::for_layout(layout)?,
            max_size: u64::MAX,
            cancelled: None,
        })
    }

    /// Limits the cache to `max_size` bytes. Adding an entry then evicts the least recently used
    /// entries until the new one fits.
    pub fn with_max_size(self, max_size: u64) -> Self {
        Self { max_size, ..self }
    }

    /// Makes a wait for another process's compilation fail as soon as `cancelled` is set.
    pub fn with_cancel_flag(self, cancelled: Arc<AtomicBool>) -> Self {
        Self { cancelled: Some(cancelled), ..self }
    }

    /// Does the same as [`Self::list`], but treats a cache that cannot be read as empty.
    pub fn entries(&self) -> Vec<Entry> {
        self.list().unwrap_or_default()
    }

    /// Lists every entry, the least recently used first.
    pub fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let compilers = MemoryLayout::ALL.into_iter().map(WasmCompiler::for_layout);
        let compilers = compilers.collect::<Result<Vec<_>>>().map_err(io::Error::other)?;
        for dir_entry in none_if_missing(self.directory.read_dir())?.into_iter().flatten() {
            let directory = dir_entry?.path();
            let name = directory.file_name().and_then(|name| name.to_str()?.split_once('-'));
            let is_of_this_build =
                name.is_some_and(|(key, _)| compilers.iter().any(|compiler| compiler.key() == key));
            let digest = name.and_then(|(_, hex)| Digest::from_oci(&format!("sha256:{hex}")));
            let Some(digest) = digest else { continue };
            let Some(metadata) = none_if_missing(directory.symlink_metadata())? else { continue };
            let size =
                none_if_missing(directory.join(CODE_FILE).metadata())?.map_or(0, |code| code.len());
            let is_usable = is_of_this_build && is_intact(&directory);
            entries.push(Entry { used: metadata.modified()?, directory, digest, size, is_usable });
        }
        entries.sort_by_key(|entry| entry.used);
        Ok(entries)
    }

    /// Removes the least recently used entries until at most `bytes` remain, and returns the
    /// removed entries.
    pub fn shrink_to(&self, bytes: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.list()?;
        let mut total: u64 = entries.iter().map(|entry| entry.size).sum();
        entries.retain(|entry| {
            let is_evicted = total > bytes;
            total -= entry.size;
            is_evicted
        });
        entries.iter().try_for_each(Entry::remove).map(|()| entries)
    }

    fn entry_path(&self, digest: &Digest) -> PathBuf {
        self.directory.join(format!("{}-{}", self.compiler.key(), digest.hex()))
    }

    /// Returns the directory of the entry for `digest`, if it exists and is unmodified, and marks
    /// the entry as used.
    ///
    /// Another process may evict the entry at any time. To run its code, use [`Self::find_locked`].
    pub fn find(&self, digest: &Digest) -> Option<PathBuf> {
        let entry = Some(self.entry_path(digest)).filter(|entry| is_intact(entry))?;
        let used = entry.metadata().and_then(|metadata| metadata.modified());
        if !used.is_ok_and(|used| used.elapsed().is_ok_and(|since| since < LAST_USE_RESOLUTION)) {
            // The error is ignored so that a read-only cache can still be used.
            let _ =
                File::open(&entry).and_then(|directory| directory.set_modified(SystemTime::now()));
        }
        Some(entry)
    }

    /// Finds and locks the entry for `digest`, if it exists, can be opened and is unmodified.
    pub fn find_locked(&self, digest: &Digest) -> Option<LockedEntry> {
        let path = self.find(digest)?;
        let locked = LockedEntry::lock(&path, &path).ok()?;
        // The entry may have been evicted between the lookup and the lock.
        is_intact(&locked.path()).then_some(locked)
    }

    /// Returns the directory of the entry for `digest`, and first adds the entry if it is missing.
    ///
    /// `compile` must return the code for exactly the bytes that have this digest. If several
    /// processes ask at once, one compiles and the others wait for it.
    pub fn get_or_compile<C: AsRef<[u8]>>(
        &self,
        digest: &Digest,
        compile: impl FnOnce() -> Result<C>,
    ) -> Result<PathBuf> {
        self.lock_or_compile(digest, compile).map(|_| self.entry_path(digest))
    }

    fn lock_or_compile<C: AsRef<[u8]>>(
        &self,
        digest: &Digest,
        compile: impl FnOnce() -> Result<C>,
    ) -> Result<LockedEntry> {
        let entry = self.entry_path(digest);
        let write_error = || {
            format!(
                "cannot write to the code cache {}; free some space there, or set another `dir` under `[cache]`",
                self.directory.display()
            )
        };
        self.clear_abandoned();
        let staged = entry.with_extension(STAGING_EXTENSION);
        let _staging_lock = self
            .evict_until_written(0, || lock_staging_directory(&staged, self.cancelled.as_deref()))
            .with_context(write_error)?;
        let result = match self.find_locked(digest) {
            Some(locked) => Ok(locked),
            None => compile().and_then(|code| {
                let (code, size) = (code.as_ref(), code.as_ref().len() as u64);
                // A damaged entry may be in the way of the new one.
                let stored =
                    evict(&entry).and_then(|()| self.shrink_to(self.max_size.saturating_sub(size)));
                stored
                    .and_then(|_| self.evict_until_written(size, || store(code, &staged, &entry)))
                    .with_context(write_error)
            }),
        };
        remove(&staged).with_context(write_error)?;
        result
    }

    /// Deletes the unfinished and evicted entries that processes left behind when they died.
    pub fn clear_abandoned(&self) {
        clear_abandoned(&self.directory);
    }

    /// Does the same as [`Self::get_or_compile`], and passes the entry's directory to `on_cached`.
    /// If the cache cannot store the code, passes the code and the reason to `on_uncached` instead.
    pub fn get_or_compile_with_fallback<T>(
        &self,
        digest: &Digest,
        compile: impl Fn() -> Result<Vec<u8>>,
        on_cached: impl FnOnce(&Path) -> Result<T>,
        on_uncached: impl FnOnce(&[u8], &anyhow::Error) -> Result<T>,
    ) -> Result<T> {
        self.lock_or_compile_with_fallback(
            digest,
            compile,
            |_locked| on_cached(&self.entry_path(digest)),
            on_uncached,
        )
    }

    /// Does the same as [`Self::get_or_compile_with_fallback`], but passes the locked entry to
    /// `on_cached`, which can keep it for as long as it needs the code.
    pub fn lock_or_compile_with_fallback<T>(
        &self,
        digest: &Digest,
        compile: impl Fn() -> Result<Vec<u8>>,
        on_cached: impl FnOnce(LockedEntry) -> Result<T>,
        on_uncached: impl FnOnce(&[u8], &anyhow::Error) -> Result<T>,
    ) -> Result<T> {
        let compiled = OnceCell::new();
        let code =
            || compiled.get_or_init(&compile).as_deref().map_err(|error| anyhow!("{error:#}"));
        match self.lock_or_compile(digest, code) {
            Ok(entry) => on_cached(entry),
            Err(reason) => on_uncached(code()?, &reason),
        }
    }

    /// Calls `write`, which needs about `bytes` of disk space. While the disk is full, evicts
    /// entries and tries again.
    fn evict_until_written<T>(
        &self,
        bytes: u64,
        write: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let error = match write() {
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                    ) =>
                {
                    error
                }
                other => return other,
            };
            let total: u64 = self.list()?.iter().map(|entry| entry.size).sum();
            if self.shrink_to(total.saturating_sub(bytes / 4 + 1))?.is_empty() {
                return Err(error);
            }
        }
    }
}

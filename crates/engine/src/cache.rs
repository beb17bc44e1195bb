//! Compiled code on disk: `ROOT/v1/COMPILER-SHA256/code`.
//!
//! An entry is native code, so only its owner may write to the cache. It appears whole or not at
//! all, and never changes. Each has a folder of its own, which can be handed over without the rest,
//! and whose time says when it was last used.
//!
//! Removing an entry does no harm to a task that has mapped it. Until then the task has a shared
//! lock on the entry's directory. A locked entry is only renamed out of the cache, and whoever
//! unlocks it last deletes it.

use std::cell::OnceCell;
use std::fmt;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest as _, Sha256};

use crate::WasmCompiler;

/// The file in an entry's folder.
pub const CODE: &str = "code";
const LAYOUT: &str = "v1";
/// The extension of an entry that is being made, or has been removed while it was held.
const STAGED: &str = "new";
/// A task of any user maps the code, and the cache's root keeps those users from finding it. No
/// WASI call makes a file with this mode.
const MODE: u32 = 0o555;
/// How finely the time of use is kept.
const USE_STEP: Duration = Duration::from_secs(60);
/// How often a caller that can be cancelled looks whether another's compile has ended.
const TURN_INTERVAL: Duration = Duration::from_millis(10);

/// The SHA-256 of a module's bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Digest(String);

impl Digest {
    /// The digest of all that `bytes` yields.
    pub fn of(bytes: impl Read) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        io::copy(&mut io::BufReader::with_capacity(1 << 16, bytes), &mut hasher)?;
        Ok(Self(format!("{:x}", hasher.finalize())))
    }

    /// The digest that an OCI descriptor gives, if it is a SHA-256.
    pub fn from_oci(digest: &str) -> Option<Self> {
        let hex = digest.strip_prefix("sha256:")?;
        (hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| Self(hex.into()))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

/// The entries that one compiler made.
#[derive(Debug)]
pub struct Cache {
    folder: PathBuf,
    compiler: WasmCompiler,
    max_size: u64,
    cancelled: Option<Arc<AtomicBool>>,
}

/// One entry, of any compiler.
#[derive(Debug, Clone)]
pub struct Entry {
    folder: PathBuf,
    /// That of its module.
    pub digest: Digest,
    /// In bytes.
    pub size: u64,
    /// When a task last started from it.
    pub used: SystemTime,
    /// Whether this build would run it.
    pub is_usable: bool,
}

impl Entry {
    /// Takes it out of the cache.
    pub fn remove(&self) -> io::Result<()> {
        evict(&self.folder)
    }
}

/// An entry whose code stays readable until this is dropped, even if the entry is removed meanwhile.
#[derive(Debug)]
pub struct HeldEntry {
    directory: File,
    in_cache: PathBuf,
}

impl HeldEntry {
    fn lock(directory: &Path, in_cache: &Path) -> io::Result<Self> {
        let directory = File::open(directory)?;
        directory.lock_shared()?;
        Ok(Self { directory, in_cache: in_cache.into() })
    }

    /// A path to its directory, which is valid in this process and in those forked from it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.directory.as_raw_fd()).into()
    }
}

impl Drop for HeldEntry {
    fn drop(&mut self) {
        // In this order, whoever removes the entry after the check finds it unlocked.
        if self.directory.unlock().is_ok() && !is_at(&self.directory, &self.in_cache) {
            self.in_cache.parent().inspect(|cache| clear_abandoned(cache));
        }
    }
}

impl Cache {
    /// Makes the cache at `root`, or checks that nobody else could have written to it.
    pub fn prepare(root: &Path) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(root.join(LAYOUT));
        made.with_context(|| format!("cannot make the code cache {}", root.display()))?;
        for folder in [root, &root.join(LAYOUT)] {
            let metadata = folder.metadata()?;
            ensure!(
                metadata.uid() == rustix::process::geteuid().as_raw()
                    && metadata.mode() & 0o022 == 0,
                "the code cache {} can be written by another user; remove it, and it is made anew",
                folder.display()
            );
        }
        Ok(())
    }

    /// The cache that [`Self::prepare`] has seen to.
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self {
            folder: root.join(LAYOUT),
            compiler: WasmCompiler::new()?,
            max_size: u64::MAX,
            cancelled: None,
        })
    }

    /// Has each new entry push out the least recently used, until all fit in `max_size` bytes.
    pub fn within(self, max_size: u64) -> Self {
        Self { max_size, ..self }
    }

    /// Has a wait for another process's compile fail once `cancelled` is set.
    pub fn cancelled_by(self, cancelled: Arc<AtomicBool>) -> Self {
        Self { cancelled: Some(cancelled), ..self }
    }

    /// The same as [`Self::list`], but a cache that cannot be read appears empty.
    pub fn entries(&self) -> Vec<Entry> {
        self.list().unwrap_or_default()
    }

    /// Every entry, the least recently used first.
    pub fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for found in unless_absent(self.folder.read_dir())?.into_iter().flatten() {
            let folder = found?.path();
            let name = folder.file_name().and_then(|name| name.to_str()?.split_once('-'));
            let digest = name.and_then(|(_, hex)| Digest::from_oci(&format!("sha256:{hex}")));
            let Some(digest) = digest else { continue };
            let Some(metadata) = unless_absent(folder.symlink_metadata())? else { continue };
            let size = unless_absent(folder.join(CODE).metadata())?.map_or(0, |code| code.len());
            let is_usable = folder == self.entry(&digest) && is_sealed(&folder);
            entries.push(Entry { used: metadata.modified()?, folder, digest, size, is_usable });
        }
        entries.sort_by_key(|entry| entry.used);
        Ok(entries)
    }

    /// Removes the least recently used entries until at most `bytes` are left, and returns them.
    pub fn shrink_to(&self, bytes: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.list()?;
        let mut total: u64 = entries.iter().map(|entry| entry.size).sum();
        entries.retain(|entry| {
            let goes = total > bytes;
            total -= entry.size;
            goes
        });
        entries.iter().try_for_each(Entry::remove).map(|()| entries)
    }

    fn entry(&self, digest: &Digest) -> PathBuf {
        self.folder.join(format!("{}-{}", self.compiler.key(), digest.0))
    }

    /// The folder of the entry for `digest`, if there is one and it is as it was written.
    /// Another process may remove it at any time; to run it, use [`Self::hold`].
    pub fn find(&self, digest: &Digest) -> Option<PathBuf> {
        let entry = Some(self.entry(digest)).filter(|entry| is_sealed(entry))?;
        let used = entry.metadata().and_then(|own| own.modified());
        if !used.is_ok_and(|used| used.elapsed().is_ok_and(|since| since < USE_STEP)) {
            // A cache that is read-only still serves.
            let _ = File::open(&entry).and_then(|folder| folder.set_modified(SystemTime::now()));
        }
        Some(entry)
    }

    /// The entry for `digest`, if there is one that can be opened and is as it was written.
    pub fn hold(&self, digest: &Digest) -> Option<HeldEntry> {
        let path = self.find(digest)?;
        let held = HeldEntry::lock(&path, &path).ok()?;
        // It may have been removed before it was locked.
        is_sealed(&held.path()).then_some(held)
    }

    /// The folder of the entry for `digest`. If there is none, `compile` must give the code for the
    /// very bytes that have this digest. Of many callers at once, one compiles and the rest wait.
    pub fn fill<C: AsRef<[u8]>>(
        &self,
        digest: &Digest,
        compile: impl FnOnce() -> Result<C>,
    ) -> Result<PathBuf> {
        self.fill_and_hold(digest, compile).map(|_| self.entry(digest))
    }

    fn fill_and_hold<C: AsRef<[u8]>>(
        &self,
        digest: &Digest,
        compile: impl FnOnce() -> Result<C>,
    ) -> Result<HeldEntry> {
        let entry = self.entry(digest);
        let failed = || {
            format!(
                "cannot write to the code cache {}; make room there, or name another `dir` under `[cache]`",
                self.folder.display()
            )
        };
        self.clear_abandoned();
        let staged = entry.with_extension(STAGED);
        let _turn = self
            .making_room(0, || take_turn(&staged, self.cancelled.as_deref()))
            .with_context(failed)?;
        let result = match self.hold(digest) {
            Some(held) => Ok(held),
            None => compile().and_then(|code| {
                let (code, size) = (code.as_ref(), code.as_ref().len() as u64);
                let stored =
                    evict(&entry).and_then(|()| self.shrink_to(self.max_size.saturating_sub(size)));
                stored
                    .and_then(|_| self.making_room(size, || store(code, &staged, &entry)))
                    .with_context(failed)
            }),
        };
        remove(&staged).with_context(failed)?;
        result
    }

    /// Removes the unfinished entries of processes that have died.
    pub fn clear_abandoned(&self) {
        clear_abandoned(&self.folder);
    }

    /// As [`Self::fill`], but if the cache cannot take the code, `elsewhere` gets it and the reason.
    pub fn fill_or<T>(
        &self,
        digest: &Digest,
        compile: impl Fn() -> Result<Vec<u8>>,
        found: impl FnOnce(&Path) -> Result<T>,
        elsewhere: impl FnOnce(&[u8], &anyhow::Error) -> Result<T>,
    ) -> Result<T> {
        self.hold_or(digest, compile, |_held| found(&self.entry(digest)), elsewhere)
    }

    /// The same as [`Self::fill_or`], but `found` can keep the entry for as long as it needs to.
    pub fn hold_or<T>(
        &self,
        digest: &Digest,
        compile: impl Fn() -> Result<Vec<u8>>,
        found: impl FnOnce(HeldEntry) -> Result<T>,
        elsewhere: impl FnOnce(&[u8], &anyhow::Error) -> Result<T>,
    ) -> Result<T> {
        let compiled = OnceCell::new();
        let code =
            || compiled.get_or_init(&compile).as_deref().map_err(|error| anyhow!("{error:#}"));
        match self.fill_and_hold(digest, code) {
            Ok(entry) => found(entry),
            Err(why) => elsewhere(code()?, &why),
        }
    }

    /// Tries `write`, which takes about `bytes`, and again with fewer entries while the disk is full.
    fn making_room<T>(&self, bytes: u64, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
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

/// The time that a code file of `size` bytes is given. Any write or truncation gives it another.
fn seal(size: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(size % (1 << 30))
}

fn is_sealed(entry: &Path) -> bool {
    entry.join(CODE).symlink_metadata().is_ok_and(|code| {
        code.mode() == libc::S_IFREG | MODE
            && code.modified().is_ok_and(|time| time == seal(code.len()))
    })
}

/// Turns the errors that mean that there is no such file into `None`.
fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Deletes what is not an entry and is locked by nobody. What stays is tried again by the next call.
fn clear_abandoned(cache: &Path) {
    let all = cache.read_dir().into_iter().flatten().flatten().map(|found| found.path());
    for staged in all.filter(|path| path.extension().is_some_and(|extension| extension == STAGED)) {
        let turn = File::open(&staged).ok().filter(|folder| folder.try_lock().is_ok());
        if turn.as_ref().is_some_and(|folder| is_at(folder, &staged)) {
            let _ = remove(&staged);
        }
    }
}

/// Takes `entry` out of the cache, without waiting for those who hold it or taking their code.
fn evict(entry: &Path) -> io::Result<()> {
    let Some(directory) = unless_absent(File::open(entry))? else { return remove(entry) };
    match directory.try_lock() {
        Ok(()) if is_at(&directory, entry) => return remove(entry),
        Ok(()) => return Ok(()),
        // This waits only for another process that is deleting it.
        Err(TryLockError::WouldBlock) => directory.lock_shared()?,
        Err(TryLockError::Error(error)) => return Err(error),
    }
    let evicted = entry.with_extension(format!("{}.{STAGED}", directory.metadata()?.ino()));
    // If its holders are done by then, dropping this deletes it.
    let held = HeldEntry { directory, in_cache: entry.into() };
    match is_at(&held.directory, entry).then(|| fs::rename(entry, evicted)) {
        // A failure does not matter if another process has evicted it meanwhile.
        Some(Err(error)) if is_at(&held.directory, entry) => Err(error),
        _ => Ok(()),
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => fs::remove_file(folder),
        other => other,
    }
}

/// Makes and locks the folder `staged`. Whoever has it renames or removes it before letting go.
fn take_turn(staged: &Path, cancelled: Option<&AtomicBool>) -> io::Result<File> {
    loop {
        match DirBuilder::new().recursive(true).mode(0o700).create(staged) {
            // It was another process's, which removed it before it was seen to be a directory.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !staged.is_symlink() => {}
            made => made?,
        }
        let folder = match File::open(staged) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            folder => folder?,
        };
        match cancelled {
            Some(cancelled) => lock_unless(cancelled, &folder)?,
            None => folder.lock()?,
        }
        if is_at(&folder, staged) {
            return Ok(folder);
        }
    }
}

fn lock_unless(cancelled: &AtomicBool, file: &File) -> io::Result<()> {
    while !cancelled.load(Ordering::SeqCst) {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(TURN_INTERVAL),
            locked => return Ok(locked?),
        }
    }
    Err(io::Error::other("the wait for another compile was cancelled"))
}

fn is_at(folder: &File, path: &Path) -> bool {
    path.metadata().is_ok_and(|now| folder.metadata().is_ok_and(|own| own.ino() == now.ino()))
}

fn store(code: &[u8], staged: &Path, entry: &Path) -> io::Result<HeldEntry> {
    // Whoever waits meanwhile would make `staged` again, so the entry is a folder within it.
    let folder = staged.join("entry");
    remove(&folder)?;
    fs::create_dir(&folder)?;
    let mut file = File::create(folder.join(CODE))?;
    file.write_all(code)?;
    file.set_permissions(Permissions::from_mode(MODE))?;
    file.set_modified(seal(code.len() as u64))?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    file.sync_all()?;
    let held = HeldEntry::lock(&folder, entry)?;
    fs::rename(folder, entry).map(|()| held)
}

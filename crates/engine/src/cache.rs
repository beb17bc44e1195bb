//! Compiled code on disk: `ROOT/v1/COMPILER-SHA256/code`.
//!
//! An entry is native code, so only its owner may write to the cache. It appears whole or not at
//! all, and never changes. Each has a folder of its own, which can be handed over without the rest,
//! and whose time says when it was last used. Removing an entry does no harm to a task that runs it.

use std::cell::OnceCell;
use std::fmt;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest as _, Sha256};

use crate::WasmCompiler;

/// The file in an entry's folder.
pub const CODE: &str = "code";
const LAYOUT: &str = "v1";
/// The extension of an entry that is being made.
const STAGED: &str = "new";
/// A task of any user maps the code, and the cache's root keeps those users from finding it. No
/// WASI call makes a file with this mode.
const MODE: u32 = 0o555;
/// How finely the time of use is kept.
const USE_STEP: Duration = Duration::from_secs(60);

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
        remove(&self.folder)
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
        Ok(Self { folder: root.join(LAYOUT), compiler: WasmCompiler::new()?, max_size: u64::MAX })
    }

    /// Has each new entry push out the least recently used, until all fit in `max_size` bytes.
    pub fn within(self, max_size: u64) -> Self {
        Self { max_size, ..self }
    }

    /// Every entry, the least recently used first.
    pub fn entries(&self) -> Vec<Entry> {
        let describe = |folder: PathBuf| {
            let digest = Digest::from_oci(&format!(
                "sha256:{}",
                folder.file_name()?.to_str()?.split_once('-')?.1
            ))?;
            let size = folder.join(CODE).metadata().map_or(0, |code| code.len());
            let is_usable = folder == self.entry(&digest) && is_sealed(&folder);
            Some(Entry {
                used: folder.metadata().ok()?.modified().ok()?,
                folder,
                digest,
                size,
                is_usable,
            })
        };
        let folders = self.folder.read_dir().into_iter().flatten().flatten();
        let mut entries: Vec<_> = folders.filter_map(|entry| describe(entry.path())).collect();
        entries.sort_by_key(|entry| entry.used);
        entries
    }

    /// Removes the least recently used entries until at most `bytes` are left, and returns them.
    pub fn shrink_to(&self, bytes: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.entries();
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
    pub fn find(&self, digest: &Digest) -> Option<PathBuf> {
        let entry = Some(self.entry(digest)).filter(|entry| is_sealed(entry))?;
        let used = entry.metadata().and_then(|own| own.modified());
        if !used.is_ok_and(|used| used.elapsed().is_ok_and(|since| since < USE_STEP)) {
            // A cache that is read-only still serves.
            let _ = File::open(&entry).and_then(|folder| folder.set_modified(SystemTime::now()));
        }
        Some(entry)
    }

    /// The folder of the entry for `digest`. If there is none, `compile` must give the code for the
    /// very bytes that have this digest. Of many callers at once, one compiles and the rest wait.
    pub fn fill<C: AsRef<[u8]>>(
        &self,
        digest: &Digest,
        compile: impl FnOnce() -> Result<C>,
    ) -> Result<PathBuf> {
        let entry = self.entry(digest);
        let failed = || {
            format!(
                "cannot write to the code cache {}; make room there, or name another `dir` under `[cache]`",
                self.folder.display()
            )
        };
        self.clear_abandoned();
        let staged = entry.with_extension(STAGED);
        let _turn = self.making_room(0, || take_turn(&staged)).with_context(failed)?;
        let result = match self.find(digest) {
            Some(_) => Ok(()),
            None => compile().and_then(|code| {
                let (code, size) = (code.as_ref(), code.as_ref().len() as u64);
                let stored = remove(&entry)
                    .and_then(|()| self.shrink_to(self.max_size.saturating_sub(size)));
                stored
                    .and_then(|_| self.making_room(size, || store(code, &staged, &entry)))
                    .with_context(failed)
            }),
        };
        if staged.exists() {
            fs::remove_dir_all(&staged).with_context(failed)?;
        }
        result.map(|()| entry)
    }

    /// Removes the unfinished entries of processes that have died.
    pub fn clear_abandoned(&self) {
        let all = self.folder.read_dir().into_iter().flatten().flatten().map(|own| own.path());
        for staged in all.filter(|path| path.extension().is_some_and(|own| own == STAGED)) {
            let turn = File::open(&staged).ok().filter(|folder| folder.try_lock().is_ok());
            if turn.as_ref().is_some_and(|folder| is_at(folder, &staged)) {
                let _ = remove(&staged);
            }
        }
    }

    /// As [`Self::fill`], but if the cache cannot take the code, `elsewhere` gets it and the reason.
    pub fn fill_or<T>(
        &self,
        digest: &Digest,
        compile: impl Fn() -> Result<Vec<u8>>,
        found: impl FnOnce(&Path) -> Result<T>,
        elsewhere: impl FnOnce(&[u8], &anyhow::Error) -> Result<T>,
    ) -> Result<T> {
        let compiled = OnceCell::new();
        let code =
            || compiled.get_or_init(&compile).as_deref().map_err(|error| anyhow!("{error:#}"));
        match self.fill(digest, code) {
            Ok(entry) => found(&entry),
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
            let total: u64 = self.entries().iter().map(|entry| entry.size).sum();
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

fn remove(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => fs::remove_file(folder),
        other => other,
    }
}

/// Makes and locks the folder `staged`. Whoever has it renames or removes it before letting go.
fn take_turn(staged: &Path) -> io::Result<File> {
    loop {
        DirBuilder::new().recursive(true).mode(0o700).create(staged)?;
        let folder = match File::open(staged) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            folder => folder?,
        };
        folder.lock()?;
        if is_at(&folder, staged) {
            return Ok(folder);
        }
    }
}

fn is_at(folder: &File, path: &Path) -> bool {
    path.metadata().is_ok_and(|now| folder.metadata().is_ok_and(|own| own.ino() == now.ino()))
}

fn store(code: &[u8], staged: &Path, entry: &Path) -> io::Result<()> {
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
    fs::rename(folder, entry)
}

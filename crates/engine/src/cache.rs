//! Compiled code on disk: `ROOT/v1/COMPILER-SHA256/code`.
//!
//! An entry is native code, so only its owner may write to the cache. It appears whole or not at
//! all, and never changes. Each has a folder of its own, which can be handed over without the rest.

use std::fmt;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest as _, Sha256};

use crate::WasmCompiler;

/// The file in an entry's folder.
pub const CODE: &str = "code";
const LAYOUT: &str = "v1";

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
        Ok(Self { folder: root.join(LAYOUT), compiler: WasmCompiler::new()? })
    }

    fn entry(&self, digest: &Digest) -> PathBuf {
        self.folder.join(format!("{}-{}", self.compiler.key(), digest.0))
    }

    /// The folder of the entry for `digest`, if there is one.
    pub fn find(&self, digest: &Digest) -> Option<PathBuf> {
        Some(self.entry(digest)).filter(|entry| entry.join(CODE).exists())
    }

    /// The folder of the entry for `digest`. If there is none, `compile` must give the code for the
    /// very bytes that have this digest. Of many callers at once, one compiles and the rest wait.
    pub fn fill(
        &self,
        digest: &Digest,
        compile: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<PathBuf> {
        let entry = self.entry(digest);
        let failed = || format!("cannot write to the code cache {}", self.folder.display());
        let staged = entry.with_extension("new");
        let _turn = take_turn(&staged).with_context(failed)?;
        let result = match self.find(digest) {
            Some(_) => Ok(()),
            None => compile().and_then(|code| store(&code, &staged, &entry).with_context(failed)),
        };
        if staged.exists() {
            fs::remove_dir_all(&staged).with_context(failed)?;
        }
        result.map(|()| entry)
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
        if staged
            .metadata()
            .is_ok_and(|now| folder.metadata().is_ok_and(|own| own.ino() == now.ino()))
        {
            return Ok(folder);
        }
    }
}

fn store(code: &[u8], staged: &Path, entry: &Path) -> io::Result<()> {
    // Whoever waits meanwhile would make `staged` again, so the entry is a folder within it.
    let folder = staged.join("entry");
    fs::create_dir_all(&folder)?;
    let mut file = File::create(folder.join(CODE))?;
    file.write_all(code)?;
    // A task of any user maps it. The cache's root keeps those users from finding it.
    file.set_permissions(Permissions::from_mode(0o644))?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    file.sync_all()?;
    fs::rename(folder, entry)
}

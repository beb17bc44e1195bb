//! Resolves a WASI path to the file that the kernel will resolve it to.
//!
//! The gate decides on the result. A path that cannot be resolved here never reaches Wasmtime.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use wasmlsm_longpath::MAX_PATH;
use wasmlsm_policy::FileKind;

/// Linux gives up after this many symlinks too.
const MAX_SYMLINKS: usize = 40;
/// How long a folder is taken to be where it was found: about as long as a process may wait for a
/// processor between a verdict and its call.
const TRUSTED_FOR: Duration = Duration::from_millis(10);

/// A place in a directory that exists.
#[derive(Debug)]
pub(super) struct Target {
    /// It has no symlink in it, except as its last name if that was not to be followed.
    pub path: PathBuf,
    /// `None` if nothing is there yet.
    pub kind: Option<FileKind>,
}

/// Why a path has no target.
#[derive(Debug)]
pub(super) enum ResolveError {
    /// It goes through this symlink, whose target is absolute.
    AbsoluteSymlink(PathBuf),
    /// Any other cause, as the error that the guest gets.
    Os(Errno),
}

impl From<Errno> for ResolveError {
    fn from(errno: Errno) -> Self {
        Self::Os(errno)
    }
}

fn kind_of(path: &Path) -> Result<Option<FileKind>, Errno> {
    match wasmlsm_longpath::lstat(path) {
        Ok(status) => Ok(Some(FileKind::from_mode(status.st_mode))),
        Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno),
    }
}

/// The folders that have just been found to have no link in their path. With these, a file takes one
/// system call to find, however deep it is.
#[derive(Debug, Default)]
pub(super) struct Recent {
    folders: HashSet<OsString>,
    since: Option<Instant>,
}

impl Recent {
    /// For when the guest has moved or removed something.
    pub fn forget(&mut self) {
        self.folders.clear();
    }

    /// As [`locate`].
    pub fn locate(
        &mut self,
        base: &Path,
        name: &str,
        follow: bool,
    ) -> Result<Target, ResolveError> {
        if name.split('/').any(|step| matches!(step, "" | "." | "..")) {
            return locate(base, name, follow);
        }
        let now = Instant::now();
        if self.since.is_none_or(|since| now - since > TRUSTED_FOR) {
            self.since = Some(now);
            self.forget();
        }
        let path = base.join(name);
        let folder = path.parent().unwrap_or(base).as_os_str();
        if self.folders.contains(folder) {
            let kind = kind_of(&path)?;
            if !follow || kind != Some(FileKind::Symlink) {
                return Ok(Target { path, kind });
            }
        }
        let target = locate(base, name, follow)?;
        if target.path == path {
            self.folders.insert(folder.into());
        }
        Ok(target)
    }
}

/// Where `name` leads from the directory `base`, by the rules of `openat2` with `RESOLVE_BENEATH`.
///
/// `follow` is about a symlink at the very end. One with a slash after it is always followed.
pub(super) fn locate(base: &Path, name: &str, follow: bool) -> Result<Target, ResolveError> {
    // Wasmtime answers `EPERM` to a path that leaves its directory.
    let leaves_base = Errno::PERM;
    match name {
        "" => return Err(Errno::NOENT.into()),
        _ if name.starts_with('/') => return Err(leaves_base.into()),
        _ if name.len() > MAX_PATH => return Err(Errno::NAMETOOLONG.into()),
        _ => {}
    }
    let last_first = |path: &OsStr| {
        let steps = path.as_bytes().rsplit(|byte| *byte == b'/');
        Vec::from_iter(steps.map(|step| OsStr::from_bytes(step).to_owned()))
    };
    let (mut pending, mut symlinks) = (last_first(name.as_ref()), 0);
    let (mut path, mut kind) = (base.to_owned(), Some(FileKind::Dir));
    while let Some(step) = pending.pop() {
        if kind.ok_or(Errno::NOENT)? != FileKind::Dir {
            return Err(Errno::NOTDIR.into());
        }
        match step.as_bytes() {
            b"" | b"." => {}
            b".." if path == base => return Err(leaves_base.into()),
            b".." => drop(path.pop()),
            _ => {
                path.push(step);
                kind = kind_of(&path)?;
            }
        }
        if kind == Some(FileKind::Symlink) && (follow || !pending.is_empty()) {
            symlinks += 1;
            if symlinks > MAX_SYMLINKS {
                return Err(Errno::LOOP.into());
            }
            let target = wasmlsm_longpath::read_link(&path)?;
            if target.is_absolute() {
                return Err(ResolveError::AbsoluteSymlink(path));
            }
            pending.extend(last_first(target.as_os_str()));
            path.pop();
            kind = Some(FileKind::Dir);
        }
    }
    Ok(Target { path, kind })
}

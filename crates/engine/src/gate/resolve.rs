//! Resolves a WASI path to the file that the kernel will resolve it to.
//!
//! The gate decides on the resolved path, so neither a symlink nor `..` can carry a call past a
//! rule. A call whose path cannot be resolved here never reaches Wasmtime.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use wasmlsm_longpath::MAX_PATH;
use wasmlsm_policy::FileKind;

use super::standard_streams::StandardStream;

/// The most symlinks that one path may go through. Linux has the same limit.
pub(super) const MAX_SYMLINKS: usize = 40;
/// How long a directory stays in the [`DirectoryCache`]. A process can wait about this long for a
/// CPU between a decision and its call, so the cache does not add a longer race than already
/// exists.
const DIRECTORY_CACHE_TTL: Duration = Duration::from_millis(10);

/// A resolved path. Its parent directory exists, but the file itself may not.
#[derive(Debug)]
pub(super) struct ResolvedPath {
    /// An absolute path without symlinks, except in the last component if that was not to be
    /// followed.
    pub path: PathBuf,
    /// The kind of file at `path`, or `None` if there is no such file.
    pub kind: Option<FileKind>,
    /// Set if the path names one of the guest's own streams. `path` is then that stream's symlink
    /// in `/dev`.
    pub stream: Option<StandardStream>,
}

/// The reason why a path cannot be resolved.
#[derive(Debug)]
pub(super) enum ResolveError {
    /// The path leaves the directory at which it starts, so Wasmtime would refuse it.
    LeavesBase {
        /// The unresolved part of the path. It is absolute, or starts with the `..` that leads out.
        rest: OsString,
        /// The last symlink that was followed on the way.
        symlink: Option<PathBuf>,
    },
    /// Any other failure, with the errno that the guest gets.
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

/// The directories whose paths were recently found to contain no symlink. A file in one of them is
/// resolved with a single system call, however deep it is.
#[derive(Debug, Default)]
pub(super) struct DirectoryCache {
    directories: HashSet<OsString>,
    /// When the cache last expired.
    cleared_at: Option<Instant>,
}

impl DirectoryCache {
    /// Empties the cache. This must be called after the guest has renamed or removed anything.
    pub fn clear(&mut self) {
        self.directories.clear();
    }

    /// Does the same as [`resolve`], but skips the walk if the parent directory is cached.
    pub fn resolve(
        &mut self,
        base: &Path,
        name: &str,
        follow: bool,
    ) -> Result<ResolvedPath, ResolveError> {
        if name.split('/').any(|component| matches!(component, "" | "." | "..")) {
            return resolve(base, name, follow);
        }
        let now = Instant::now();
        if self.cleared_at.is_none_or(|cleared_at| now - cleared_at > DIRECTORY_CACHE_TTL) {
            self.cleared_at = Some(now);
            self.clear();
        }
        let path = base.join(name);
        let directory = path.parent().unwrap_or(base).as_os_str();
        if self.directories.contains(directory) {
            let kind = kind_of(&path)?;
            if !follow || kind != Some(FileKind::Symlink) {
                return Ok(ResolvedPath { path, kind, stream: None });
            }
        }
        let resolved = resolve(base, name, follow)?;
        if resolved.path == path {
            self.directories.insert(directory.into());
        }
        Ok(resolved)
    }
}

/// Resolves `name` beneath the directory `base`, by the rules of `openat2` with `RESOLVE_BENEATH`.
///
/// `follow` says whether a symlink in the last component is followed. A symlink with a slash after
/// it is always followed.
pub(super) fn resolve(base: &Path, name: &str, follow: bool) -> Result<ResolvedPath, ResolveError> {
    match name {
        "" => return Err(Errno::NOENT.into()),
        // This is Wasmtime's error for an absolute path.
        _ if name.starts_with('/') => return Err(Errno::PERM.into()),
        _ if name.len() > MAX_PATH => return Err(Errno::NAMETOOLONG.into()),
        _ => {}
    }
    let reversed_components = |path: &OsStr| {
        let components = path.as_bytes().rsplit(|byte| *byte == b'/');
        Vec::from_iter(components.map(|component| OsStr::from_bytes(component).to_owned()))
    };
    let (mut pending, mut symlinks) = (reversed_components(name.as_ref()), 0);
    let (mut path, mut kind) = (base.to_owned(), Some(FileKind::Dir));
    let mut symlink = None;
    while let Some(component) = pending.pop() {
        if kind.ok_or(Errno::NOENT)? != FileKind::Dir {
            return Err(Errno::NOTDIR.into());
        }
        if follow && let Some(stream) = standard_stream(&path, &component, &pending) {
            let path = stream.path().into();
            return Ok(ResolvedPath { path, kind: Some(FileKind::Fifo), stream: Some(stream) });
        }
        match component.as_bytes() {
            b"" | b"." => {}
            b".." if path == base => {
                return Err(ResolveError::LeavesBase { rest: join(component, &pending), symlink });
            }
            b".." => drop(path.pop()),
            _ => {
                path.push(component);
                kind = kind_of(&path)?;
            }
        }
        if kind == Some(FileKind::Symlink) && (follow || !pending.is_empty()) {
            symlinks += 1;
            if symlinks > MAX_SYMLINKS {
                return Err(Errno::LOOP.into());
            }
            let target = wasmlsm_longpath::read_link(&path)?;
            symlink = Some(path.clone());
            if target.is_absolute() {
                let rest = join(target.into(), &pending);
                return Err(ResolveError::LeavesBase { rest, symlink });
            }
            pending.extend(reversed_components(target.as_os_str()));
            path.pop();
            kind = Some(FileKind::Dir);
        }
    }
    Ok(ResolvedPath { path, kind, stream: None })
}

/// Appends the `pending` components, which are in reverse order, to `path`.
fn join(mut path: OsString, pending: &[OsString]) -> OsString {
    for component in pending.iter().rev() {
        path.extend([OsStr::new("/"), component]);
    }
    path
}

/// The stream that a path names, if it continues from `directory` with `next` and then `pending`.
fn standard_stream(directory: &Path, next: &OsStr, pending: &[OsString]) -> Option<StandardStream> {
    let may_be_stream = matches!(directory.as_os_str().as_bytes(), b"/dev" | b"/proc")
        && pending.len() <= 2
        && pending.first().is_none_or(|last| !last.is_empty() && last != ".");
    may_be_stream
        .then(|| join(directory.join(next).into(), pending))
        .and_then(|path| StandardStream::named_by(path.as_ref()))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_directory_cache_never_hides_a_symlink_once_it_is_cleared_or_expired() {
        let invalidations: [fn(&mut DirectoryCache); 2] =
            [DirectoryCache::clear, |_| std::thread::sleep(2 * DIRECTORY_CACHE_TTL)];
        for invalidate in invalidations {
            let directory = tempfile::tempdir().unwrap();
            let (base, mut cache) = (directory.path(), DirectoryCache::default());
            fs::create_dir(base.join("a")).unwrap();
            symlink("file", base.join("a/symlink")).unwrap();
            // The first path caches `a`. A symlink inside a cached directory is still followed.
            for name in ["a/file", "a/symlink"] {
                assert_eq!(cache.resolve(base, name, true).unwrap().path, base.join("a/file"));
            }

            fs::rename(base.join("a"), base.join("b")).unwrap();
            symlink("b", base.join("a")).unwrap();
            invalidate(&mut cache);
            // The second round shows that the first did not cache a path with a symlink in it.
            for _ in 0..2 {
                assert_eq!(cache.resolve(base, "a/file", true).unwrap().path, base.join("b/file"));
            }
        }
    }
}

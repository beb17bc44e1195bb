//! Resolves a WASI path to the file that the kernel will resolve it to.
//!
//! The gate decides on the resolved path, so neither a symlink nor `..` can carry a call past a
//! rule. A call whose path cannot be resolved here never reaches Wasmtime.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use wasmlsm_longpath::MAX_PATH;
use wasmlsm_policy::FileKind;

use super::standard_streams::StandardStream;

/// The most symlinks that one path may go through. Linux has the same limit.
pub(super) const MAX_SYMLINKS: usize = 40;
/// The system calls that [`resolve_plain`] makes. The full walk makes one for each component.
const PLAIN_CALLS: usize = 3;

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
    /// A directory on the way is missing or cannot be searched.
    Unreachable {
        /// The errno that the guest gets.
        errno: Errno,
        /// The path, resolved as far as possible.
        path: PathBuf,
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

/// Whether `name` is a relative path that has only names in it, and no `.`, `..` or extra slash.
pub(super) fn is_plain(name: &str) -> bool {
    name.split('/').all(|component| !matches!(component, "" | "." | ".."))
}

/// Opens the directory at the absolute `path`, unless a symlink is on the way. This also fails where
/// seccomp refuses `openat2`, as our filter does before Landlock ABI 3.
pub(super) fn open_without_symlinks(path: &Path) -> Result<OwnedFd, Errno> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Resolves a deep path that has no symlink to follow, with three system calls whatever its depth.
fn resolve_plain(base: &Path, name: &str, follow: bool) -> Option<ResolvedPath> {
    if name.split('/').count() <= PLAIN_CALLS || !is_plain(name) {
        return None;
    }
    let path = base.join(name);
    open_without_symlinks(path.parent()?).ok()?;
    let kind = kind_of(&path).ok().filter(|kind| !follow || *kind != Some(FileKind::Symlink))?;
    Some(ResolvedPath { path, kind, stream: None })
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
    if let Some(resolved) = resolve_plain(base, name, follow) {
        return Ok(resolved);
    }
    let reversed_components = |path: &OsStr| {
        let components = path.as_bytes().rsplit(|byte| *byte == b'/');
        Vec::from_iter(components.map(|component| OsStr::from_bytes(component).to_owned()))
    };
    let (mut pending, mut symlinks) = (reversed_components(name.as_ref()), 0);
    let (mut path, mut kind) = (base.to_owned(), Some(FileKind::Dir));
    let mut symlink = None;
    while let Some(component) = pending.pop() {
        let unreachable = |errno, path: PathBuf, pending: &[OsString]| ResolveError::Unreachable {
            errno,
            path: join(path.into(), pending).into(),
        };
        match kind {
            Some(FileKind::Dir) => {}
            Some(_) => return Err(Errno::NOTDIR.into()),
            None => return Err(unreachable(Errno::NOENT, path.join(component), &pending)),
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
                kind =
                    kind_of(&path).map_err(|errno| unreachable(errno, path.clone(), &pending))?;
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
    fn a_directory_that_has_become_a_symlink_is_noticed_at_once_at_any_depth() {
        for below in ["", "x/", "x/y/z/"] {
            let directory = tempfile::tempdir().unwrap();
            let base = directory.path();
            let resolved =
                |name: &str| resolve(base, &format!("a/{below}{name}"), true).unwrap().path;
            fs::create_dir_all(base.join("a").join(below)).unwrap();
            symlink("file", base.join(format!("a/{below}symlink"))).unwrap();
            for name in ["file", "symlink"] {
                assert_eq!(resolved(name), base.join(format!("a/{below}file")));
            }

            fs::rename(base.join("a"), base.join("b")).unwrap();
            symlink("b", base.join("a")).unwrap();
            assert_eq!(resolved("file"), base.join(format!("b/{below}file")));
        }
    }
}

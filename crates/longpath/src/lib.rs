//! System calls on paths that are longer than the kernel's `PATH_MAX`.
//!
//! The kernel limits the path that one call takes, but not how deep a directory is. A task can
//! therefore make files that no single call can name, and they must still be checked and reviewed.

#![forbid(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

/// The longest path that wasmlsm follows, in bytes. A longer one gives `ENAMETOOLONG`.
pub const MAX_PATH: usize = 16_384;

/// The size of the kernel's buffer for a path, which includes the terminating zero.
const PATH_MAX: usize = 4096;

/// Calls `call` with a directory and a path that the kernel accepts, which together name `path`.
///
/// The directories on the way are opened with `resolve`. A relative `path` starts at `start`.
pub fn at<T>(
    start: BorrowedFd<'_>,
    path: &Path,
    resolve: ResolveFlags,
    call: impl FnOnce(BorrowedFd<'_>, &Path) -> Result<T>,
) -> Result<T> {
    let mut rest = path.as_os_str().as_bytes();
    if rest.len() > MAX_PATH {
        return Err(Errno::NAMETOOLONG);
    }
    let mut directory: Option<OwnedFd> = None;
    while rest.len() >= PATH_MAX {
        let slash = rest[..PATH_MAX - 1].iter().rposition(|byte| *byte == b'/');
        let (head, tail) = rest.split_at(slash.ok_or(Errno::NAMETOOLONG)? + 1);
        let from = directory.as_ref().map_or(start, AsFd::as_fd);
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        // On old kernels a guest's seccomp filter hides `openat2`, whose flags it cannot read.
        directory = Some(match resolve.is_empty() {
            true => rustix::fs::openat(from, head, flags, Mode::empty())?,
            false => rustix::fs::openat2(from, head, flags, Mode::empty(), resolve)?,
        });
        // With a leading slash, the rest would start again at the root.
        rest = tail.iter().position(|byte| *byte != b'/').map_or(b".", |name| &tail[name..]);
    }
    call(directory.as_ref().map_or(start, AsFd::as_fd), OsStr::from_bytes(rest).as_ref())
}

/// `lstat(2)`.
pub fn lstat(path: &Path) -> Result<Stat> {
    at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)
    })
}

/// Whether `path` is a directory, and not a symlink to one.
pub fn is_directory(path: &Path) -> Result<bool> {
    lstat(path).map(|status| FileType::from_raw_mode(status.st_mode) == FileType::Directory)
}

/// `readlink(2)`.
pub fn read_link(path: &Path) -> Result<PathBuf> {
    let target = at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::readlinkat(directory, name, [])
    })?;
    Ok(OsString::from_vec(target.into_bytes()).into())
}

/// `open(2)`, with `O_CLOEXEC`.
pub fn open(path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::openat(directory, name, flags | OFlags::CLOEXEC, mode)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_up_to_the_limit_names_the_right_file() {
        let top = tempfile::tempdir().unwrap();
        let mut path = top.path().to_owned();
        while path.as_os_str().len() < MAX_PATH - 100 {
            path.push("d".repeat(97));
            at(CWD, &path, ResolveFlags::empty(), |directory, name| {
                rustix::fs::mkdirat(directory, name, Mode::RWXU)
            })
            .unwrap();
        }
        let inode = lstat(&path).unwrap().st_ino;
        assert_ne!(inode, lstat(path.parent().unwrap()).unwrap().st_ino);
        assert_eq!(lstat(&path.join("x".repeat(200))).unwrap_err(), Errno::NAMETOOLONG);

        let inode = lstat(top.path()).unwrap().st_ino;
        for slashes in [4000, 4090, 4096, 9000] {
            let padded = format!("{}{}", top.path().display(), "/".repeat(slashes));
            assert_eq!(lstat(padded.as_ref()).unwrap().st_ino, inode);
        }
    }
}

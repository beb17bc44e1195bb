//! System calls on paths that are longer than the kernel's `PATH_MAX`.
//!
//! The kernel limits the length of the path in one call, but not the depth of a directory tree. A
//! task can therefore create files that no single call can name, and those files must still be
//! checked and reviewed.

#![forbid(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

/// The longest path that wasmlsm follows, in bytes. A longer one gives `ENAMETOOLONG`.
pub const MAX_PATH: usize = 16_384;

/// The size of the kernel's buffer for a path, which includes the terminating NUL byte.
const PATH_MAX: usize = 4096;

/// Calls `call` with a directory descriptor and a path that is short enough for the kernel, which
/// together name `path`.
///
/// The intermediate directories are opened with the flags `resolve`. A relative `path` is resolved
/// from `start`.
pub fn at<T>(
    start: BorrowedFd<'_>,
    path: &Path,
    resolve: ResolveFlags,
    call: impl FnOnce(BorrowedFd<'_>, &Path) -> Result<T>,
) -> Result<T> {
    let mut remaining = path.as_os_str().as_bytes();
    if remaining.len() > MAX_PATH {
        return Err(Errno::NAMETOOLONG);
    }
    let mut directory: Option<OwnedFd> = None;
    while remaining.len() >= PATH_MAX {
        let slash = remaining[..PATH_MAX - 1].iter().rposition(|byte| *byte == b'/');
        let (head, tail) = remaining.split_at(slash.ok_or(Errno::NAMETOOLONG)? + 1);
        let from = directory.as_ref().map_or(start, AsFd::as_fd);
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        // `openat` is used where it is enough. On old kernels a guest's seccomp filter blocks
        // `openat2`, because seccomp cannot inspect that call's flags.
        directory = Some(match resolve.is_empty() {
            true => rustix::fs::openat(from, head, flags, Mode::empty())?,
            false => rustix::fs::openat2(from, head, flags, Mode::empty(), resolve)?,
        });
        // Leading slashes are skipped, because they would make the remaining path absolute.
        remaining = tail.iter().position(|byte| *byte != b'/').map_or(b".", |name| &tail[name..]);
    }
    call(directory.as_ref().map_or(start, AsFd::as_fd), OsStr::from_bytes(remaining).as_ref())
}

/// `lstat(2)` for a path of up to [`MAX_PATH`] bytes.
pub fn lstat(path: &Path) -> Result<Stat> {
    at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)
    })
}

/// Whether `path` is a directory, and not a symlink to one.
pub fn is_directory(path: &Path) -> Result<bool> {
    lstat(path).map(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory)
}

/// `readlink(2)` for a path of up to [`MAX_PATH`] bytes.
pub fn read_link(path: &Path) -> Result<PathBuf> {
    let target = at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::readlinkat(directory, name, [])
    })?;
    Ok(OsString::from_vec(target.into_bytes()).into())
}

/// `open(2)` for a path of up to [`MAX_PATH`] bytes. It always adds `O_CLOEXEC`.
pub fn open(path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::openat(directory, name, flags | OFlags::CLOEXEC, mode)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_of_any_length_up_to_the_limit_resolves_to_the_right_file() {
        let root = tempfile::tempdir().unwrap();
        let mut path = root.path().to_owned();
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

        let inode = lstat(root.path()).unwrap().st_ino;
        for slashes in [4000, 4090, 4096, 9000] {
            let padded = format!("{}{}", root.path().display(), "/".repeat(slashes));
            assert_eq!(lstat(padded.as_ref()).unwrap().st_ino, inode);
        }
    }
}

//! Removes a directory of any depth, with two descriptors and no recursion.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::tree::names_in;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Removes `root` and all in it. No task may still be writing there.
///
/// Each round moves the subdirectories of the top's directories up to the top.
pub(crate) fn remove_all(root: &Path) -> io::Result<()> {
    let top = rustix::fs::open(root, DIRECTORY, Mode::empty())?;
    let mut pending = unlink_files(top.as_fd())?;
    while let Some(name) = pending.pop() {
        let directory = rustix::fs::openat(&top, &name, DIRECTORY, Mode::empty())?;
        for inner in unlink_files(directory.as_fd())? {
            let status = rustix::fs::statat(&directory, &inner, AtFlags::SYMLINK_NOFOLLOW)?;
            let unique = CString::new(format!("inode-{}", status.st_ino))?;
            rustix::fs::renameat(&directory, &inner, &top, &unique)?;
            pending.push(unique);
        }
        rustix::fs::unlinkat(&top, &name, AtFlags::REMOVEDIR)?;
    }
    std::fs::remove_dir(root)
}

/// Unlinks what is not a directory, and returns the names of the rest.
fn unlink_files(directory: BorrowedFd<'_>) -> io::Result<Vec<CString>> {
    let mut directories = Vec::new();
    for name in names_in(directory)? {
        match rustix::fs::unlinkat(directory, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                // Without root, the overlay's work directory and a read-only copy are closed.
                rustix::fs::chmodat(directory, &name, Mode::RWXU, AtFlags::empty())?;
                directories.push(name);
            }
            unlinked => unlinked?,
        }
    }
    Ok(directories)
}

//! Removes a directory tree of any depth, using two descriptors and no recursion.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::tree::list_names;

const DIRECTORY_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Removes `root` and everything in it. The caller must ensure that no task is still writing there.
///
/// The tree is flattened as it is removed: before a directory is deleted, its subdirectories are
/// moved up into `root`.
pub(crate) fn remove_all(root: &Path) -> io::Result<()> {
    let root_fd = rustix::fs::open(root, DIRECTORY_FLAGS, Mode::empty())?;
    let mut pending = unlink_files(root_fd.as_fd())?;
    while let Some(name) = pending.pop() {
        let directory = rustix::fs::openat(&root_fd, &name, DIRECTORY_FLAGS, Mode::empty())?;
        for subdirectory in unlink_files(directory.as_fd())? {
            let stat = rustix::fs::statat(&directory, &subdirectory, AtFlags::SYMLINK_NOFOLLOW)?;
            let unique = CString::new(format!("inode-{}", stat.st_ino))?;
            rustix::fs::renameat(&directory, &subdirectory, &root_fd, &unique)?;
            pending.push(unique);
        }
        rustix::fs::unlinkat(&root_fd, &name, AtFlags::REMOVEDIR)?;
    }
    std::fs::remove_dir(root)
}

/// Unlinks every entry that is not a directory, and returns the names of the subdirectories.
fn unlink_files(directory: BorrowedFd<'_>) -> io::Result<Vec<CString>> {
    let mut directories = Vec::new();
    for name in list_names(directory)? {
        match rustix::fs::unlinkat(directory, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                // Without root, the overlay's work directory and read-only directories cannot be
                // emptied until their mode is changed.
                rustix::fs::chmodat(directory, &name, Mode::RWXU, AtFlags::empty())?;
                directories.push(name);
            }
            unlinked => unlinked?,
        }
    }
    Ok(directories)
}

//! Creates and attaches the mounts of a sandbox. Mount points are opened without following symlinks
//! and then used by descriptor.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags};

use crate::Result;
use crate::error::Context;
use crate::mount_api::{self, Attributes};

/// The attributes of a mount from which compiled code is mapped.
const CODE_ATTRIBUTES: Attributes<'static> = Attributes {
    set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID,
    clear: libc::MOUNT_ATTR_NOEXEC,
    ..Attributes::NONE
};

/// Creates a detached, read-only bind mount of `path`.
///
/// A process that has a file open through this mount cannot `chmod` the file and reopen it for
/// writing.
pub fn detached_read_only(path: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = rustix::mount::open_tree(CWD, path, flags).path_context("bind", path)?;
    CODE_ATTRIBUTES
        .apply_recursively(tree.as_fd())
        .path_context("make a read-only mount of", path)?;
    Ok(tree)
}

/// Creates a detached, read-only tmpfs that contains only the file `name`.
pub fn detached_with_file(name: &str, bytes: &[u8]) -> Result<OwnedFd> {
    let make = || {
        let (tree, readable) = (tmpfs("555")?, Mode::from_raw_mode(0o444));
        let file = rustix::fs::openat(
            &tree,
            name,
            OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC,
            readable,
        )?;
        rustix::fs::fchmod(&file, readable)?;
        std::fs::File::from(file).write_all(bytes)?;
        CODE_ATTRIBUTES.apply_recursively(tree.as_fd()).map(|()| tree)
    };
    make().context("keep the code in memory")
}

/// Opens `path` with `O_PATH`. Fails if the path contains a symlink.
pub(crate) fn open_path(path: &Path) -> Result<OwnedFd> {
    open_no_symlinks(path, OFlags::PATH).path_context("open", path)
}

/// Opens `path` with `flags`. Fails if the path contains a symlink.
pub(crate) fn open_no_symlinks(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    wasmlsm_longpath::at(CWD, path, ResolveFlags::NO_SYMLINKS, |directory, name| {
        rustix::fs::openat2(directory, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
    })
}

/// Attaches the detached mount `tree` on top of `path`.
pub(crate) fn attach(tree: BorrowedFd<'_>, path: &Path) -> Result<()> {
    mount_api::attach(tree, open_path(path)?.as_fd()).path_context("mount over", path)
}

/// Creates an empty, detached tmpfs that is mounted `nodev`, `nosuid` and `noexec`.
pub(crate) fn tmpfs(mode: &str) -> rustix::io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&context, "mode", mode)?;
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}

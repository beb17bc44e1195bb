//! The mount calls that we make. All of them go by file descriptor, so no link is followed.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags};

use crate::Result;
use crate::error::Doing;
use crate::mount_api::{self, Attributes};

const FOR_CODE: Attributes<'static> = Attributes {
    set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID,
    clear: libc::MOUNT_ATTR_NOEXEC,
    ..Attributes::NONE
};

/// A mount of `path` that is attached nowhere and that nothing can be changed through.
///
/// Whoever holds a file of it cannot `chmod` that file and open it again for writing.
pub fn detached_read_only(path: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = rustix::mount::open_tree(CWD, path, flags).doing_to("bind", path)?;
    FOR_CODE.set_beneath(tree.as_fd()).doing_to("make a read-only mount of", path)?;
    Ok(tree)
}

/// The same of a new folder in memory, which has only the file `name`.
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
        FOR_CODE.set_beneath(tree.as_fd()).map(|()| tree)
    };
    make().doing("keep the code in memory")
}

/// A handle on `path`, which must have no link in it.
pub(crate) fn pin(path: &Path) -> Result<OwnedFd> {
    open_plain(path, OFlags::PATH).doing_to("open", path)
}

/// Opens `path` unless it has a link in it.
pub(crate) fn open_plain(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    wasmlsm_longpath::at(CWD, path, ResolveFlags::NO_SYMLINKS, |directory, name| {
        rustix::fs::openat2(directory, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
    })
}

/// Puts the detached `tree` over `path`.
pub(crate) fn attach(tree: BorrowedFd<'_>, path: &Path) -> Result<()> {
    mount_api::attach(tree, pin(path)?.as_fd()).doing_to("mount over", path)
}

/// A new, empty, detached file system on which no device can be opened.
pub(crate) fn tmpfs(mode: &str) -> rustix::io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&context, "mode", mode)?;
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}

//! Wrappers for the kernel's descriptor-based mount API, which follows no symlinks.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::mount::{MoveMountFlags, OpenTreeFlags};

use crate::error::syscall_result;

/// Creates a detached bind mount of `source`. If `recursive` is set, it includes the submounts.
pub fn clone(source: BorrowedFd<'_>, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(rustix::mount::open_tree(source, "", flags)?)
}

/// Attaches the detached `mount` on top of `target`.
pub fn attach(mount: BorrowedFd<'_>, target: BorrowedFd<'_>) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(mount, "", target, "", flags)?)
}

/// The changes that `mount_setattr(2)` makes to a mount.
#[derive(Debug, Clone, Copy, Default)]
pub struct Attributes<'a> {
    pub(crate) set: u64,
    pub(crate) clear: u64,
    pub(crate) propagation: u64,
    pub(crate) user_namespace: Option<BorrowedFd<'a>>,
}

impl<'a> Attributes<'a> {
    pub(crate) const NONE: Self = Self { set: 0, clear: 0, propagation: 0, user_namespace: None };
    /// Makes a mount read-only.
    pub const READ_ONLY: Self = Self { set: libc::MOUNT_ATTR_RDONLY, ..Self::NONE };
    /// Stops a mount from sending and receiving mount events.
    pub const PRIVATE: Self = Self { propagation: libc::MS_PRIVATE, ..Self::NONE };

    /// Makes a detached mount an idmapped mount with the id mappings of `user_namespace`.
    pub fn idmap(user_namespace: BorrowedFd<'a>) -> Self {
        Self { set: libc::MOUNT_ATTR_IDMAP, user_namespace: Some(user_namespace), ..Self::NONE }
    }

    /// Applies the changes to `mount` but not to its submounts.
    pub fn apply_to(self, mount: BorrowedFd<'_>) -> io::Result<()> {
        self.mount_setattr(mount, libc::AT_EMPTY_PATH)
    }

    /// Applies the changes to `mount` and all of its submounts.
    pub fn apply_recursively(self, mount: BorrowedFd<'_>) -> io::Result<()> {
        self.mount_setattr(mount, libc::AT_EMPTY_PATH | libc::AT_RECURSIVE)
    }

    fn mount_setattr(self, mount: BorrowedFd<'_>, flags: libc::c_int) -> io::Result<()> {
        let user_namespace = self.user_namespace.map_or(0, |fd| fd.as_raw_fd().cast_unsigned());
        let attributes: [u64; 4] = [self.set, self.clear, self.propagation, user_namespace.into()];
        // SAFETY: the path is a C string, and `attributes` has the layout and the stated size of
        // `struct mount_attr`. Both outlive the call, which only reads them.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                mount.as_raw_fd(),
                c"".as_ptr(),
                flags,
                attributes.as_ptr(),
                size_of_val(&attributes),
            )
        };
        syscall_result(result).map(drop)
    }
}

//! The extended attributes that a committed file gets. They come from the original alone.
//!
//! None that the task has set is carried over, since a diff does not show them, and no capability,
//! which was given to other content.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{FileType, Stat, XattrFlags};
use rustix::io::Errno;

use crate::Layer;
use crate::tree::{Tree, attribute, kind};

/// Marks an entry of the upper layer that a commit has copied from the original, attributes and
/// all. A task cannot set an attribute that starts like the overlay's own.
pub(crate) const SAVED: &str = "trusted.overlay.wasmlsm-saved";
const ACCESS_LIST: &str = "system.posix_acl_access";
/// The tag of an access list's entry for the owning group.
const ACL_GROUP_OBJ: u8 = 4;

fn open(tree: &Tree, path: &Path, status: &Stat) -> io::Result<File> {
    if kind(status) == FileType::Directory {
        tree.folder(path).map(File::from)
    } else {
        tree.file(path)
    }
}

impl Layer {
    /// Gives `copy` the attributes of the file or directory that `path` was before the task changed
    /// or moved it, and returns `written` with the mode that `copy` is to have.
    pub(crate) fn pass_on_attributes(
        &self,
        path: &Path,
        written: &Stat,
        copy: BorrowedFd<'_>,
    ) -> io::Result<Stat> {
        let (tree, source) = self.content_of(path);
        let content = open(tree, source, written)?;
        if self.written.sources.contains_key(path) || attribute(&content, SAVED)?.is_some() {
            return copy_attributes(content.as_fd(), copy).map(|()| *written);
        }
        let origin = self.written.origin_of(path);
        let is_the_same = |now: &Stat| {
            kind(now) == kind(written)
                && self.baseline.get(&origin).is_some_and(|stamp| stamp.is_of(now))
        };
        if let Some(now) = self.original.status(&origin)?.filter(is_the_same) {
            copy_attributes(open(&self.original, &origin, &now)?.as_fd(), copy)?;
        }

        // With an access list, the mode's group bits are the most that any entry of it gives.
        // Without the list they would all go to the owning group.
        let mut status = *written;
        if let (Some(list), None) =
            (attribute(&content, ACCESS_LIST)?, attribute(copy, ACCESS_LIST)?)
        {
            let (entries, _) = list.get(4..).unwrap_or_default().as_chunks::<8>();
            let of_group =
                entries.iter().find(|entry| entry[0] == ACL_GROUP_OBJ).map_or(0, |entry| entry[2]);
            status.st_mode &= !0o070 | u32::from(of_group & 0o7) << 3;
        }
        Ok(status)
    }
}

/// Copies the access lists, the SELinux label and the user's own attributes.
pub(crate) fn copy_attributes(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> io::Result<()> {
    let mut names = vec![0; 1 << 16];
    let length = match rustix::fs::flistxattr(from, &mut names) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    let stays = |name: &&[u8]| {
        [&b"user."[..], b"system.posix_acl", b"security.selinux"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
    };
    for name in names[..length].split(|byte| *byte == 0).filter(stays) {
        if let Some(value) = attribute(from, name)? {
            rustix::fs::fsetxattr(to, name, &value, XattrFlags::empty())?;
        }
    }
    Ok(())
}

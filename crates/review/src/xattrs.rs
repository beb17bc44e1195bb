//! Sets the extended attributes of a committed file. They come only from the original file.
//!
//! Attributes that the task has set are not committed, because a diff does not show them. File
//! capabilities are not copied either, because they were granted to the old content.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{FileType, Stat, XattrFlags};
use rustix::io::Errno;

use crate::Layer;
use crate::tree::{Tree, file_type, get_xattr};

/// Marks an entry that a commit has copied from the original to the upper layer, together with its
/// attributes. A task cannot forge the mark, because the overlay reserves this prefix for itself.
pub(crate) const SAVED_MARKER: &str = "trusted.overlay.wasmlsm-saved";
const ACCESS_ACL: &str = "system.posix_acl_access";
/// The tag of the ACL entry for the file's owning group.
const ACL_GROUP_OBJ: u8 = 4;

fn open(tree: &Tree, path: &Path, stat: &Stat) -> io::Result<File> {
    if file_type(stat) == FileType::Directory {
        tree.open_directory(path).map(File::from)
    } else {
        tree.open_file(path)
    }
}

impl Layer {
    /// Gives `copy` the attributes that the file or directory at `path` had before the task changed
    /// or moved it. Returns `written`, with its mode replaced by the mode that `copy` must get.
    pub(crate) fn inherit_xattrs(
        &self,
        path: &Path,
        written: &Stat,
        copy: BorrowedFd<'_>,
    ) -> io::Result<Stat> {
        let (tree, source) = self.content_location(path);
        let content = open(tree, source, written)?;
        if self.written.sources.contains_key(path) || get_xattr(&content, SAVED_MARKER)?.is_some() {
            return copy_xattrs(content.as_fd(), copy).map(|()| *written);
        }
        let origin = self.written.origin_of(path);
        let is_same_file = |current: &Stat| {
            file_type(current) == file_type(written)
                && self
                    .baseline
                    .get(&origin)
                    .is_some_and(|fingerprint| fingerprint.is_same_inode(current))
        };
        if let Some(current) = self.original.stat(&origin)?.filter(is_same_file) {
            copy_xattrs(open(&self.original, &origin, &current)?.as_fd(), copy)?;
        }

        // If a file has an ACL, the group bits of its mode are the ACL mask: the most that any
        // entry grants. If the copy has no ACL, those bits would all go to the owning group, so
        // they are reduced to that group's ACL entry.
        let mut stat = *written;
        if let (Some(acl), None) = (get_xattr(&content, ACCESS_ACL)?, get_xattr(copy, ACCESS_ACL)?)
        {
            let (entries, _) = acl.get(4..).unwrap_or_default().as_chunks::<8>();
            let group_bits =
                entries.iter().find(|entry| entry[0] == ACL_GROUP_OBJ).map_or(0, |entry| entry[2]);
            stat.st_mode &= !0o070 | u32::from(group_bits & 0o7) << 3;
        }
        Ok(stat)
    }
}

/// Copies the POSIX ACLs, the SELinux label and the `user.*` attributes.
pub(crate) fn copy_xattrs(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> io::Result<()> {
    let mut names = vec![0; 1 << 16];
    let length = match rustix::fs::flistxattr(from, &mut names) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    let is_copied = |name: &&[u8]| {
        [&b"user."[..], b"system.posix_acl", b"security.selinux"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
    };
    for name in names[..length].split(|byte| *byte == 0).filter(is_copied) {
        if let Some(value) = get_xattr(from, name)? {
            rustix::fs::fsetxattr(to, name, &value, XattrFlags::empty())?;
        }
    }
    Ok(())
}

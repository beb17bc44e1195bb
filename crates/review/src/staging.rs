//! Stages a file for a commit: copies it under a temporary name into the directory where it
//! belongs, so that a single rename puts it in place.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use crate::change::committed_permissions;
use crate::error::IoContext;
use crate::tree::{Tree, file_type, timestamps_from};
use crate::{Layer, Result, XattrNamespace};

impl Layer {
    /// Copies the file that the task left at `path` into `directory`, under the staging name.
    pub(crate) fn stage(
        &self,
        directory: BorrowedFd<'_>,
        path: &Path,
        written: &Stat,
    ) -> io::Result<()> {
        self.unstage(directory)?;
        let (name, (tree, source)) = (&self.staging_name, self.content_location(path));
        let open = |name: &str, flags| {
            rustix::fs::openat(
                directory,
                name,
                flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::RWXU,
            )
        };
        match file_type(written) {
            FileType::Directory => {
                rustix::fs::mkdirat(directory, name, Mode::RWXU)?;
                let copy = open(name, OFlags::DIRECTORY)?;
                return self.set_owner_and_mode(
                    copy.as_fd(),
                    &self.inherit_xattrs(path, written, copy.as_fd())?,
                );
            }
            FileType::Symlink => {
                rustix::fs::symlinkat(tree.read_link(source)?, directory, name)?;
                let (user, group) = self.owner(written);
                rustix::fs::chownat(directory, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            FileType::Fifo => {
                rustix::fs::mknodat(directory, name, FileType::Fifo, Mode::RWXU, 0)?;
                self.set_owner_and_mode(open(name, OFlags::NONBLOCK)?.as_fd(), written)?;
            }
            _ => {
                // The copy gets a name only once it is complete, so a crash leaves no partial file.
                let (copy, has_name) = match open(".", OFlags::WRONLY | OFlags::TMPFILE) {
                    // NFS and some other file systems do not support `O_TMPFILE`.
                    Err(Errno::OPNOTSUPP) => {
                        (open(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?, true)
                    }
                    unnamed => (unnamed?, false),
                };
                let mut copy = File::from(copy);
                io::copy(&mut tree.open_file(source)?, &mut copy)?;
                self.set_owner_and_mode(
                    copy.as_fd(),
                    &self.inherit_xattrs(path, written, copy.as_fd())?,
                )?;
                copy.sync_all()?;
                if !has_name {
                    let unnamed = format!("/proc/self/fd/{}", copy.as_raw_fd());
                    rustix::fs::linkat(CWD, unnamed, directory, name, AtFlags::SYMLINK_FOLLOW)?;
                }
            }
        }
        Ok(rustix::fs::utimensat(
            directory,
            name,
            &timestamps_from(written),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Removes the staged file from `directory`, if there is one.
    pub(crate) fn unstage(&self, directory: BorrowedFd<'_>) -> io::Result<()> {
        let flags =
            match rustix::fs::statat(directory, &self.staging_name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => return Ok(()),
                Ok(stat) if file_type(&stat) == FileType::Directory => AtFlags::REMOVEDIR,
                other => other.map(|_| AtFlags::empty())?,
            };
        Ok(rustix::fs::unlinkat(directory, &self.staging_name, flags)?)
    }

    /// Removes the staged files that an interrupted commit has left behind. The caller must ensure
    /// that no commit is running.
    pub fn remove_staged(&self) -> Result<()> {
        let entries = self.written.entries.iter();
        for (path, _) in entries.filter(|(_, stat)| file_type(stat) == FileType::Directory) {
            let remove_from = |tree: &Tree| match tree.stat(&path.join(&self.staging_name)) {
                Ok(Some(_)) => self.unstage(tree.open_directory(path)?.as_fd()),
                // A commit cannot have staged a file in a directory that it cannot access.
                Ok(None) | Err(_) => Ok(()),
            };
            let staged = self.folder.source.join(path).join(&self.staging_name);
            remove_from(&self.original)
                .and_then(|()| remove_from(&self.upper))
                .io_context("remove", &staged)?;
        }
        Ok(())
    }

    /// The owner to give a committed file. Without root the owner cannot be set, so both ids are
    /// `None`.
    fn owner(&self, written: &Stat) -> (Option<Uid>, Option<Gid>) {
        let owner = (Uid::from_raw(written.st_uid), Gid::from_raw(written.st_gid));
        (self.xattr_namespace == XattrNamespace::Trusted).then_some(owner).unzip()
    }

    pub(crate) fn set_owner_and_mode(
        &self,
        file: BorrowedFd<'_>,
        written: &Stat,
    ) -> io::Result<()> {
        let (user, group) = self.owner(written);
        rustix::fs::fchown(file, user, group)?;
        Ok(rustix::fs::fchmod(file, Mode::from_raw_mode(committed_permissions(written.st_mode)))?)
    }
}

//! Makes a copy of a file beside its place, from where one rename puts it there.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use crate::changes::permissions;
use crate::error::Doing;
use crate::tree::{Tree, kind, times_of};
use crate::{Layer, Marks, Result};

impl Layer {
    /// Makes a whole copy of what the task left at `path` in `folder`, under the staged name.
    pub(crate) fn stage(
        &self,
        folder: BorrowedFd<'_>,
        path: &Path,
        written: &Stat,
    ) -> io::Result<()> {
        self.unstage(folder)?;
        let (name, (tree, source)) = (&self.staged, self.content_of(path));
        let open = |name: &str, flags| {
            rustix::fs::openat(folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RWXU)
        };
        match kind(written) {
            FileType::Directory => {
                rustix::fs::mkdirat(folder, name, Mode::RWXU)?;
                let copy = open(name, OFlags::DIRECTORY)?;
                return self
                    .take_on(copy.as_fd(), &self.pass_on_attributes(path, written, copy.as_fd())?);
            }
            FileType::Symlink => {
                rustix::fs::symlinkat(tree.target(source)?, folder, name)?;
                let (user, group) = self.owner(written);
                rustix::fs::chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            FileType::Fifo => {
                rustix::fs::mknodat(folder, name, FileType::Fifo, Mode::RWXU, 0)?;
                self.take_on(open(name, OFlags::NONBLOCK)?.as_fd(), written)?;
            }
            _ => {
                // The copy gets its name only when it is whole, so a crash leaves nothing of it.
                let (copy, has_name) = match open(".", OFlags::WRONLY | OFlags::TMPFILE) {
                    // NFS and some others have no unnamed files.
                    Err(Errno::OPNOTSUPP) => {
                        (open(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?, true)
                    }
                    unnamed => (unnamed?, false),
                };
                let mut copy = File::from(copy);
                io::copy(&mut tree.file(source)?, &mut copy)?;
                self.take_on(copy.as_fd(), &self.pass_on_attributes(path, written, copy.as_fd())?)?;
                copy.sync_all()?;
                if !has_name {
                    let unnamed = format!("/proc/self/fd/{}", copy.as_raw_fd());
                    rustix::fs::linkat(CWD, unnamed, folder, name, AtFlags::SYMLINK_FOLLOW)?;
                }
            }
        }
        Ok(rustix::fs::utimensat(folder, name, &times_of(written), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Removes the staged name from `folder`, if it is there.
    pub(crate) fn unstage(&self, folder: BorrowedFd<'_>) -> io::Result<()> {
        let flags = match rustix::fs::statat(folder, &self.staged, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(()),
            Ok(status) if kind(&status) == FileType::Directory => AtFlags::REMOVEDIR,
            other => other.map(|_| AtFlags::empty())?,
        };
        Ok(rustix::fs::unlinkat(folder, &self.staged, flags)?)
    }

    /// Removes what an interrupted commit has left in the original. No commit may be running.
    pub fn remove_staged(&self) -> Result<()> {
        let entries = self.written.entries.iter();
        for (path, _) in entries.filter(|(_, status)| kind(status) == FileType::Directory) {
            let remove_from = |tree: &Tree| match tree.status(&path.join(&self.staged)) {
                Ok(Some(_)) => self.unstage(tree.folder(path)?.as_fd()),
                // A commit can have written nothing where it cannot look.
                Ok(None) | Err(_) => Ok(()),
            };
            let staged = self.folder.source.join(path).join(&self.staged);
            remove_from(&self.original)
                .and_then(|()| remove_from(&self.upper))
                .doing("remove", &staged)?;
        }
        Ok(())
    }

    fn owner(&self, written: &Stat) -> (Option<Uid>, Option<Gid>) {
        let owner = (Uid::from_raw(written.st_uid), Gid::from_raw(written.st_gid));
        (self.marks == Marks::Trusted).then_some(owner).unzip()
    }

    pub(crate) fn take_on(&self, file: BorrowedFd<'_>, written: &Stat) -> io::Result<()> {
        let (user, group) = self.owner(written);
        rustix::fs::fchown(file, user, group)?;
        Ok(rustix::fs::fchmod(file, Mode::from_raw_mode(permissions(written.st_mode)))?)
    }
}

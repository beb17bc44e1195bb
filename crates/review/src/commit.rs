//! Applies changes to the original. Each takes effect in one step, so a kill leaves it done or not.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;

use crate::changes::permissions;
use crate::error::Doing;
use crate::tree::kind;
use crate::{Change, Kind, Layer, Marks, Obstacle, Result};

/// The order of a commit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    /// Deleting what is in the place of something new.
    MakeWay,
    Write,
    Delete,
}

impl Layer {
    /// Applies `changes`, and returns those that it could not, each with its obstacle.
    pub fn commit(&mut self, mut changes: Vec<Change>) -> Result<Vec<Change>> {
        let written: HashSet<_> = (changes.iter())
            .filter(|own| own.kind == Kind::New)
            .map(|own| own.path.clone())
            .collect();
        let step = |change: &Change| match change.kind {
            Kind::New | Kind::Changed => Step::Write,
            _ if change.path.ancestors().any(|own| written.contains(own)) => Step::MakeWay,
            _ => Step::Delete,
        };
        // What is in a folder comes after the folder does, and goes before it.
        changes.sort_by(|own, other| match (step(own), step(other)) {
            (Step::Write, Step::Write) => own.path.cmp(&other.path),
            (first, second) => first.cmp(&second).then_with(|| other.path.cmp(&own.path)),
        });
        let (mut left, mut is_all_written) = (Vec::new(), true);
        for change in changes {
            let applied = match step(&change) {
                Step::Write => self.write(&change.path),
                Step::Delete if !is_all_written => Ok(Some(Obstacle::Waiting)),
                _ => self.delete(&change.path),
            };
            let failed = |error: io::Error| {
                Some(Obstacle::Failed(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error())))
            };
            let path = self.folder.source.join(&change.path);
            match applied.unwrap_or_else(failed) {
                None => self.note_done(&change).doing("note the commit of", &path)?,
                obstacle => {
                    is_all_written &=
                        change.kind == Kind::Deleted || obstacle == Some(Obstacle::Special);
                    left.push(Change { obstacle, ..change });
                }
            }
        }
        // Before the held copy may be removed.
        let synced =
            self.original.folder(Path::new("")).and_then(|root| Ok(rustix::fs::syncfs(root)?));
        synced.doing("write out", &self.folder.source).map(|()| left)
    }

    fn delete(&self, path: &Path) -> io::Result<Option<Obstacle>> {
        let Some(change) = self.deletion(path, None)? else { return Ok(None) };
        if change.obstacle.is_some() {
            return Ok(change.obstacle);
        }
        let (folder, name) = self.original.parent(path)?;
        match rustix::fs::unlinkat(
            folder,
            name,
            if change.is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() },
        ) {
            Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(Some(Obstacle::ChangedOutside)),
            removed => Ok(removed.map(|()| None)?),
        }
    }

    fn write(&self, path: &Path) -> io::Result<Option<Obstacle>> {
        let written = self.upper.status(path)?.ok_or(io::ErrorKind::NotFound)?;
        let obstacle =
            || Ok::<_, io::Error>(self.writing(path, &written)?.map(|change| change.obstacle));
        match obstacle()? {
            Some(None) => {}
            settled => return Ok(settled.flatten()),
        }
        let now = self.original.status(path)?;
        let is_folder = |status: &Stat| kind(status) == FileType::Directory;
        let has_parent =
            self.original.status(path.parent().unwrap_or(path))?.is_some_and(|own| is_folder(&own));
        // What was in its place, or in that of its folder, has not been removed.
        if !has_parent || now.is_some_and(|now| is_folder(&now) != is_folder(&written)) {
            return Ok(Some(Obstacle::ChangedOutside));
        }
        if now.is_some() && is_folder(&written) {
            return self.take_on(self.original.folder(path)?.as_fd(), &written).map(|()| None);
        }

        let (folder, name) = self.original.parent(path)?;
        let unstage = || {
            for flags in [AtFlags::empty(), AtFlags::REMOVEDIR] {
                let _ = rustix::fs::unlinkat(&folder, &self.staged, flags);
            }
        };
        unstage();
        // Copying may take long, so the original is looked at once more.
        let outcome =
            self.stage(folder.as_fd(), path, &written).and_then(|()| match obstacle()?.flatten() {
                None => {
                    Ok(rustix::fs::renameat(&folder, &self.staged, &folder, name).map(|()| None)?)
                }
                obstacle => Ok(obstacle),
            });
        unstage();
        outcome
    }

    /// Makes a whole copy of `path` in `folder`, under a name that nothing uses.
    fn stage(&self, folder: BorrowedFd<'_>, path: &Path, written: &Stat) -> io::Result<()> {
        let (name, private) = (&self.staged, Mode::from_raw_mode(0o700));
        let open = |flags| {
            rustix::fs::openat(folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, private)
        };
        match kind(written) {
            FileType::Directory => {
                rustix::fs::mkdirat(folder, name, private)?;
                return self.take_on(open(OFlags::DIRECTORY)?.as_fd(), written);
            }
            FileType::Symlink => {
                rustix::fs::symlinkat(self.upper.target(path)?, folder, name)?;
                let (user, group) = self.owner(written);
                rustix::fs::chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            FileType::Fifo => {
                rustix::fs::mknodat(folder, name, FileType::Fifo, private, 0)?;
                self.take_on(open(OFlags::NONBLOCK)?.as_fd(), written)?;
            }
            _ => {
                let mut copy = File::from(open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
                io::copy(&mut self.upper.file(path)?, &mut copy)?;
                if let Ok(replaced) = self.original.file(path) {
                    keep_attributes(&replaced, &copy)?;
                }
                self.take_on(copy.as_fd(), written)?;
                copy.sync_all()?;
            }
        }
        let time =
            Timespec { tv_sec: written.st_mtime, tv_nsec: written.st_mtime_nsec.cast_signed() };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(rustix::fs::utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn owner(&self, written: &Stat) -> (Option<Uid>, Option<Gid>) {
        let owner = (Uid::from_raw(written.st_uid), Gid::from_raw(written.st_gid));
        (self.marks == Marks::Trusted).then_some(owner).unzip()
    }

    fn take_on(&self, file: BorrowedFd<'_>, written: &Stat) -> io::Result<()> {
        let (user, group) = self.owner(written);
        rustix::fs::fchown(file, user, group)?;
        Ok(rustix::fs::fchmod(file, Mode::from_raw_mode(permissions(written.st_mode)))?)
    }
}

/// The original's access list and label stay. None of the task's attributes is carried over, and no
/// capability, which was given to other content.
fn keep_attributes(replaced: &File, copy: &File) -> io::Result<()> {
    let (mut names, mut value) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let length = rustix::fs::flistxattr(replaced, &mut names).unwrap_or(0);
    let stays = |name: &&[u8]| {
        [&b"user."[..], b"system.posix_acl", b"security.selinux"]
            .iter()
            .any(|own| name.starts_with(own))
    };
    for name in names[..length].split(|byte| *byte == 0).filter(stays) {
        let length = rustix::fs::fgetxattr(replaced, name, &mut value)?;
        rustix::fs::fsetxattr(copy, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}

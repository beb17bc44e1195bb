//! Applies changes to the original.
//!
//! Each change takes effect in one step, so a commit that is killed leaves no file half written.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Stat, XattrFlags};
use rustix::io::Errno;

use crate::error::IoContext;
use crate::tree::file_type;
use crate::xattrs::SAVED_MARKER;
use crate::{Change, ChangeKind, Layer, Obstacle, Result};

/// The phases of a commit, in the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Deletes the files that new files replace.
    DeleteReplaced,
    /// Creates and updates files.
    Write,
    /// Deletes the remaining files. This comes last, so that a rename cannot lose its file.
    Delete,
}

impl Layer {
    /// Applies `changes`. Returns the changes that could not be applied, each with its obstacle.
    pub fn commit(&mut self, mut changes: Vec<Change>) -> Result<Vec<Change>> {
        self.remove_staged()?;
        let written: HashSet<_> = (changes.iter())
            .filter(|change| change.kind == ChangeKind::New)
            .map(|change| change.path.clone())
            .collect();
        let deleted: HashSet<_> = (changes.iter())
            .filter(|change| change.kind == ChangeKind::Deleted)
            .map(|change| change.path.clone())
            .collect();
        let phase = |change: &Change| match change.kind {
            ChangeKind::New | ChangeKind::Changed => Phase::Write,
            _ if change.path.ancestors().any(|path| written.contains(path)) => {
                Phase::DeleteReplaced
            }
            _ => Phase::Delete,
        };
        // A directory is created before its entries, and deleted after them.
        changes.sort_by(|left, right| match (phase(left), phase(right)) {
            (Phase::Write, Phase::Write) => left.path.cmp(&right.path),
            (first, second) => first.cmp(&second).then_with(|| right.path.cmp(&left.path)),
        });
        let (mut not_applied, mut is_all_written) = (Vec::new(), true);
        for change in changes {
            let applied = match phase(&change) {
                Phase::Write => self.write(&change.path, &deleted),
                Phase::Delete if !is_all_written => Ok(Some(Obstacle::Waiting)),
                _ => self.delete(&change.path),
            };
            let failed = |error: io::Error| {
                Some(Obstacle::Failed(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error())))
            };
            let path = self.folder.source.join(&change.path);
            match applied.unwrap_or_else(failed) {
                None => self.record_committed(&change).io_context("record the commit of", &path)?,
                obstacle => {
                    is_all_written &=
                        change.kind == ChangeKind::Deleted || obstacle == Some(Obstacle::Special);
                    not_applied.push(Change { obstacle, ..change });
                }
            }
        }
        // The changes must be on disk before the caller may remove the review, which has the only
        // other copy.
        let synced = self
            .original
            .open_directory(Path::new(""))
            .and_then(|root| Ok(rustix::fs::syncfs(root)?));
        synced.io_context("sync", &self.folder.source).map(|()| not_applied)
    }

    fn delete(&mut self, path: &Path) -> io::Result<Option<Obstacle>> {
        let Some(change) = self.deletion_change(path, None)? else { return Ok(None) };
        if change.obstacle.is_some() {
            return Ok(change.obstacle);
        }
        self.save_if_moved(path)?;
        let (directory, name) = self.original.open_parent(path)?;
        match rustix::fs::unlinkat(
            directory,
            name,
            if change.is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() },
        ) {
            Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(Some(Obstacle::ChangedOutside)),
            removed => Ok(removed.map(|()| None)?),
        }
    }

    /// Creates or updates `path` in the original. `deleted` has the paths that this commit deletes.
    fn write(&mut self, path: &Path, deleted: &HashSet<PathBuf>) -> io::Result<Option<Obstacle>> {
        let written = *self.written.entries.get(path).ok_or(io::ErrorKind::NotFound)?;
        match self.write_change(path, &written)?.map(|change| change.obstacle) {
            Some(None) => self.save_if_moved(path)?,
            skipped => return Ok(skipped.flatten()),
        }
        let current = self.original.stat(path)?;
        let is_directory = |stat: &Stat| file_type(stat) == FileType::Directory;
        let has_parent = self
            .original
            .stat(path.parent().unwrap_or(path))?
            .is_some_and(|parent| is_directory(&parent));
        // A file of the other type is still at this path or at its parent's, because its deletion
        // was not committed.
        if !has_parent
            || current.is_some_and(|current| is_directory(&current) != is_directory(&written))
        {
            return Ok(Some(Obstacle::ChangedOutside));
        }
        if current.is_some() && is_directory(&written) {
            return self
                .set_owner_and_mode(self.original.open_directory(path)?.as_fd(), &written)
                .map(|()| None);
        }

        let (directory, name) = self.original.open_parent(path)?;
        if let Some(source) = self
            .written
            .renamed_from(path)
            .filter(|source| !is_directory(&written) && deleted.contains(*source))
        {
            let (old_directory, old_name) = self.original.open_parent(source)?;
            return Ok(
                rustix::fs::renameat(old_directory, old_name, &directory, name).map(|()| None)?
            );
        }
        // Copying can take a long time, so the original is checked again before the rename.
        let outcome = self.stage(directory.as_fd(), path, &written).and_then(|()| {
            match self.write_change(path, &written)?.and_then(|change| change.obstacle) {
                None => Ok(rustix::fs::renameat(&directory, &self.staging_name, &directory, name)
                    .map(|()| None)?),
                obstacle => Ok(obstacle),
            }
        });
        let unstaged = self.unstage(directory.as_fd());
        outcome.and_then(|outcome| unstaged.map(|()| outcome))
    }

    /// Must be called before `source` is deleted or changed in the original.
    ///
    /// If the task moved `source` by renaming its directory, the original has the only copy of the
    /// file. Unless that move has been committed, this copies the file to the upper layer so that
    /// it is not lost.
    fn save_if_moved(&mut self, source: &Path) -> io::Result<()> {
        let destination = self.written.destinations.get(source).cloned();
        let Some(destination) =
            destination.filter(|path| !self.is_committed(path, ChangeKind::New))
        else {
            return Ok(());
        };
        let outermost_first = Vec::from_iter(destination.ancestors()).into_iter().rev();
        for path in outermost_first {
            let Some(source) = self.written.sources.get(path).cloned() else { continue };
            let (directory, name) = self.upper.open_parent(path)?;
            self.stage(directory.as_fd(), path, &self.written.entries[path])?;
            let staged = path.with_file_name(&self.staging_name);
            match file_type(&self.written.entries[path]) {
                FileType::Directory => Some(self.upper.open_directory(&staged)?),
                FileType::RegularFile => Some(self.upper.open_file(&staged)?.into()),
                _ => None,
            }
            .map_or(Ok(()), |copy| {
                rustix::fs::fsetxattr(copy, SAVED_MARKER, &[], XattrFlags::empty())
            })?;
            rustix::fs::renameat(&directory, &self.staging_name, &directory, name)?;
            rustix::fs::fsync(&directory)?;
            self.written.sources.remove(path);
            self.written.destinations.remove(&source);
        }
        Ok(())
    }
}

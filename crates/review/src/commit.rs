//! Applies changes to the original. Each takes effect in one step, so a kill leaves it done or not.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Stat, XattrFlags};
use rustix::io::Errno;

use crate::attributes::SAVED;
use crate::error::Doing;
use crate::tree::kind;
use crate::{Change, Kind, Layer, Obstacle, Result};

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
        self.remove_staged()?;
        let written: HashSet<_> = (changes.iter())
            .filter(|own| own.kind == Kind::New)
            .map(|own| own.path.clone())
            .collect();
        let deleted: HashSet<_> = (changes.iter())
            .filter(|change| change.kind == Kind::Deleted)
            .map(|change| change.path.clone())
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
                Step::Write => self.write(&change.path, &deleted),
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

    fn delete(&mut self, path: &Path) -> io::Result<Option<Obstacle>> {
        let Some(change) = self.deletion(path, None)? else { return Ok(None) };
        if change.obstacle.is_some() {
            return Ok(change.obstacle);
        }
        self.save_if_moved(path)?;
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

    /// `deleted` has the paths that this commit is to delete.
    fn write(&mut self, path: &Path, deleted: &HashSet<PathBuf>) -> io::Result<Option<Obstacle>> {
        let written = *self.written.entries.get(path).ok_or(io::ErrorKind::NotFound)?;
        match self.writing(path, &written)?.map(|change| change.obstacle) {
            Some(None) => self.save_if_moved(path)?,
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
        if let Some(source) = self
            .written
            .renamed_from(path)
            .filter(|source| !is_folder(&written) && deleted.contains(*source))
        {
            let (old_folder, old_name) = self.original.parent(source)?;
            return Ok(rustix::fs::renameat(old_folder, old_name, &folder, name).map(|()| None)?);
        }
        // Copying may take long, so the original is looked at once more.
        let outcome = self.stage(folder.as_fd(), path, &written).and_then(|()| {
            match self.writing(path, &written)?.and_then(|change| change.obstacle) {
                None => {
                    Ok(rustix::fs::renameat(&folder, &self.staged, &folder, name).map(|()| None)?)
                }
                obstacle => Ok(obstacle),
            }
        });
        let unstaged = self.unstage(folder.as_fd());
        outcome.and_then(|outcome| unstaged.map(|()| outcome))
    }

    /// Before `source` is deleted or changed in the original: if the task has moved it with its
    /// directory, and that has not been committed, copies it to the upper layer so that it is not lost.
    fn save_if_moved(&mut self, source: &Path) -> io::Result<()> {
        let destination = self.written.destinations.get(source).cloned();
        let Some(destination) = destination.filter(|path| !self.is_done(path, Kind::New)) else {
            return Ok(());
        };
        let outermost_first = Vec::from_iter(destination.ancestors()).into_iter().rev();
        for path in outermost_first {
            let Some(source) = self.written.sources.get(path).cloned() else { continue };
            let (folder, name) = self.upper.parent(path)?;
            self.stage(folder.as_fd(), path, &self.written.entries[path])?;
            let staged = path.with_file_name(&self.staged);
            match kind(&self.written.entries[path]) {
                FileType::Directory => Some(self.upper.folder(&staged)?),
                FileType::RegularFile => Some(self.upper.file(&staged)?.into()),
                _ => None,
            }
            .map_or(Ok(()), |copy| rustix::fs::fsetxattr(copy, SAVED, &[], XattrFlags::empty()))?;
            rustix::fs::renameat(&folder, &self.staged, &folder, name)?;
            rustix::fs::fsync(&folder)?;
            self.written.sources.remove(path);
            self.written.destinations.remove(&source);
        }
        Ok(())
    }
}

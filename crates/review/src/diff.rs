//! Compares an overlay's upper layer with the baseline and the original, to list a task's changes.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use rustix::fs::{FileType, Stat};

use crate::baseline::Fingerprint;
use crate::change::committed_permissions;
use crate::error::IoContext;
use crate::tree::{Tree, file_type};
use crate::upper_layer::is_whiteout;
use crate::{Change, ChangeKind, Content, Layer, Obstacle, Result, XattrNamespace};

impl Layer {
    /// The changes that have not been committed yet, sorted by path.
    pub fn changes(&self) -> Result<Vec<Change>> {
        self.find_changes().io_context("compare the changes with", &self.folder.source)
    }

    fn find_changes(&self) -> io::Result<Vec<Change>> {
        let written = &self.written.entries;
        let mut deleted = BTreeSet::new();
        for (path, stat) in written {
            let is_directory = file_type(stat) == FileType::Directory;
            if is_whiteout(stat)
                || self
                    .baseline
                    .get(path)
                    .is_some_and(|fingerprint| fingerprint.is_directory() != is_directory)
            {
                deleted.insert(&**path);
            }
            if !is_directory || self.written.replaced.contains(path) {
                deleted.extend(
                    self.baseline.beneath(path).filter(|child| !written.contains_key(*child)),
                );
            }
        }
        let mut changes = Vec::new();
        for path in deleted.iter().filter(|path| !self.is_committed(path, ChangeKind::Deleted)) {
            changes.extend(
                self.deletion_change(path, written.get(*path).filter(|stat| !is_whiteout(stat)))?,
            );
        }
        for (path, stat) in written
            .iter()
            .filter(|(path, stat)| !is_whiteout(stat) && !self.is_committed(path, ChangeKind::New))
        {
            changes.extend(self.write_change(path, stat)?);
        }
        changes.sort_by(|left, right| left.path.cmp(&right.path));
        Ok(changes)
    }

    /// The change for a path that the task deleted, or `None` if there is nothing left to delete.
    /// `replacement` is the file that the task has put at that path, if any.
    pub(crate) fn deletion_change(
        &self,
        path: &Path,
        replacement: Option<&Stat>,
    ) -> io::Result<Option<Change>> {
        let Some(current) = self.original.stat(path)? else { return Ok(None) };
        let is_original_unchanged =
            self.baseline.get(path).is_some_and(|fingerprint| fingerprint.is_unmodified(&current))
                && self.baseline.has_same_directory(&self.original, path)?;
        if !is_original_unchanged
            && replacement.is_some_and(|stat| file_type(stat) == file_type(&current))
        {
            return Ok(None);
        }
        let (is_directory, obstacle) = (
            file_type(&current) == FileType::Directory,
            (!is_original_unchanged).then_some(Obstacle::ChangedOutside),
        );
        Ok(Some(Change {
            path: path.into(),
            kind: ChangeKind::Deleted,
            is_folder: is_directory,
            modes: None,
            obstacle,
        }))
    }

    /// The change for a path at which the task left the file `written`, or `None` if there is
    /// nothing to commit.
    pub(crate) fn write_change(&self, path: &Path, written: &Stat) -> io::Result<Option<Change>> {
        let (after, is_directory) =
            (Fingerprint::of(written), file_type(written) == FileType::Directory);
        let (before, current) = (self.baseline.get(path), self.original.stat(path)?);
        let is_original_unchanged = match (before, &current) {
            (Some(before), Some(current)) => {
                let Fingerprint { mode, owner, .. } = Fingerprint::of(current);
                before.is_unmodified(current)
                    && (!is_directory || (mode, owner) == (before.mode, before.owner))
            }
            (before, current) => {
                current.is_none()
                    && before.is_none_or(|fingerprint| fingerprint.is_directory() != is_directory)
            }
        };
        let before = before.filter(|fingerprint| fingerprint.is_directory() == is_directory);
        // A directory that a file replaces is deleted first, so for a file the parent is checked.
        let directory = if is_directory { path } else { path.parent().unwrap_or(path) };
        let is_original_unchanged = is_original_unchanged
            && self.baseline.has_same_directory(&self.original, directory)?
            && self.is_source_unchanged(path)?;
        // Without root, the overlay's root directory could not be given the original's owner, so
        // owners are not compared.
        let has_same_owner = |other: &Fingerprint| {
            self.xattr_namespace == XattrNamespace::User || other.owner == after.owner
        };
        let has_same_metadata = |other: &Fingerprint| {
            committed_permissions(other.mode) == committed_permissions(after.mode)
                && has_same_owner(other)
        };
        let is_no_change = match &current {
            // The overlay copies up the directories above a changed file, without changing them.
            _ if is_directory && before.is_some_and(has_same_metadata) => {
                current.is_some() || !self.written.has_entries_beneath(path)
            }
            Some(current)
                if file_type(current) == file_type(written)
                    && has_same_metadata(&Fingerprint::of(current)) =>
            {
                (is_directory
                    || !is_original_unchanged
                    || Fingerprint::of(current).mtime == after.mtime)
                    && self.has_same_content(path, current, written)?
            }
            _ => false,
        };
        let obstacle = match file_type(written) {
            FileType::CharacterDevice
            | FileType::BlockDevice
            | FileType::Socket
            | FileType::Unknown
                if self.written.renamed_from(path).is_none() =>
            {
                Some(Obstacle::Special)
            }
            _ => (!is_original_unchanged).then_some(Obstacle::ChangedOutside),
        };
        let modes = before
            .filter(|fingerprint| FileType::from_raw_mode(fingerprint.mode) == file_type(written));
        let modes = modes
            .map(|fingerprint| (fingerprint.mode & 0o7777, committed_permissions(after.mode)))
            .filter(|(old, new)| old != new);
        let kind = if before.is_some() { ChangeKind::Changed } else { ChangeKind::New };
        Ok((!is_no_change).then(|| Change {
            path: path.into(),
            kind,
            is_folder: is_directory,
            modes,
            obstacle,
        }))
    }

    /// If the file at `path` moved with a renamed directory, whether the original still has it
    /// unmodified at its old path. Returns true for any other file.
    fn is_source_unchanged(&self, path: &Path) -> io::Result<bool> {
        let Some(source) = self.written.sources.get(path) else { return Ok(true) };
        let current = self.original.stat(source)?;
        Ok(self
            .baseline
            .get(source)
            .zip(current)
            .is_some_and(|(fingerprint, current)| fingerprint.is_unmodified(&current)))
    }

    fn has_same_content(&self, path: &Path, current: &Stat, written: &Stat) -> io::Result<bool> {
        let (tree, source) = self.content_location(path);
        match file_type(written) {
            _ if (current.st_dev, current.st_ino) == (written.st_dev, written.st_ino) => Ok(true),
            FileType::Symlink => Ok(self.original.read_link(path)? == tree.read_link(source)?),
            FileType::RegularFile if current.st_size != written.st_size => Ok(false),
            FileType::RegularFile => {
                let (mut task_file, mut original_file) =
                    (BufReader::new(tree.open_file(source)?), self.original.open_file(path)?);
                let mut original_chunk = Vec::new();
                loop {
                    let length = task_file.fill_buf()?.len();
                    original_chunk.clear();
                    original_file
                        .by_ref()
                        .take(length.max(1) as u64)
                        .read_to_end(&mut original_chunk)?;
                    if length == 0 || task_file.buffer() != original_chunk {
                        return Ok(task_file.buffer() == original_chunk);
                    }
                    task_file.consume(length);
                }
            }
            _ => Ok(true),
        }
    }

    /// The content at the path of `change`, first in the original and then after a commit. A file
    /// larger than `max_bytes` is not read.
    pub fn contents(&self, change: &Change, max_bytes: u64) -> Result<[Content; 2]> {
        let read = |(tree, path): (&Tree, &Path), exists: bool| -> io::Result<Content> {
            let Some(stat) = tree.stat(path)?.filter(|_| exists) else {
                return Ok(Content::None);
            };
            Ok(match file_type(&stat) {
                FileType::Symlink => Content::Link(tree.read_link(path)?),
                FileType::RegularFile if stat.st_size.cast_unsigned() > max_bytes => Content::Large,
                FileType::RegularFile => {
                    let mut bytes = Vec::new();
                    tree.open_file(path)?.take(max_bytes).read_to_end(&mut bytes)?;
                    Content::Bytes(bytes)
                }
                _ => Content::None,
            })
        };
        let read_both = || {
            io::Result::Ok([
                read((&self.original, &change.path), change.kind != ChangeKind::New)?,
                read(self.content_location(&change.path), change.kind != ChangeKind::Deleted)?,
            ])
        };
        read_both().io_context("read", &self.folder.source.join(&change.path))
    }
}

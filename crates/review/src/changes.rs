//! From an overlay's upper layer to a list of changes.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use serde::Serialize;

use crate::baseline::Stamp;
use crate::error::Doing;
use crate::tree::{Tree, kind};
use crate::written::is_whiteout;
use crate::{Layer, Marks, Result};

/// What became of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Kind {
    Deleted,
    New,
    Changed,
}

/// Why a change is not committed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    /// The original is no longer what it was when the task started.
    ChangedOutside,
    /// It is a device node or a socket, which is never carried over.
    Special,
    /// Applying it failed, with this error number.
    Failed(#[serde(skip)] i32),
    /// It is a deletion, and some write was not committed. The two may be one rename.
    Waiting,
}

/// One change. A folder that takes the place of a file, or the reverse, is two.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    /// Within its layer's folder.
    pub path: PathBuf,
    /// What became of it.
    pub kind: Kind,
    /// Whether it is a folder.
    pub is_folder: bool,
    /// The permissions that it had and is to have, if they differ.
    pub modes: Option<(u32, u32)>,
    /// Why it cannot be committed.
    pub obstacle: Option<Obstacle>,
}

/// What is at a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    /// Nothing, a folder or a special file.
    None,
    /// A link to that.
    Link(PathBuf),
    /// A file of which these are all the bytes.
    Bytes(Vec<u8>),
    /// A file that was too large to read.
    Large,
}

/// The permissions that a commit gives to a file that has `mode`.
pub(crate) fn permissions(mode: u32) -> u32 {
    // On a folder, setgid only passes the group on.
    mode & if FileType::from_raw_mode(mode) == FileType::Directory { 0o3777 } else { 0o777 }
}

impl Layer {
    /// What is left to commit, in the order of the paths.
    pub fn changes(&self) -> Result<Vec<Change>> {
        self.find_changes().doing("compare the changes with", &self.folder.source)
    }

    fn find_changes(&self) -> io::Result<Vec<Change>> {
        let written = &self.written.entries;
        let mut deleted = BTreeSet::new();
        for (path, status) in written {
            let is_folder = kind(status) == FileType::Directory;
            if is_whiteout(status)
                || self.baseline.get(path).is_some_and(|own| own.is_folder() != is_folder)
            {
                deleted.insert(&**path);
            }
            if !is_folder || self.written.replaced.contains(path) {
                deleted
                    .extend(self.baseline.beneath(path).filter(|own| !written.contains_key(*own)));
            }
        }
        let mut changes = Vec::new();
        for path in deleted.iter().filter(|path| !self.is_done(path, Kind::Deleted)) {
            changes
                .extend(self.deletion(path, written.get(*path).filter(|own| !is_whiteout(own)))?);
        }
        for (path, status) in
            written.iter().filter(|(path, own)| !is_whiteout(own) && !self.is_done(path, Kind::New))
        {
            changes.extend(self.writing(path, status)?);
        }
        changes.sort_by(|own, other| own.path.cmp(&other.path));
        Ok(changes)
    }

    /// `successor` is what the task has put in its place.
    pub(crate) fn deletion(
        &self,
        path: &Path,
        successor: Option<&Stat>,
    ) -> io::Result<Option<Change>> {
        let Some(now) = self.original.status(path)? else { return Ok(None) };
        let is_as_it_was = self.baseline.get(path).is_some_and(|own| own.holds_for(&now))
            && self.baseline.has_same_directory(&self.original, path)?;
        if !is_as_it_was && successor.is_some_and(|own| kind(own) == kind(&now)) {
            return Ok(None);
        }
        let (is_folder, obstacle) = (
            kind(&now) == FileType::Directory,
            (!is_as_it_was).then_some(Obstacle::ChangedOutside),
        );
        Ok(Some(Change {
            path: path.into(),
            kind: Kind::Deleted,
            is_folder,
            modes: None,
            obstacle,
        }))
    }

    pub(crate) fn writing(&self, path: &Path, written: &Stat) -> io::Result<Option<Change>> {
        let (after, is_folder) = (Stamp::of(written), kind(written) == FileType::Directory);
        let (before, now) = (self.baseline.get(path), self.original.status(path)?);
        let is_as_it_was = match (before, &now) {
            (Some(before), Some(now)) => {
                let Stamp { mode, owner, .. } = Stamp::of(now);
                before.holds_for(now)
                    && (!is_folder || (mode, owner) == (before.mode, before.owner))
            }
            (before, now) => now.is_none() && before.is_none_or(|own| own.is_folder() != is_folder),
        };
        let before = before.filter(|own| own.is_folder() == is_folder);
        // A directory that is in the way is deleted first, so the one around it is what counts.
        let directory = if is_folder { path } else { path.parent().unwrap_or(path) };
        let is_as_it_was = is_as_it_was
            && self.baseline.has_same_directory(&self.original, directory)?
            && self.is_source_as_it_was(path)?;
        // Without root, the top of the overlay could not be given the original's owner.
        let has_owner_of = |other: &Stamp| self.marks == Marks::User || other.owner == after.owner;
        let is_like = |other: &Stamp| {
            permissions(other.mode) == permissions(after.mode) && has_owner_of(other)
        };
        let is_no_change = match &now {
            // The overlay copies the folders above a change, as they are.
            _ if is_folder && before.is_some_and(is_like) => {
                now.is_some() || !self.written.has_entries_beneath(path)
            }
            Some(now) if kind(now) == kind(written) && is_like(&Stamp::of(now)) => {
                (is_folder || !is_as_it_was || Stamp::of(now).modified == after.modified)
                    && self.has_same_content(path, now, written)?
            }
            _ => false,
        };
        let obstacle = match kind(written) {
            FileType::CharacterDevice
            | FileType::BlockDevice
            | FileType::Socket
            | FileType::Unknown
                if self.written.renamed_from(path).is_none() =>
            {
                Some(Obstacle::Special)
            }
            _ => (!is_as_it_was).then_some(Obstacle::ChangedOutside),
        };
        let modes = before.filter(|own| FileType::from_raw_mode(own.mode) == kind(written));
        let modes = modes
            .map(|own| (own.mode & 0o7777, permissions(after.mode)))
            .filter(|(old, new)| old != new);
        let kind = if before.is_some() { Kind::Changed } else { Kind::New };
        Ok((!is_no_change).then(|| Change { path: path.into(), kind, is_folder, modes, obstacle }))
    }

    /// For a file that has moved with its directory, whether the original still has it unchanged.
    fn is_source_as_it_was(&self, path: &Path) -> io::Result<bool> {
        let Some(source) = self.written.sources.get(path) else { return Ok(true) };
        let now = self.original.status(source)?;
        Ok(self.baseline.get(source).zip(now).is_some_and(|(stamp, now)| stamp.holds_for(&now)))
    }

    fn has_same_content(&self, path: &Path, now: &Stat, written: &Stat) -> io::Result<bool> {
        let (tree, source) = self.content_of(path);
        match kind(written) {
            _ if (now.st_dev, now.st_ino) == (written.st_dev, written.st_ino) => Ok(true),
            FileType::Symlink => Ok(self.original.target(path)? == tree.target(source)?),
            FileType::RegularFile if now.st_size != written.st_size => Ok(false),
            FileType::RegularFile => {
                let (mut own, mut other) =
                    (BufReader::new(tree.file(source)?), self.original.file(path)?);
                let mut others = Vec::new();
                loop {
                    let length = own.fill_buf()?.len();
                    others.clear();
                    other.by_ref().take(length.max(1) as u64).read_to_end(&mut others)?;
                    if length == 0 || own.buffer() != others {
                        return Ok(own.buffer() == others);
                    }
                    own.consume(length);
                }
            }
            _ => Ok(true),
        }
    }

    /// What the original has at the path of `change`, and what it is to have, up to `most` bytes.
    pub fn contents(&self, change: &Change, most: u64) -> Result<[Content; 2]> {
        let of = |(tree, path): (&Tree, &Path), exists: bool| -> io::Result<Content> {
            let Some(status) = tree.status(path)?.filter(|_| exists) else {
                return Ok(Content::None);
            };
            Ok(match kind(&status) {
                FileType::Symlink => Content::Link(tree.target(path)?),
                FileType::RegularFile if status.st_size.cast_unsigned() > most => Content::Large,
                FileType::RegularFile => {
                    let mut bytes = Vec::new();
                    tree.file(path)?.take(most).read_to_end(&mut bytes)?;
                    Content::Bytes(bytes)
                }
                _ => Content::None,
            })
        };
        let both = || {
            io::Result::Ok([
                of((&self.original, &change.path), change.kind != Kind::New)?,
                of(self.content_of(&change.path), change.kind != Kind::Deleted)?,
            ])
        };
        both().doing("read", &self.folder.source.join(&change.path))
    }
}

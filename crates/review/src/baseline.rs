//! What was in a folder when its task started, by which a change from outside shows.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use crate::tree::{Tree, kind};

/// What changes whenever a file does. The order of its fields is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub mode: u32,
    pub owner: (u32, u32),
    inode: u64,
    size: i64,
    pub modified: (i64, u64),
    /// Not of a file with several names, where committing one of them would move it.
    changed: Option<(i64, u64)>,
    /// Of a directory only. A review that an older release made has none.
    #[serde(default)]
    born: Option<(i64, u32)>,
}

impl Stamp {
    pub fn of(status: &Stat) -> Self {
        Self {
            mode: status.st_mode,
            owner: (status.st_uid, status.st_gid),
            inode: status.st_ino,
            size: status.st_size,
            modified: (status.st_mtime, status.st_mtime_nsec),
            changed: (status.st_nlink == 1).then_some((status.st_ctime, status.st_ctime_nsec)),
            born: None,
        }
    }

    pub fn is_folder(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Directory
    }

    /// Whether `now` has the inode and type of this file, whatever has been done to it.
    pub fn is_of(&self, now: &Stat) -> bool {
        self.inode == now.st_ino && FileType::from_raw_mode(self.mode) == kind(now)
    }

    /// Whether `now` is still this file. A folder is, whatever has come and gone in it.
    pub fn holds_for(&self, now: &Stat) -> bool {
        let own = Self::of(now);
        match kind(now) {
            FileType::Directory => self.is_of(now),
            _ => {
                *self
                    == Self {
                        changed: self.changed.and(Some((now.st_ctime, now.st_ctime_nsec))),
                        ..own
                    }
            }
        }
    }
}

#[derive(Debug)]
pub struct Baseline(BTreeMap<PathBuf, Stamp>);

impl Baseline {
    /// Writes that of `tree` to `file`. A folder that is closed to us is closed to the task too.
    pub fn take(tree: &Tree, file: &Path) -> io::Result<()> {
        let mut stamps = Vec::new();
        let pass_closed = |error: io::Error| {
            if error.kind() == io::ErrorKind::PermissionDenied { Ok(()) } else { Err(error) }
        };
        tree.walk(
            |path, status| stamps.push((OsString::from(path), Stamp::of(status))),
            pass_closed,
        )?;
        for (path, stamp) in stamps.iter_mut().filter(|(_, stamp)| stamp.is_folder()) {
            stamp.born = match tree.birth_time(path.as_ref()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                born => born?,
            };
        }
        let mut file = File::create_new(file)?;
        file.write_all(&rmp_serde::to_vec(&stamps).map_err(io::Error::other)?)?;
        file.sync_all()
    }

    pub fn load(file: &Path) -> io::Result<Self> {
        let stamps: Vec<(OsString, Stamp)> =
            rmp_serde::from_slice(&fs::read(file)?).map_err(io::Error::other)?;
        Ok(Self(stamps.into_iter().map(|(path, stamp)| (path.into(), stamp)).collect()))
    }

    pub fn get(&self, path: &Path) -> Option<&Stamp> {
        self.0.get(path)
    }

    /// Whether the nearest directory at or above `path` that the task saw is still the same one.
    pub fn has_same_directory(&self, original: &Tree, path: &Path) -> io::Result<bool> {
        let stamp_of = |path| Some((path, self.get(path).filter(|stamp| stamp.is_folder())?));
        let Some((path, stamp)) = path.ancestors().find_map(stamp_of) else { return Ok(false) };
        Ok(original.status(path)?.is_some_and(|now| stamp.is_of(&now))
            && (stamp.born.is_none() || stamp.born == original.birth_time(path)?))
    }

    /// All that was beneath `folder`.
    pub fn beneath<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a Path> {
        let later = self.0.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        later.map(|(path, _)| &**path).take_while(move |path| path.starts_with(folder))
    }
}

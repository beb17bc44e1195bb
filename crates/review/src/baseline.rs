//! The baseline: the metadata of every file in a reviewed directory when the task started.
//!
//! Comparing it with the original shows whether something other than the task has changed a file
//! since.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use crate::tree::{Tree, file_type};

/// The metadata that changes whenever a file does. It is stored as a MessagePack array, so the
/// order of the fields must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub mode: u32,
    pub owner: (u32, u32),
    inode: u64,
    size: i64,
    pub mtime: (i64, u64),
    /// The ctime. It is left out for a file with several hard links, because committing a change to
    /// one of them would update the ctime of the others.
    ctime: Option<(i64, u64)>,
    /// The birth time, for directories only. Baselines from older releases do not have it.
    #[serde(default)]
    birth_time: Option<(i64, u32)>,
}

impl Fingerprint {
    pub fn of(stat: &Stat) -> Self {
        Self {
            mode: stat.st_mode,
            owner: (stat.st_uid, stat.st_gid),
            inode: stat.st_ino,
            size: stat.st_size,
            mtime: (stat.st_mtime, stat.st_mtime_nsec),
            ctime: (stat.st_nlink == 1).then_some((stat.st_ctime, stat.st_ctime_nsec)),
            birth_time: None,
        }
    }

    pub fn is_directory(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Directory
    }

    /// Whether `current` has this file's inode number and type, even if the file has been modified.
    pub fn is_same_inode(&self, current: &Stat) -> bool {
        self.inode == current.st_ino && FileType::from_raw_mode(self.mode) == file_type(current)
    }

    /// Whether `current` is this file, unmodified. A directory counts as unmodified even if entries
    /// have been added or removed.
    pub fn is_unmodified(&self, current: &Stat) -> bool {
        match file_type(current) {
            FileType::Directory => self.is_same_inode(current),
            _ => {
                let ctime = self.ctime.and(Some((current.st_ctime, current.st_ctime_nsec)));
                *self == Self { ctime, ..Self::of(current) }
            }
        }
    }
}

/// The fingerprint of each file, by its path relative to the reviewed directory.
#[derive(Debug)]
pub struct Baseline(BTreeMap<PathBuf, Fingerprint>);

impl Baseline {
    /// Writes the baseline of `tree` to `file`. A directory that this process may not list is
    /// skipped, because the task cannot list it either.
    pub fn record(tree: &Tree, file: &Path) -> io::Result<()> {
        let mut fingerprints = Vec::new();
        let ignore_denied = |error: io::Error| {
            if error.kind() == io::ErrorKind::PermissionDenied { Ok(()) } else { Err(error) }
        };
        tree.walk(
            |path, stat| fingerprints.push((OsString::from(path), Fingerprint::of(stat))),
            ignore_denied,
        )?;
        for (path, fingerprint) in
            fingerprints.iter_mut().filter(|(_, fingerprint)| fingerprint.is_directory())
        {
            fingerprint.birth_time = match tree.birth_time(path.as_ref()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                birth_time => birth_time?,
            };
        }
        let mut file = File::create_new(file)?;
        file.write_all(&rmp_serde::to_vec(&fingerprints).map_err(io::Error::other)?)?;
        file.sync_all()
    }

    pub fn load(file: &Path) -> io::Result<Self> {
        let fingerprints: Vec<(OsString, Fingerprint)> =
            rmp_serde::from_slice(&fs::read(file)?).map_err(io::Error::other)?;
        Ok(Self(
            fingerprints
                .into_iter()
                .map(|(path, fingerprint)| (path.into(), fingerprint))
                .collect(),
        ))
    }

    pub fn get(&self, path: &Path) -> Option<&Fingerprint> {
        self.0.get(path)
    }

    /// Finds the nearest directory at or above `path` that is in the baseline, and returns whether
    /// the original still has that same directory rather than a replacement.
    pub fn has_same_directory(&self, original: &Tree, path: &Path) -> io::Result<bool> {
        let directory_at =
            |path| Some((path, self.get(path).filter(|fingerprint| fingerprint.is_directory())?));
        let Some((path, fingerprint)) = path.ancestors().find_map(directory_at) else {
            return Ok(false);
        };
        Ok(original.stat(path)?.is_some_and(|current| fingerprint.is_same_inode(&current))
            && (fingerprint.birth_time.is_none()
                || fingerprint.birth_time == original.birth_time(path)?))
    }

    /// The paths that were beneath `directory`.
    pub fn beneath<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a Path> {
        let later = self.0.range::<Path, _>((Bound::Excluded(directory), Bound::Unbounded));
        later.map(|(path, _)| &**path).take_while(move |path| path.starts_with(directory))
    }
}

//! Reads an overlay's upper layer, to find what a task left at each path that it changed.
//!
//! When a task renames a directory of the original, the overlay copies nothing. It creates an empty
//! directory with a `redirect` attribute, through which the original's files appear at the new
//! path.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};

use crate::XattrNamespace;
use crate::baseline::Baseline;
use crate::tree::{self, Tree, file_type};

#[derive(Debug, Default)]
pub(crate) struct WrittenEntries {
    /// The entries of the upper layer, including whiteouts, and the files that moved with a renamed
    /// directory.
    pub entries: BTreeMap<PathBuf, Stat>,
    /// The directories that hide everything that the original has at the same path.
    pub replaced: HashSet<PathBuf>,
    /// For each directory of the upper layer, the original's directory whose entries appear in it.
    origins: HashMap<PathBuf, PathBuf>,
    /// For each moved entry that is not in the upper layer, its path in the original.
    pub sources: HashMap<PathBuf, PathBuf>,
    /// The reverse of `sources`.
    pub destinations: HashMap<PathBuf, PathBuf>,
}

impl WrittenEntries {
    pub fn read(
        upper: &Tree,
        original: &Tree,
        baseline: &Baseline,
        xattr_namespace: XattrNamespace,
    ) -> io::Result<Self> {
        let mut written = Self::default();
        upper.walk(|path, stat| _ = written.entries.insert(path.to_owned(), *stat), Err)?;

        let mut origins = HashMap::from([(PathBuf::new(), PathBuf::new())]);
        let mut moved = Vec::new();
        for (path, _) in
            written.entries.iter().filter(|(_, entry)| file_type(entry) == FileType::Directory)
        {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
            let directory = upper.open_directory(path)?;
            let redirect = overlay_xattr(&directory, xattr_namespace, "redirect")?;
            let name = redirect.as_deref().map_or(name, OsStr::from_bytes);
            let origin = match Path::new(name).strip_prefix("/") {
                _ if overlay_xattr(&directory, xattr_namespace, "opaque")?
                    .is_some_and(|value| value == b"y") =>
                {
                    None
                }
                Ok(from_root) => Some(from_root.to_owned()),
                Err(_) => origins.get(parent).map(|origin| origin.join(name)),
            };
            let is_in_place = origin.as_ref() == Some(path) && !written.replaced.contains(parent);
            if !is_in_place {
                written.replaced.insert(path.clone());
                moved.extend(origin.clone().map(|origin| (path.clone(), origin)));
            }
            origins.extend(origin.map(|origin| (path.clone(), origin)));
        }

        let mut found = Vec::new();
        for (directory, origin) in &moved {
            for source in baseline.beneath(origin) {
                let relative = source.strip_prefix(origin).map_err(io::Error::other)?;
                let first = relative.iter().next().unwrap_or_default();
                // If the upper layer has this name, it either hides the file or is a directory with
                // its own origin.
                if !written.entries.contains_key(&directory.join(first)) {
                    found.push((directory.join(relative), source));
                }
            }
        }
        written.origins = origins;
        for (path, source) in found {
            written.add_moved(path, source, original, baseline)?;
        }
        Ok(written)
    }

    fn add_moved(
        &mut self,
        path: PathBuf,
        source: &Path,
        original: &Tree,
        baseline: &Baseline,
    ) -> io::Result<()> {
        let is_same_file = |stat: &Stat| {
            baseline.get(source).is_some_and(|fingerprint| fingerprint.is_same_inode(stat))
        };
        let (source, stat) = match original.stat(source)? {
            Some(stat) if is_same_file(&stat) => (source, Some(stat)),
            other => match original.stat(&path)?.filter(is_same_file) {
                // An earlier commit has already moved the file to its new path.
                Some(stat) => (&*path, Some(stat)),
                None => (source, other),
            },
        };
        if let Some(stat) = stat {
            self.entries.insert(path.clone(), stat);
            self.destinations.insert(source.into(), path.clone());
            self.sources.insert(path.clone(), source.into());
        }
        Ok(())
    }

    /// The path that the upper layer's entry at `path` had before it or a directory above it was
    /// renamed. This is `path` itself if no directory was renamed.
    pub fn origin_of(&self, path: &Path) -> PathBuf {
        let in_parent = || Some(self.origins.get(path.parent()?)?.join(path.file_name()?));
        self.origins.get(path).cloned().or_else(in_parent).unwrap_or_else(|| path.into())
    }

    pub fn has_entries_beneath(&self, directory: &Path) -> bool {
        let mut later =
            self.entries.range::<Path, _>((Bound::Excluded(directory), Bound::Unbounded));
        later.next().is_some_and(|(path, _)| path.starts_with(directory))
    }

    /// The path in the original from which a commit can rename the file at `path` into place.
    ///
    /// Returns `None` if the task has put another file at the old path, because that change must
    /// still be compared with the original file.
    pub fn renamed_from(&self, path: &Path) -> Option<&Path> {
        let is_vacated = |source: &&PathBuf| self.entries.get(*source).is_none_or(is_whiteout);
        self.sources.get(path).filter(is_vacated).map(PathBuf::as_path)
    }
}

/// Whether the file is a whiteout, with which an overlay marks a deleted path.
pub(crate) fn is_whiteout(stat: &Stat) -> bool {
    file_type(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

/// Reads one of the overlay's own extended attributes.
fn overlay_xattr(
    directory: &OwnedFd,
    xattr_namespace: XattrNamespace,
    name: &str,
) -> io::Result<Option<Vec<u8>>> {
    let namespace = if xattr_namespace == XattrNamespace::User { "user" } else { "trusted" };
    tree::get_xattr(directory, format!("{namespace}.overlay.{name}"))
}

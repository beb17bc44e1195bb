//! What a task left at each path that it changed, read from the overlay's upper layer.
//!
//! When a task renames a directory of the original, the overlay copies nothing. It makes an empty
//! directory with a `redirect` attribute, through which the original's files show at the new path.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};

use crate::Marks;
use crate::baseline::Baseline;
use crate::tree::{self, Tree, kind};

#[derive(Debug, Default)]
pub(crate) struct Written {
    /// What is in the upper layer, whiteouts too, and what has moved with a renamed directory.
    pub entries: BTreeMap<PathBuf, Stat>,
    /// The directories in which nothing shows of what the original has at their path.
    pub replaced: HashSet<PathBuf>,
    /// For each directory of the upper layer, the original's directory that shows through it.
    origins: HashMap<PathBuf, PathBuf>,
    /// For each moved entry that is not in the upper layer, its path in the original.
    pub sources: HashMap<PathBuf, PathBuf>,
    /// The reverse of `sources`.
    pub destinations: HashMap<PathBuf, PathBuf>,
}

impl Written {
    pub fn read(
        upper: &Tree,
        original: &Tree,
        baseline: &Baseline,
        marks: Marks,
    ) -> io::Result<Self> {
        let mut written = Self::default();
        upper.walk(|path, status| _ = written.entries.insert(path.to_owned(), *status), Err)?;

        let mut origins = HashMap::from([(PathBuf::new(), PathBuf::new())]);
        let mut moved = Vec::new();
        for (path, _) in
            written.entries.iter().filter(|(_, entry)| kind(entry) == FileType::Directory)
        {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
            let directory = upper.folder(path)?;
            let redirect = attribute(&directory, marks, "redirect")?;
            let name = redirect.as_deref().map_or(name, OsStr::from_bytes);
            let origin = match Path::new(name).strip_prefix("/") {
                _ if attribute(&directory, marks, "opaque")?.is_some_and(|value| value == b"y") => {
                    None
                }
                Ok(from_top) => Some(from_top.to_owned()),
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
                let inside = source.strip_prefix(origin).map_err(io::Error::other)?;
                let first = inside.iter().next().unwrap_or_default();
                // An entry of the upper layer hides it, or is a directory with an origin of its own.
                if !written.entries.contains_key(&directory.join(first)) {
                    found.push((directory.join(inside), source));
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
        let is_the_file =
            |status: &Stat| baseline.get(source).is_some_and(|stamp| stamp.is_of(status));
        let (source, status) = match original.status(source)? {
            Some(status) if is_the_file(&status) => (source, Some(status)),
            other => match original.status(&path)?.filter(is_the_file) {
                // An earlier commit has moved it.
                Some(status) => (&*path, Some(status)),
                None => (source, other),
            },
        };
        if let Some(status) = status {
            self.entries.insert(path.clone(), status);
            self.destinations.insert(source.into(), path.clone());
            self.sources.insert(path.clone(), source.into());
        }
        Ok(())
    }

    /// Where the entry at `path` of the upper layer was before its directory was renamed, if it was.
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
    /// It has none if the task has put something else there, which needs the original to compare with.
    pub fn renamed_from(&self, path: &Path) -> Option<&Path> {
        let is_vacated = |source: &&PathBuf| self.entries.get(*source).is_none_or(is_whiteout);
        self.sources.get(path).filter(is_vacated).map(PathBuf::as_path)
    }
}

pub(crate) fn is_whiteout(status: &Stat) -> bool {
    kind(status) == FileType::CharacterDevice && status.st_rdev == 0
}

/// One of the overlay's own extended attributes.
fn attribute(directory: &OwnedFd, marks: Marks, name: &str) -> io::Result<Option<Vec<u8>>> {
    let namespace = if marks == Marks::User { "user" } else { "trusted" };
    tree::attribute(directory, format!("{namespace}.overlay.{name}"))
}

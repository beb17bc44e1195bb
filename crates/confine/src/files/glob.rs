//! Expands the glob in a file rule against the files that exist when the task starts.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags};
use wasmlsm_longpath::MAX_PATH;
use wasmlsm_policy::FileKind;
use wasmlsm_policy::path::Segment;

use super::tree::{FileTree, is_missing};

/// The maximum number of directory entries that are examined for one glob.
const MAX_ENTRIES: usize = 1_000_000;

/// The paths that match `segments`, as the guest would write them, with symlinks unresolved.
///
/// A wildcard never matches a directory in `sealed`, and `**` does not descend through a symlink. A
/// literal name does both.
pub(super) fn expand(
    tree: &FileTree,
    segments: &[Segment],
    sealed: &[&Path],
) -> io::Result<BTreeSet<PathBuf>> {
    let mut matches = BTreeSet::new();
    walk(tree, segments, sealed, |path, index| {
        matches.extend((index == segments.len()).then(|| path.into()));
        Ok(())
    })?;
    Ok(matches)
}

/// Calls `visit` with each path that matches a prefix of `segments`, and the length of that prefix.
pub(super) fn walk(
    tree: &FileTree,
    segments: &[Segment],
    sealed: &[&Path],
    mut visit: impl FnMut(&Path, usize) -> io::Result<()>,
) -> io::Result<()> {
    let mut seen = BTreeSet::new();
    let mut entries = 0;
    let mut pending = vec![(PathBuf::from("/"), 0)];
    while let Some((path, index)) = pending.pop() {
        visit(&path, index)?;
        let Some(segment) = segments.get(index) else { continue };
        if let Segment::Name(name) = segment {
            pending.push((path.join(name), index + 1));
            continue;
        }
        if !seen.insert((path.clone(), index)) {
            continue;
        }
        let is_last = index + 1 == segments.len();
        if *segment == Segment::Deep && !is_last {
            pending.push((path.clone(), index + 1));
        }
        for (name, is_directory) in list(tree, &path, sealed)? {
            entries += 1;
            if entries > MAX_ENTRIES {
                return Err(io::Error::other(format!(
                    "matching it would examine over {MAX_ENTRIES} directory entries"
                )));
            }
            if *segment == Segment::Deep && is_directory {
                pending.push((path.join(&name), index));
            }
            if (*segment != Segment::Deep || is_last) && segment.matches(&name.to_string_lossy()) {
                pending.push((path.join(&name), index + 1));
            }
        }
    }
    Ok(())
}

/// The entries of `directory`, each with whether it is a directory itself.
fn list(tree: &FileTree, directory: &Path, sealed: &[&Path]) -> io::Result<Vec<(OsString, bool)>> {
    let directory = match tree.resolve(directory) {
        Ok(found) if found.kind == FileKind::Dir => found.path,
        Err(error) if !is_missing(&error) => return Err(error),
        _ => return Ok(Vec::new()),
    };
    let mut names = Vec::new();
    for entry in Dir::new(wasmlsm_longpath::open(&directory, OFlags::DIRECTORY, Mode::empty())?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let path = directory.join(name);
        if name == "." || name == ".." || sealed.contains(&&*path) {
            continue;
        }
        if path.as_os_str().len() > MAX_PATH {
            return Err(io::Error::other(format!(
                "matching it would examine a path of over {MAX_PATH} bytes"
            )));
        }
        let is_directory = match entry.file_type() {
            FileType::Unknown => wasmlsm_longpath::is_directory(&path)?,
            known => known == FileType::Directory,
        };
        names.push((name.into(), is_directory));
    }
    Ok(names)
}

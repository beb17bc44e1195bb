//! Expands the pattern of a rule, once.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags};
use wasmlsm_longpath::MAX_PATH;
use wasmlsm_policy::FileKind;
use wasmlsm_policy::path::Segment;

use super::tree::{Tree, is_missing};

/// The most folder entries that one pattern may have looked at.
const MAX_ENTRIES: usize = 1_000_000;

/// The paths that match `segments`, as the guest would write them.
///
/// No pattern matches one of `closed`, or `**` goes through a link: only a name does.
pub(super) fn expand(
    tree: &Tree,
    segments: &[Segment],
    closed: &[&Path],
) -> io::Result<BTreeSet<PathBuf>> {
    let mut matches = BTreeSet::new();
    walk(tree, segments, closed, |path, at| {
        matches.extend((at == segments.len()).then(|| path.into()));
        Ok(())
    })?;
    Ok(matches)
}

/// Calls `visit` with each path that matches the first segments, and with the index of the next.
pub(super) fn walk(
    tree: &Tree,
    segments: &[Segment],
    closed: &[&Path],
    mut visit: impl FnMut(&Path, usize) -> io::Result<()>,
) -> io::Result<()> {
    let mut seen = BTreeSet::new();
    let mut entries = 0;
    let mut pending = vec![(PathBuf::from("/"), 0)];
    while let Some((path, at)) = pending.pop() {
        visit(&path, at)?;
        let Some(segment) = segments.get(at) else { continue };
        if let Segment::Name(name) = segment {
            pending.push((path.join(name), at + 1));
            continue;
        }
        if !seen.insert((path.clone(), at)) {
            continue;
        }
        let is_last = at + 1 == segments.len();
        if *segment == Segment::Deep && !is_last {
            pending.push((path.clone(), at + 1));
        }
        for (name, is_folder) in list(tree, &path, closed)? {
            entries += 1;
            if entries > MAX_ENTRIES {
                return Err(io::Error::other(format!("it searches over {MAX_ENTRIES} names")));
            }
            if *segment == Segment::Deep && is_folder {
                pending.push((path.join(&name), at));
            }
            if (*segment != Segment::Deep || is_last) && segment.matches(&name.to_string_lossy()) {
                pending.push((path.join(&name), at + 1));
            }
        }
    }
    Ok(())
}

/// The names in `folder`, each with whether it is a folder itself.
fn list(tree: &Tree, folder: &Path, closed: &[&Path]) -> io::Result<Vec<(OsString, bool)>> {
    let folder = match tree.resolve(folder) {
        Ok(found) if found.kind == FileKind::Dir => found.path,
        Err(error) if !is_missing(&error) => return Err(error),
        _ => return Ok(Vec::new()),
    };
    let mut names = Vec::new();
    for entry in Dir::new(wasmlsm_longpath::open(&folder, OFlags::DIRECTORY, Mode::empty())?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let path = folder.join(name);
        if name == "." || name == ".." || closed.contains(&&*path) {
            continue;
        }
        if path.as_os_str().len() > MAX_PATH {
            return Err(io::Error::other(format!("it searches a path of over {MAX_PATH} bytes")));
        }
        let is_folder = match entry.file_type() {
            FileType::Unknown => wasmlsm_longpath::is_directory(&path)?,
            known => known == FileType::Directory,
        };
        names.push((name.into(), is_folder));
    }
    Ok(names)
}

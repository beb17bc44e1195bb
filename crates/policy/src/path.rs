//! Paths as the guest sees them: normalization, symlink resolution in user space, and glob
//! patterns.

use std::io;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

#[allow(deprecated)]
pub use crate::deprecated::KERNEL_FOLDERS;

/// The mount points of the kernel's file systems. A Wasm guest can access them only through a rule
/// that names them, not through a rule on `/`.
pub const KERNEL_DIRECTORIES: [&str; 2] = ["/proc", "/sys"];

/// The directory whose rule also lets a native program list the network interfaces. A rule for a
/// parent directory does not, so it never makes this one redundant.
pub const INTERFACE_DIRECTORY: &str = "/sys/class/net";

/// The paths by which rules name a task's own streams, in the order of their descriptors.
pub const STANDARD_STREAMS: [&str; 3] = ["/dev/stdin", "/dev/stdout", "/dev/stderr"];

/// The maximum length of a rule's path, which is also Linux's limit for a path.
pub const MAX_PATH_BYTES: usize = 4095;

/// A placeholder for a working directory that is not known yet. It contains NUL characters, so no
/// absolute path in a rule can be beneath it.
pub(crate) const UNKNOWN_CWD: &str = "/\0/\0/\0/\0/\0/\0/\0/\0";

/// The maximum number of symlinks to follow in one path. Linux has the same limit.
const MAX_SYMLINKS: usize = 40;

/// The index in [`STANDARD_STREAMS`] of the stream that `path` names. Stdout, for example, is also
/// called `/dev/fd/1` and `/proc/self/fd/1`.
pub fn standard_stream(path: &Path) -> Option<usize> {
    let number = path.strip_prefix("/dev/fd").or(path.strip_prefix("/proc/self/fd"));
    match number {
        Ok(number) => ["0", "1", "2"].iter().position(|name| number == Path::new(name)),
        Err(_) => STANDARD_STREAMS.iter().position(|name| path == Path::new(name)),
    }
}

/// Joins `path` to `base`, and removes `.` and `..` lexically, so that no symlink can influence the
/// result.
pub fn absolute(base: &Path, path: &Path) -> PathBuf {
    let mut joined = PathBuf::from("/");
    for component in base.components().chain(path.components()) {
        match component {
            Component::ParentDir => drop(joined.pop()),
            Component::CurDir => {}
            other => joined.push(other),
        }
    }
    joined
}

/// Resolves `path` from `base` to a path without symlinks. `base` must contain no symlinks itself.
///
/// `read_link` returns the target of a symlink, or `None` for any other file. An error from it ends
/// the resolution.
pub fn resolve(
    base: &Path,
    path: &Path,
    mut read_link: impl FnMut(&Path) -> io::Result<Option<PathBuf>>,
) -> io::Result<PathBuf> {
    let reversed_components =
        |path: &Path| path.iter().rev().map(PathBuf::from).collect::<Vec<_>>();
    let mut resolved = base.to_path_buf();
    let mut pending = reversed_components(path);
    let mut symlinks_followed = 0;
    while let Some(component) = pending.pop() {
        resolved = absolute(&resolved, &component);
        if component.file_name().is_none() {
            continue;
        }
        if let Some(target) = read_link(&resolved)? {
            symlinks_followed += 1;
            if symlinks_followed > MAX_SYMLINKS {
                return Err(io::Error::other("too many levels of symbolic links"));
            }
            resolved.pop();
            pending.extend(reversed_components(&target));
        }
    }
    Ok(resolved)
}

/// One component of a path pattern.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Segment {
    /// A literal file name.
    Name(String),
    /// A file name that contains the wildcards `*` or `?`.
    Wild(#[serde(with = "as_text")] WildMatch),
    /// `**`, which matches any number of directories.
    Deep,
}

/// Serializes a `WildMatch` as the text of its pattern.
mod as_text {
    use serde::{Deserialize, Deserializer, Serializer};
    use wildmatch::WildMatch;

    pub fn serialize<S: Serializer>(pattern: &WildMatch, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(pattern)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<WildMatch, D::Error> {
        String::deserialize(deserializer).map(|text| WildMatch::new(&text))
    }
}

impl Segment {
    pub(crate) fn new(name: &str, literal: bool) -> Self {
        match name {
            _ if literal || !name.contains(['*', '?']) => Self::Name(name.into()),
            "**" => Self::Deep,
            _ => Self::Wild(WildMatch::new(name)),
        }
    }

    /// Whether this segment matches the file name `name`.
    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Name(literal) => literal == name,
            Self::Wild(pattern) => pattern.matches(name),
            Self::Deep => true,
        }
    }
}

/// Whether every path that `inner` can match is at or beneath a path that `outer` matches.
pub(crate) fn covers(outer: &[Segment], inner: &[Segment]) -> bool {
    // `reached[n]` says whether the segments of `outer` so far can match the first `n` of `inner`.
    let mut reached = vec![false; inner.len() + 1];
    reached[0] = true;
    for (index, segment) in outer.iter().enumerate() {
        // A final `**` matches the contents of a directory, but not the directory itself.
        if *segment == Segment::Deep && index + 1 < outer.len() {
            for position in 1..reached.len() {
                reached[position] |= reached[position - 1];
            }
            continue;
        }
        for position in (0..inner.len()).rev() {
            reached[position + 1] = reached[position]
                && match &inner[position] {
                    Segment::Name(name) => segment.matches(name),
                    pattern => pattern == segment || segment.matches("\0"),
                };
        }
        reached[0] = false;
    }
    reached.contains(&true)
}

/// Whether some file could be at or beneath a match of both patterns. Two segments with wildcards
/// are assumed to overlap.
pub(crate) fn may_overlap(first: &[Segment], second: &[Segment]) -> bool {
    let has_same_depth =
        |pair: &(&Segment, &Segment)| !matches!(pair, (Segment::Deep, _) | (_, Segment::Deep));
    first.iter().zip(second).take_while(has_same_depth).all(|pair| match pair {
        (Segment::Name(name), other) | (other, Segment::Name(name)) => other.matches(name),
        _ => true,
    })
}

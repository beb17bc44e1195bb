//! Guest paths: patterns, and following symbolic links without the kernel's help.

use std::io;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// Where the kernel's own files are, which a Wasm guest reaches only by a rule that names them.
pub const KERNEL_FOLDERS: [&str; 2] = ["/proc", "/sys"];

/// Linux gives up after this many links too.
const MAX_LINKS: usize = 40;

/// `path` from `base`, with `.` and `..` taken as text, so that no link can steer them.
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

/// The path with no link in it that `path` leads to from `base`, which must have none itself.
///
/// `read_link` gives the target of a link, or `None` for anything else. Its errors end the walk.
pub fn resolve(
    base: &Path,
    path: &Path,
    mut read_link: impl FnMut(&Path) -> io::Result<Option<PathBuf>>,
) -> io::Result<PathBuf> {
    let backwards = |path: &Path| path.iter().rev().map(PathBuf::from).collect::<Vec<_>>();
    let mut resolved = base.to_path_buf();
    let mut pending = backwards(path);
    let mut links = 0;
    while let Some(step) = pending.pop() {
        resolved = absolute(&resolved, &step);
        if step.file_name().is_none() {
            continue;
        }
        if let Some(target) = read_link(&resolved)? {
            links += 1;
            if links > MAX_LINKS {
                return Err(io::Error::other("too many levels of symbolic links"));
            }
            resolved.pop();
            pending.extend(backwards(&target));
        }
    }
    Ok(resolved)
}

/// One name in a pattern.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Segment {
    /// That very name.
    Name(String),
    /// A name with `*` or `?` in it.
    Wild(#[serde(with = "as_text")] WildMatch),
    /// `**`: any number of folders.
    Deep,
}

mod as_text {
    use serde::{Deserialize, Deserializer, Serializer};
    use wildmatch::WildMatch;

    pub fn serialize<S: Serializer>(pattern: &WildMatch, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(pattern)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<WildMatch, D::Error> {
        String::deserialize(from).map(|text| WildMatch::new(&text))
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

    /// Whether this segment can stand for `name`.
    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Wild(pattern) => pattern.matches(name),
            Self::Deep => true,
        }
    }
}

/// Whether all that `inner` can match is at or beneath something that `outer` matches.
pub(crate) fn covers(outer: &[Segment], inner: &[Segment]) -> bool {
    let mut reached = vec![false; inner.len() + 1];
    reached[0] = true;
    for (index, segment) in outer.iter().enumerate() {
        // A final `**` stands for what is inside a folder, not for the folder.
        if *segment == Segment::Deep && index + 1 < outer.len() {
            for at in 1..reached.len() {
                reached[at] |= reached[at - 1];
            }
            continue;
        }
        for at in (0..inner.len()).rev() {
            reached[at + 1] = reached[at]
                && match &inner[at] {
                    Segment::Name(name) => segment.matches(name),
                    pattern => pattern == segment || segment.matches("\0"),
                };
        }
        reached[0] = false;
    }
    reached.contains(&true)
}

/// Whether some file may be at or beneath a match of both. Two wild names are taken to meet.
pub(crate) fn may_meet(own: &[Segment], other: &[Segment]) -> bool {
    let is_level =
        |pair: &(&Segment, &Segment)| !matches!(pair, (Segment::Deep, _) | (_, Segment::Deep));
    own.iter().zip(other).take_while(is_level).all(|pair| match pair {
        (Segment::Name(name), other) | (other, Segment::Name(name)) => other.matches(name),
        _ => true,
    })
}

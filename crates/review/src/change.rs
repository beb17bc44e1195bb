//! The types that describe one change of a review. `wasmlsm` prints their serialized names as JSON.

use std::path::PathBuf;

use rustix::fs::FileType;
use serde::Serialize;

/// One change to one path. Replacing a file with a directory, or the reverse, is two changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    /// The path, relative to the reviewed directory.
    pub path: PathBuf,
    /// What the task did to the path.
    pub kind: ChangeKind,
    /// Whether the path is a directory.
    pub is_folder: bool,
    /// The old and the new permission bits, if they differ.
    pub modes: Option<(u32, u32)>,
    /// The reason why the change cannot be committed, if there is one.
    pub obstacle: Option<Obstacle>,
}

/// What a task did to a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    /// The task deleted the path.
    Deleted,
    /// The task created the path.
    New,
    /// The task changed the content or the metadata at the path.
    Changed,
}

/// The reason why a change is not committed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    /// Something else has changed the original since the task started.
    ChangedOutside,
    /// The file is a device node or a socket. Those are never committed.
    Special,
    /// Applying the change failed with this errno.
    Failed(#[serde(skip)] i32),
    /// The change is a deletion, and some write was not committed. The two may be the halves of one
    /// rename, so deleting could lose the file.
    Waiting,
}

/// The content at a path, for showing a diff.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    /// The path does not exist, or is a directory or a special file.
    None,
    /// A symlink with this target.
    Link(PathBuf),
    /// A regular file with these bytes.
    Bytes(Vec<u8>),
    /// A regular file that was too large to read.
    Large,
}

/// The permission bits that a commit gives to a file whose mode is `mode`. Setuid is never kept.
pub(crate) fn committed_permissions(mode: u32) -> u32 {
    // A directory keeps its sticky bit, and its setgid bit, which only makes entries inherit its
    // group.
    mode & if FileType::from_raw_mode(mode) == FileType::Directory { 0o3777 } else { 0o777 }
}

//! The file operations that a workload can perform, and the rights that each one requires.

use std::path::Path;

use crate::Rights;

/// The type of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum FileKind {
    Regular,
    Dir,
    Symlink,
    Socket,
    Fifo,
    Char,
    Block,
}

/// An operation that a workload performs on a file.
#[derive(Debug, Clone, Copy, Hash)]
#[allow(missing_docs)]
pub enum FileOp<'a> {
    /// Opens, lists or truncates an existing file.
    Use { path: &'a Path, rights: Rights },
    /// Creates a file, and opens it with `rights`.
    Create { path: &'a Path, kind: FileKind, rights: Rights },
    /// Removes a file or a directory.
    Remove { path: &'a Path, kind: FileKind },
    /// Renames a file. `replaces` is the type of the file that already exists at `to`, if any.
    Rename { from: &'a Path, to: &'a Path, kind: FileKind, replaces: Option<FileKind> },
    /// Creates a hard link at `to` for the file at `from`.
    Link { from: &'a Path, to: &'a Path, kind: FileKind },
    /// Sets the timestamps of a file.
    SetTimes { path: &'a Path, kind: FileKind },
}

impl FileKind {
    /// The file type that is encoded in `st_mode`.
    pub fn from_mode(mode: u32) -> Self {
        match mode & 0o170_000 {
            0o040_000 => Self::Dir,
            0o120_000 => Self::Symlink,
            0o140_000 => Self::Socket,
            0o010_000 => Self::Fifo,
            0o020_000 => Self::Char,
            0o060_000 => Self::Block,
            _ => Self::Regular,
        }
    }

    fn create_right(self) -> Rights {
        match self {
            Self::Regular => Rights::MAKE_FILE,
            Self::Dir => Rights::MAKE_DIR,
            Self::Symlink => Rights::MAKE_SYMLINK,
            Self::Socket => Rights::MAKE_SOCKET,
            Self::Fifo => Rights::MAKE_FIFO,
            Self::Char => Rights::MAKE_CHAR,
            Self::Block => Rights::MAKE_BLOCK,
        }
    }

    fn remove_right(self) -> Rights {
        match self {
            Self::Dir => Rights::REMOVE_DIR,
            _ => Rights::REMOVE_FILE,
        }
    }

    /// The rights that apply to a file of this type.
    pub fn rights(self) -> Rights {
        match self {
            Self::Dir => Rights::all(),
            _ => Rights::ON_FILE,
        }
    }
}

/// The parent directory of `path`. The root is its own parent.
pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl<'a> FileOp<'a> {
    /// The path that the operation acts on. For a rename or a hard link, this is the source.
    pub fn path(self) -> &'a Path {
        match self {
            Self::Use { path, .. }
            | Self::Create { path, .. }
            | Self::Remove { path, .. }
            | Self::SetTimes { path, .. } => path,
            Self::Rename { from, .. } | Self::Link { from, .. } => from,
        }
    }

    /// The rights that the operation requires, each with the path on which it requires them.
    pub fn required_rights(self) -> impl Iterator<Item = (&'a Path, Rights)> {
        let move_rights =
            |from: &'a Path, source_rights: Rights, to: &'a Path, target_rights: Rights| {
                let (source, target) = (parent(from), parent(to));
                match source == target {
                    true => ((source, source_rights | target_rights), None),
                    false => (
                        (source, source_rights | Rights::REFER),
                        Some((target, target_rights | Rights::REFER)),
                    ),
                }
            };
        let (first, second) = match self {
            Self::Use { path, rights } => ((path, rights), None),
            Self::Create { path, kind, rights } => {
                ((parent(path), kind.create_right() | rights), None)
            }
            Self::Remove { path, kind } => ((parent(path), kind.remove_right()), None),
            Self::SetTimes { path, .. } => ((path, Rights::WRITE), None),
            Self::Link { from, to, kind } => {
                move_rights(from, Rights::empty(), to, kind.create_right())
            }
            Self::Rename { from, to, kind, replaces } => {
                let replace = replaces.map_or(Rights::empty(), FileKind::remove_right);
                move_rights(from, kind.remove_right(), to, kind.create_right() | replace)
            }
        };
        [first].into_iter().chain(second)
    }
}

//! What a workload does to a file, and the rights that each such operation takes.

use std::path::Path;

use crate::Rights;

/// What a name in a folder stands for.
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

/// Something that a workload does to a file.
#[derive(Debug, Clone, Copy, Hash)]
#[allow(missing_docs)]
pub enum FileOp<'a> {
    /// Opens, lists or truncates what exists.
    Use {
        path: &'a Path,
        rights: Rights,
    },
    /// Makes something, and opens it for `rights`.
    Create {
        path: &'a Path,
        kind: FileKind,
        rights: Rights,
    },
    Remove {
        path: &'a Path,
        kind: FileKind,
    },
    Rename {
        from: &'a Path,
        to: &'a Path,
        kind: FileKind,
        replaces: Option<FileKind>,
    },
    Link {
        from: &'a Path,
        to: &'a Path,
        kind: FileKind,
    },
    SetTimes {
        path: &'a Path,
        kind: FileKind,
    },
}

impl FileKind {
    /// The kind that the `st_mode` of a file says.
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

    fn make(self) -> Rights {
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

    fn remove(self) -> Rights {
        match self {
            Self::Dir => Rights::REMOVE_DIR,
            _ => Rights::REMOVE_FILE,
        }
    }

    /// The rights that mean something on a file of this kind.
    pub fn rights(self) -> Rights {
        match self {
            Self::Dir => Rights::all(),
            _ => Rights::ON_FILE,
        }
    }
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl<'a> FileOp<'a> {
    /// What it is done to.
    pub fn path(self) -> &'a Path {
        match self {
            Self::Use { path, .. }
            | Self::Create { path, .. }
            | Self::Remove { path, .. }
            | Self::SetTimes { path, .. } => path,
            Self::Rename { from, .. } | Self::Link { from, .. } => from,
        }
    }

    /// The rights that it takes, each with the path that must have them.
    pub fn needs(self) -> impl Iterator<Item = (&'a Path, Rights)> {
        let moving = |from: &'a Path, leave: Rights, to: &'a Path, enter: Rights| {
            let (source, target) = (parent(from), parent(to));
            match source == target {
                true => ((source, leave | enter), None),
                false => ((source, leave | Rights::REFER), Some((target, enter | Rights::REFER))),
            }
        };
        let (first, second) = match self {
            Self::Use { path, rights } => ((path, rights), None),
            Self::Create { path, kind, rights } => ((parent(path), kind.make() | rights), None),
            Self::Remove { path, kind } => ((parent(path), kind.remove()), None),
            Self::SetTimes { path, .. } => ((path, Rights::WRITE), None),
            Self::Link { from, to, kind } => moving(from, Rights::empty(), to, kind.make()),
            Self::Rename { from, to, kind, replaces } => {
                let replace = replaces.map_or(Rights::empty(), FileKind::remove);
                moving(from, kind.remove(), to, kind.make() | replace)
            }
        };
        [first].into_iter().chain(second)
    }
}

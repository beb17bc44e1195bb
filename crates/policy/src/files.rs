//! The verdict for a file operation, once rules have been resolved to paths with no link in them.
//!
//! It is the verdict that Landlock, our mounts and the BPF LSM reach together.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Rights;

/// The rights on every path of one container.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FileAccess {
    // `OsString`, because serde cannot carry a `PathBuf` that is not UTF-8.
    grants: HashMap<OsString, Rights>,
    denies: HashMap<OsString, Vec<(Rights, String)>>,
    sealed: HashSet<OsString>,
    writable: HashSet<OsString>,
}

/// A folder that a Wasm guest is handed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Preopen {
    name: String,
    path: OsString,
}

impl Preopen {
    /// The folder at `path`, which has no link in it and which the guest knows as `name`.
    pub fn new(name: &Path, path: &Path) -> Self {
        Self { name: name.to_string_lossy().into(), path: path.into() }
    }

    /// What the guest calls it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }
}

/// What a name in a folder stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
#[derive(Debug, Clone, Copy)]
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

/// Whether a file operation may go ahead.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileVerdict {
    /// It may.
    Allowed,
    /// It may not, until rules give these rights on these paths.
    Lacks(Vec<(PathBuf, Rights)>),
    /// It may not, because of this exception.
    Excepted(String),
    /// It would move a file from one writable place to another; `Refer` on this folder joins them.
    Apart(PathBuf),
    /// It would move a file to where it has these rights more.
    Gains(Rights),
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

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl FileAccess {
    /// Gives `rights` on `path`, which is a `kind`, and all beneath it.
    pub fn allow(&mut self, path: &Path, kind: FileKind, rights: Rights) {
        let rights = rights & kind.rights();
        *self.grants.entry(path.into()).or_default() |= rights;
        // A read-only mount does not stop writes to a device or a FIFO.
        if matches!(kind, FileKind::Regular | FileKind::Dir) && rights.intersects(Rights::CHANGE) {
            self.writable.insert(path.into());
        }
    }

    /// Takes `rights` away from `path` and all beneath it, for the reason `why`.
    pub fn deny(&mut self, path: &Path, mut rights: Rights, why: String) {
        // Whoever may write anywhere may write at the end.
        if rights.contains(Rights::APPEND) {
            rights |= Rights::WRITE;
        }
        self.denies.entry(path.into()).or_default().push((rights, why));
    }

    /// Keeps the rules on folders above `path` from reaching into it.
    pub fn seal(&mut self, path: &Path) {
        self.sealed.insert(path.into());
    }

    /// `path` and the folders above it whose rules reach it.
    fn reach<'a>(&self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let mut open = true;
        path.ancestors().take_while(move |folder| {
            std::mem::replace(&mut open, !self.sealed.contains(folder.as_os_str()))
        })
    }

    /// What allow rules give on `path`.
    pub fn granted(&self, path: &Path) -> Rights {
        self.reach(path).filter_map(|at| self.grants.get(at.as_os_str()).copied()).collect()
    }

    fn exceptions(&self, path: &Path) -> impl Iterator<Item = &(Rights, String)> {
        path.ancestors().filter_map(|at| self.denies.get(at.as_os_str())).flatten()
    }

    /// What exceptions take away from `path`.
    pub fn denied(&self, path: &Path) -> Rights {
        self.exceptions(path).map(|(rights, _)| *rights).collect()
    }

    /// What may be done to `path`.
    pub fn allowed(&self, path: &Path) -> Rights {
        self.granted(path) - self.denied(path)
    }

    /// The outermost path at or above `path` that has a write right, and so a writable mount.
    pub fn write_root<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let root = self.reach(path).filter(|at| self.writable.contains(at.as_os_str())).last();
        root.filter(|_| !self.denied(path).contains(Rights::CHANGE))
    }

    /// Judges `operation`.
    pub fn judge(&self, operation: FileOp<'_>) -> FileVerdict {
        match operation {
            FileOp::Use { path, rights } => self.require(&[(path, rights)]),
            FileOp::Create { path, kind, rights } => {
                self.require(&[(parent(path), kind.make() | rights)])
            }
            FileOp::Remove { path, kind } => self.require(&[(parent(path), kind.remove())]),
            FileOp::Rename { from, to, kind, replaces } => {
                let replace = replaces.map_or(Rights::empty(), FileKind::remove);
                self.judge_move(from, kind.remove(), to, kind.make() | replace, kind)
            }
            FileOp::Link { from, to, kind } => {
                self.judge_move(from, Rights::empty(), to, kind.make(), kind)
            }
            FileOp::SetTimes { path, kind } => {
                let changes = self.allowed(path) & kind.rights() & Rights::CHANGE;
                if changes.difference(Rights::REFER).is_empty() {
                    self.require(&[(path, Rights::WRITE)])
                } else {
                    FileVerdict::Allowed
                }
            }
        }
    }

    fn require(&self, needs: &[(&Path, Rights)]) -> FileVerdict {
        let mut lacks = Vec::new();
        for &(path, rights) in needs {
            if let Some((_, why)) = self.exceptions(path).find(|(own, _)| own.intersects(rights)) {
                return FileVerdict::Excepted(why.clone());
            }
            let mut missing = rights - self.granted(path);
            if missing.contains(Rights::WRITE) {
                missing |= Rights::W;
            }
            if !missing.is_empty() {
                lacks.push((path.to_owned(), missing));
            }
        }
        if lacks.is_empty() { FileVerdict::Allowed } else { FileVerdict::Lacks(lacks) }
    }

    fn judge_move(
        &self,
        from: &Path,
        leave: Rights,
        to: &Path,
        enter: Rights,
        kind: FileKind,
    ) -> FileVerdict {
        let (source, target) = (parent(from), parent(to));
        if source == target {
            return self.require(&[(source, leave | enter)]);
        }
        let needs = [(source, leave | Rights::REFER), (target, enter | Rights::REFER)];
        let verdict = self.require(&needs);
        if verdict != FileVerdict::Allowed {
            return verdict;
        }
        if self.write_root(source) != self.write_root(target) {
            let common = source.ancestors().find(|folder| target.starts_with(folder));
            return FileVerdict::Apart(common.unwrap_or(source).to_owned());
        }
        match (self.granted(target) - self.granted(from)) & kind.rights() {
            gained if gained.is_empty() => FileVerdict::Allowed,
            gained => FileVerdict::Gains(gained),
        }
    }
}

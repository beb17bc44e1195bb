//! Judges file calls, by the file that they resolve to.
//!
//! A call whose file cannot be found is let through: it fails by itself, or the kernel judges it.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{FileKind, FileOp, FileVerdict, Rights};
use wasmtime_wasi::filesystem::{self, Descriptor};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::{FsPerms, OpenMode};

use super::Gate;
use super::target::{self, Lost, Target};

/// A name beneath an open folder.
pub(super) type At<'a> = (u32, &'a str);

/// What an `open` asks for.
#[derive(Debug, Clone, Copy)]
pub(super) struct Open {
    pub follow: bool,
    pub create: bool,
    pub exclusive: bool,
    pub truncate: bool,
    pub directory: bool,
    pub read: bool,
    pub write: bool,
    /// Whether it may turn out to write only at the end.
    pub append: bool,
}

/// Leave to make a call.
#[derive(Debug, Default)]
pub(super) struct Pass {
    verb: &'static str,
    /// The file, if it was judged.
    pub path: Option<PathBuf>,
    /// Where a rename takes it.
    moves_to: Option<PathBuf>,
}

pub(super) type Verdict = Result<Pass, ErrorCode>;

/// The gate, with the paths of one instance's open descriptors.
#[derive(Debug)]
pub(crate) struct FileGate {
    gate: Arc<Gate>,
    paths: HashMap<u32, PathBuf>,
}

impl FileGate {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self { gate, paths: HashMap::new() }
    }

    pub fn opened(&mut self, fd: u32, path: Option<PathBuf>) {
        match path {
            Some(path) => self.paths.insert(fd, path),
            None => self.paths.remove(&fd),
        };
    }

    pub(super) fn closed(&mut self, fd: u32) -> Option<PathBuf> {
        self.paths.remove(&fd)
    }

    /// A descriptor of `/`, if the guest has left one open.
    pub(super) fn root(&self) -> Option<u32> {
        self.paths.iter().find(|(_, path)| path.parent().is_none()).map(|(fd, _)| *fd)
    }

    fn locate(&self, (fd, name): At<'_>, follow: bool) -> Option<Target> {
        match target::locate(self.paths.get(&fd)?, name, follow) {
            Ok(target) => Some(target),
            Err(Lost::AbsoluteLink(link)) => {
                let what = format!("following {}", RulePath::of(&link));
                self.gate.reporter.denied(&what, "WASI follows no link with an absolute target");
                None
            }
            Err(Lost::Otherwise) => None,
        }
    }

    fn existing(&self, at: At<'_>, follow: bool) -> Option<(PathBuf, FileKind)> {
        self.locate(at, follow).and_then(|target| Some((target.path, target.kind?)))
    }

    fn vacant(&self, at: At<'_>) -> Option<PathBuf> {
        self.locate(at, false).filter(|target| target.kind.is_none()).map(|target| target.path)
    }

    pub(super) fn open(&self, at: At<'_>, open: Open) -> Verdict {
        let Some(Target { path, kind }) = self.locate(at, open.follow && !open.exclusive) else {
            return Ok(Pass::default());
        };
        // As Wasmtime opens it: whatever is not opened for writing is opened for reading.
        let (reads, writes) =
            (open.read || !open.write, open.write || open.create || open.truncate);
        let mut rights = if reads { Rights::READ } else { Rights::empty() };
        if writes {
            let appends = open.append && !open.truncate && self.is_append_only(&path);
            rights |= if appends { Rights::APPEND } else { Rights::WRITE };
        }
        let (verb, operation) = match kind {
            None if open.create => {
                ("creating", FileOp::Create { path: &path, kind: FileKind::Regular, rights })
            }
            Some(_) if open.create && open.exclusive => return Ok(Pass::default()),
            Some(FileKind::Dir) if !writes => {
                ("listing", FileOp::Use { path: &path, rights: Rights::LIST })
            }
            None | Some(FileKind::Dir | FileKind::Symlink) => return Ok(Pass::default()),
            Some(_) if open.directory => return Err(ErrorCode::NotDirectory),
            Some(kind) => {
                rights.set(Rights::TRUNCATE, open.truncate && kind == FileKind::Regular);
                (if writes { "writing" } else { "reading" }, FileOp::Use { path: &path, rights })
            }
        };
        self.judge(verb, &path, operation)
    }

    fn is_append_only(&self, path: &Path) -> bool {
        self.gate.files.allowed(path) & (Rights::WRITE | Rights::APPEND) == Rights::APPEND
    }

    /// Opens a file that may only be appended to, or returns `None` for any other.
    ///
    /// The kernel wants `O_APPEND` on it, which Wasmtime never sets.
    pub(super) fn open_to_append(
        &self,
        pass: &Pass,
        open: Open,
    ) -> Option<Result<Descriptor, ErrorCode>> {
        let path = pass
            .path
            .as_ref()
            .filter(|path| (open.write || open.create) && self.is_append_only(path))?;
        let reads = open.read || !open.write;
        let mut flags =
            if reads { OFlags::RDWR } else { OFlags::WRONLY } | OFlags::APPEND | OFlags::CLOEXEC;
        flags.set(OFlags::CREATE, open.create);
        flags.set(OFlags::EXCL, open.exclusive);
        let mode = Mode::from_raw_mode(if open.create { 0o666 } else { 0 });
        let opened = rustix::fs::open(path, flags | OFlags::NOFOLLOW, mode);
        let open_mode = if reads { OpenMode::all() } else { OpenMode::WRITE };
        let file = |fd| filesystem::File::new(File::from(fd), FsPerms::ReadWrite, open_mode, true);
        Some(
            opened
                .map(|fd| Descriptor::File(file(fd)))
                .map_err(|error| std::io::Error::from(error).into()),
        )
    }

    /// Judges a call on an open descriptor that needs `rights`.
    fn held(&self, fd: u32, verb: &'static str, rights: Rights) -> Verdict {
        match self.paths.get(&fd) {
            Some(path) => self.judge(verb, path, FileOp::Use { path, rights }),
            None => Ok(Pass::default()),
        }
    }

    pub(super) fn list(&self, fd: u32) -> Verdict {
        self.held(fd, "listing", Rights::LIST)
    }

    pub(super) fn resize(&self, fd: u32) -> Verdict {
        self.held(fd, "truncating", Rights::TRUNCATE)
    }

    /// Judges a write at an offset, which the kernel would turn into an append.
    pub(super) fn overwrite(&self, fd: u32) -> Verdict {
        match self.paths.get(&fd) {
            Some(path) if self.is_append_only(path) => self.held(fd, "writing", Rights::WRITE),
            _ => Ok(Pass::default()),
        }
    }

    /// Judges setting the times of `name` beneath `fd`, or of `fd` itself.
    pub(super) fn set_times(&self, fd: u32, name: Option<(&str, bool)>) -> Verdict {
        let found = match name {
            Some((name, follow)) => self.existing((fd, name), follow),
            None => self.paths.get(&fd).map(|path| {
                (path.clone(), if path.is_dir() { FileKind::Dir } else { FileKind::Regular })
            }),
        };
        let Some((path, kind)) = found else { return Ok(Pass::default()) };
        self.judge("setting the times of", &path, FileOp::SetTimes { path: &path, kind })
    }

    pub(super) fn make(&self, at: At<'_>, kind: FileKind) -> Verdict {
        let Some(path) = self.vacant(at) else { return Ok(Pass::default()) };
        self.judge("creating", &path, FileOp::Create { path: &path, kind, rights: Rights::empty() })
    }

    pub(super) fn remove(&self, at: At<'_>) -> Verdict {
        let Some((path, kind)) = self.existing(at, false) else { return Ok(Pass::default()) };
        self.judge("removing", &path, FileOp::Remove { path: &path, kind })
    }

    pub(super) fn rename(&self, from: At<'_>, to: At<'_>) -> Verdict {
        let (Some((from, kind)), Some(to)) = (self.existing(from, false), self.locate(to, false))
        else {
            return Ok(Pass::default());
        };
        let operation = FileOp::Rename { from: &from, to: &to.path, kind, replaces: to.kind };
        let pass = self.judge("renaming", &from, operation)?;
        same_mount(from.parent(), &to.path).map(|()| Pass { moves_to: Some(to.path), ..pass })
    }

    pub(super) fn link(&self, from: At<'_>, to: At<'_>) -> Verdict {
        let (Some((from, kind)), Some(to)) = (self.existing(from, false), self.vacant(to)) else {
            return Ok(Pass::default());
        };
        let pass = self.judge("linking", &from, FileOp::Link { from: &from, to: &to, kind })?;
        same_mount(Some(&from), &to).map(|()| pass)
    }

    fn judge(&self, verb: &'static str, path: &Path, operation: FileOp<'_>) -> Verdict {
        let (error, advice) = match self.gate.files.judge(operation) {
            FileVerdict::Allowed => {
                return Ok(Pass { verb, path: Some(path.into()), moves_to: None });
            }
            FileVerdict::Lacks(needs) => {
                let rules = needs.iter().map(|(path, rights)| FileRule::text_for(path, *rights));
                (
                    ErrorCode::Access,
                    format!("allow with fs-allow={}", rules.collect::<Vec<_>>().join(";")),
                )
            }
            FileVerdict::Excepted(why) => (ErrorCode::Access, format!("{why} forbids it")),
            FileVerdict::Apart(folder) => {
                let rule = FileRule::text_for(&folder, Rights::REFER);
                (ErrorCode::CrossDevice, format!("within one volume, allow with fs-allow={rule}"))
            }
            FileVerdict::Gains(rights) => {
                let rule = FileRule::text_for(path.parent().unwrap_or(path), rights);
                (ErrorCode::CrossDevice, format!("allow with fs-allow={rule}"))
            }
        };
        self.gate.reporter.denied(&format!("{verb} {}", RulePath::of(path)), &advice);
        Err(error)
    }

    /// Takes note of how a call that had `pass` ended, and returns a better error if it has one.
    pub(super) fn ended(&mut self, pass: &Pass, outcome: Outcome) -> Result<(), ErrorCode> {
        let Some(path) = &pass.path else { return Ok(()) };
        let what = || format!("{} {}", pass.verb, RulePath::of(path));
        match (outcome, &pass.moves_to) {
            (Outcome::Done, Some(to)) => {
                for held in self.paths.values_mut() {
                    if let Ok(inside) = held.strip_prefix(path) {
                        *held = to.iter().chain(inside).collect();
                    }
                }
            }
            (Outcome::Refused, _) => self.gate.reporter.denied(
                &what(),
                "the file rules allow it, so check its owner and mode, whether it was replaced \
                 after the task started, and `dev-deny`",
            ),
            (Outcome::Unexplained, _) if is_read_only(path) => {
                self.gate
                    .reporter
                    .denied(&what(), "the file rules allow it, but it is mounted read-only");
                return Err(ErrorCode::ReadOnly);
            }
            _ => {}
        }
        Ok(())
    }
}

fn is_read_only(path: &Path) -> bool {
    let mount = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    mount.is_some_and(|mount| mount.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

/// How a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// The kernel said `EACCES`.
    Refused,
    /// An I/O error, which is what Wasmtime makes of `EROFS` too.
    Unexplained,
    Failed,
}

/// Wasmtime reports `EXDEV` as an I/O error, on which no program falls back to copying.
fn same_mount(from: Option<&Path>, to: &Path) -> Result<(), ErrorCode> {
    let mount = |path: Option<&Path>| {
        Some(
            rustix::fs::statx(CWD, path?, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID)
                .ok()?
                .stx_mnt_id,
        )
    };
    if mount(from) == mount(to.parent()) { Ok(()) } else { Err(ErrorCode::CrossDevice) }
}

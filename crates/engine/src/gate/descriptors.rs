//! The paths of one instance's open descriptors, and what becomes of a call that has been judged.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_policy::FileKind;
use wasmtime_wasi::filesystem::{self, Descriptor};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::{FsPerms, OpenMode};

use super::Gate;
use super::files::{At, Open, Pass};
use super::target::{self, Recent, ResolveError, Target};

/// The gate, as one instance passes it.
#[derive(Debug)]
pub(crate) struct FileGate {
    pub(super) gate: Arc<Gate>,
    held: HashMap<u32, Held>,
    /// Only for an instance that is alone in its process, and whose rules the kernel holds too.
    recent: Option<RefCell<Recent>>,
}

/// An open descriptor.
#[derive(Debug)]
pub(super) struct Held {
    pub path: PathBuf,
    pub kind: FileKind,
    /// A directory's device and inode, where it matters that another process may have moved it.
    identity: Option<Result<(u64, u64), Errno>>,
}

/// How a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// The kernel said `EACCES`.
    Refused,
    /// An I/O error, which is what Wasmtime makes of `EROFS` and `EXDEV` too.
    Unexplained,
    Failed,
}

fn identify(path: &Path) -> Result<(u64, u64), Errno> {
    wasmlsm_longpath::lstat(path).map(|status| (status.st_dev, status.st_ino))
}

/// The error that the guest gets for `errno`.
pub(super) fn error_code(errno: Errno) -> ErrorCode {
    std::io::Error::from(errno).into()
}

impl FileGate {
    pub fn new(gate: Arc<Gate>, is_alone: bool) -> Self {
        let recent = (is_alone && !gate.is_only_layer).then(RefCell::default);
        Self { gate, held: HashMap::new(), recent }
    }

    pub fn preopened(&mut self, fd: u32, path: &Path) {
        self.opened(fd, path.into(), FileKind::Dir);
    }

    pub(super) fn opened(&mut self, fd: u32, path: PathBuf, kind: FileKind) {
        let identity = (self.gate.is_only_layer && kind == FileKind::Dir).then(|| identify(&path));
        self.held.insert(fd, Held { path, kind, identity });
    }

    pub(super) fn closed(&mut self, fd: u32) {
        self.held.remove(&fd);
    }

    pub(super) fn renumbered(&mut self, from: u32, to: u32) {
        match self.held.remove(&from) {
            Some(held) => drop(self.held.insert(to, held)),
            None => self.closed(to),
        }
    }

    /// Every descriptor is known but those of stdio, on which no file call works.
    pub(super) fn held(&self, fd: u32) -> Result<&Held, ErrorCode> {
        self.held.get(&fd).ok_or(ErrorCode::BadDescriptor)
    }

    /// A descriptor of `/`, if the guest has left one open.
    pub(super) fn root(&self) -> Option<u32> {
        self.held.iter().find(|(_, held)| held.path.parent().is_none()).map(|(fd, _)| *fd)
    }

    /// Resolves a name beneath an open directory. An error is the guest's answer to its call.
    pub(super) fn locate(&self, (fd, name): At<'_>, follow: bool) -> Result<Target, ErrorCode> {
        let base = self.held(fd)?;
        if base.kind != FileKind::Dir {
            return Err(ErrorCode::NotDirectory);
        }
        if let Some(identity) = base.identity
            && identity.map_err(error_code)? != identify(&base.path).map_err(error_code)?
        {
            return Err(ErrorCode::NoEntry);
        }
        let found = match &self.recent {
            Some(recent) => recent.borrow_mut().locate(&base.path, name, follow),
            None => target::locate(&base.path, name, follow),
        };
        found.map_err(|error| match error {
            ResolveError::Os(errno) => error_code(errno),
            ResolveError::AbsoluteSymlink(path) => {
                let why = "WASI follows no link with an absolute target";
                self.report_refusal(Op::Follow, &path, why);
                ErrorCode::NotPermitted
            }
        })
    }

    fn report_refusal(&self, op: Op, path: &Path, why: &str) {
        self.gate.reporter.report((op, path, why), || {
            let (path, note) = (Some(path.to_string_lossy().into()), Some(why.into()));
            Event { path, note, verdict: Some(Verdict::Denied), ..Event::of(op) }
        });
    }

    /// Opens a file that may only be appended to, or returns `None` for any other.
    ///
    /// The kernel wants `O_APPEND` on it, which Wasmtime never sets.
    pub(super) fn open_to_append(
        &self,
        pass: &Pass,
        open: Open,
    ) -> Option<Result<Descriptor, ErrorCode>> {
        let path = &pass.path;
        if !((open.write || open.create) && self.gate.judge.is_append_only(path)) {
            return None;
        }
        let reads = open.read || !open.write;
        let mut flags = if reads { OFlags::RDWR } else { OFlags::WRONLY } | OFlags::APPEND;
        flags.set(OFlags::CREATE, open.create);
        flags.set(OFlags::EXCL, open.exclusive);
        let mode = Mode::from_raw_mode(if open.create { 0o666 } else { 0 });
        let opened = wasmlsm_longpath::open(path, flags | OFlags::NOFOLLOW, mode);
        let open_mode = if reads { OpenMode::all() } else { OpenMode::WRITE };
        let file = |fd| filesystem::File::new(File::from(fd), FsPerms::ReadWrite, open_mode, true);
        Some(opened.map(|fd| Descriptor::File(file(fd))).map_err(error_code))
    }

    /// Takes note of how a call that had `pass` ended, and returns a better error if it has one.
    pub(super) fn ended(&mut self, pass: &Pass, outcome: Outcome) -> Result<(), ErrorCode> {
        let path = &pass.path;
        self.gate.check_taint();
        if let Some(recent) =
            self.recent.as_mut().filter(|_| matches!(pass.op, Op::Rename | Op::Remove))
        {
            recent.get_mut().forget();
        }
        match (outcome, &pass.moves_to) {
            (Outcome::Done, Some(to)) => {
                for held in self.held.values_mut() {
                    if let Ok(inside) = held.path.strip_prefix(path) {
                        held.path = to.iter().chain(inside).collect();
                    }
                }
            }
            (Outcome::Refused, _) => self.report_refusal(
                pass.op,
                path,
                "the file rules allow it, so check its owner and mode, whether it was replaced \
                 after the task started, and `dev-deny`",
            ),
            (Outcome::Unexplained, _) if is_read_only(path) => {
                self.report_refusal(
                    pass.op,
                    path,
                    "the file rules allow it, but it is mounted read-only",
                );
                return Err(ErrorCode::ReadOnly);
            }
            // An overlay moves no folder of its lower layer, and programs copy on this error alone.
            (Outcome::Unexplained, Some(_)) if is_directory_on_overlay(path) => {
                return Err(ErrorCode::CrossDevice);
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether a rename that ended in `outcome` has been made possible, and is to be tried again.
    ///
    /// In a user namespace, an overlay renames only a directory that is wholly in its upper layer.
    pub(super) fn is_worth_retrying(&self, pass: &Pass, outcome: Outcome) -> bool {
        let Some(review) = self.gate.review.get() else { return false };
        (pass.op, outcome) == (Op::Rename, Outcome::Unexplained)
            && is_directory_on_overlay(&pass.path)
            && review.copy_up(&pass.path)
    }
}

fn is_read_only(path: &Path) -> bool {
    let mount = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    mount.is_some_and(|mount| mount.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

fn is_directory_on_overlay(path: &Path) -> bool {
    let mount = path.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    mount.is_some_and(|mount| mount.f_type == libc::OVERLAYFS_SUPER_MAGIC)
        && wasmlsm_longpath::is_directory(path) == Ok(true)
}

//! Judges file calls, by the file that they resolve to.
//!
//! Only a [`Pass`] lets a call reach Wasmtime, and only the rules give one. A call that is bound to
//! fail, such as removing a file that is missing, gets its error here: if it went ahead unjudged, it
//! would succeed whenever the file appeared in between.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, ResolveFlags, StatxFlags};
use wasmlsm_audit::{Event, Op, Verdict as Said};
use wasmlsm_policy::{FileKind, FileOp, FileVerdict, Rights, When};
use wasmtime::WasmBacktrace;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::FileGate;
use super::descriptors::error_code;
use super::target::Target;
use crate::review::Reservation;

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

/// Proof that the rules allow one WASI call.
#[derive(Debug)]
pub(super) struct Pass {
    pub op: Op,
    pub path: PathBuf,
    /// Where a rename takes the file.
    pub moves_to: Option<PathBuf>,
    /// Under review, the disk space that the call may take.
    _reservation: Option<Reservation>,
}

pub(super) type Verdict = Result<Pass, ErrorCode>;

/// One call, at the gate.
pub(super) struct Call<'a> {
    pub files: &'a FileGate,
    /// Walks the guest's stack, which is done only for a function rule or a record.
    pub stack: &'a dyn Fn() -> WasmBacktrace,
}

impl Call<'_> {
    /// Returns the kind of the file too.
    pub fn open(&self, at: At<'_>, open: Open) -> Result<(Pass, FileKind), ErrorCode> {
        let Target { path, kind } = self.files.locate(at, open.follow && !open.exclusive)?;
        // As Wasmtime opens it: whatever is not opened for writing is opened for reading.
        let (reads, writes) =
            (open.read || !open.write, open.write || open.create || open.truncate);
        let mut rights = if reads { Rights::READ } else { Rights::empty() };
        if writes {
            let appends = open.append && !open.truncate;
            rights |=
                if appends { self.files.gate.judge.right_to_append(&path) } else { Rights::WRITE };
        }
        let operation = match kind {
            None if open.create => FileOp::Create { path: &path, kind: FileKind::Regular, rights },
            None => return Err(ErrorCode::NoEntry),
            Some(_) if open.exclusive => return Err(ErrorCode::Exist),
            Some(FileKind::Dir) if !writes => FileOp::Use { path: &path, rights: Rights::LIST },
            Some(FileKind::Dir) => return Err(ErrorCode::IsDirectory),
            Some(FileKind::Symlink) => return Err(ErrorCode::Loop),
            Some(_) if open.directory => return Err(ErrorCode::NotDirectory),
            Some(kind) => {
                rights.set(Rights::TRUNCATE, open.truncate && kind == FileKind::Regular);
                FileOp::Use { path: &path, rights }
            }
        };
        Ok((self.pass(operation)?, kind.unwrap_or(FileKind::Regular)))
    }

    /// Judges a call on an open descriptor that needs `rights`. Such a call makes no new name.
    fn on_descriptor(&self, fd: u32, rights: Rights) -> Verdict {
        let path = &self.files.held(fd)?.path;
        let op = self.judge(FileOp::Use { path, rights })?;
        Ok(Pass { op, path: path.clone(), moves_to: None, _reservation: None })
    }

    pub fn list(&self, fd: u32) -> Verdict {
        self.on_descriptor(fd, Rights::LIST)
    }

    pub fn resize(&self, fd: u32) -> Verdict {
        self.on_descriptor(fd, Rights::TRUNCATE)
    }

    /// Judges a write at an offset, which the kernel would turn into an append.
    ///
    /// On any other file, the descriptor has the right to write only if its open was allowed to.
    pub fn overwrite(&self, fd: u32) -> Result<(), ErrorCode> {
        if self.files.gate.judge.right_to_append(&self.files.held(fd)?.path) == Rights::APPEND {
            self.on_descriptor(fd, Rights::WRITE)?;
        }
        Ok(())
    }

    /// Under review, reserves room to write `bytes` to `fd`, unless that is stdout or stderr.
    pub fn reserve_write(
        &self,
        fd: u32,
        bytes: impl FnOnce() -> u64,
    ) -> Result<Option<Reservation>, ErrorCode> {
        let review = self.files.gate.review.get().filter(|_| self.files.held(fd).is_ok());
        review.map(|review| review.reserve_write(bytes())).transpose()
    }

    /// Judges setting the times of `name` beneath `fd`, or of `fd` itself.
    pub fn set_times(&self, fd: u32, name: Option<(&str, bool)>) -> Verdict {
        let (path, kind) = &match name {
            Some((name, follow)) => self.existing((fd, name), follow)?,
            None => self.files.held(fd).map(|held| (held.path.clone(), held.kind))?,
        };
        let pass = self.pass(FileOp::SetTimes { path, kind: *kind })?;
        // To follow a link, Wasmtime opens the file, and a folder opens only to be listed.
        if *kind == FileKind::Dir && name.is_some_and(|(_, follow)| follow) {
            self.judge(FileOp::Use { path, rights: Rights::LIST })?;
        }
        Ok(pass)
    }

    pub fn make(&self, at: At<'_>, kind: FileKind) -> Verdict {
        let path =
            &self.vacant(if kind == FileKind::Dir { without_final_slashes(at) } else { at })?;
        self.pass(FileOp::Create { path, kind, rights: Rights::empty() })
    }

    pub fn remove(&self, at: At<'_>) -> Verdict {
        let (path, kind) = self.existing(at, false)?;
        self.pass(FileOp::Remove { path: &path, kind })
    }

    pub fn rename(&self, from: At<'_>, to: At<'_>) -> Verdict {
        let (from, kind) = self.existing(without_final_slashes(from), false)?;
        let to = self.files.locate(without_final_slashes(to), false)?;
        let operation = FileOp::Rename { from: &from, to: &to.path, kind, replaces: to.kind };
        let pass = self.within_mount(parent(&from), &to.path, operation)?;
        Ok(Pass { moves_to: Some(to.path), ..pass })
    }

    pub fn link(&self, from: At<'_>, to: At<'_>) -> Verdict {
        let ((from, kind), to) = (self.existing(from, false)?, self.vacant(to)?);
        self.within_mount(&from, &to, FileOp::Link { from: &from, to: &to, kind })
    }

    /// The file that a call acts on.
    fn existing(&self, at: At<'_>, follow: bool) -> Result<(PathBuf, FileKind), ErrorCode> {
        let Target { path, kind } = self.files.locate(at, follow)?;
        Ok((path, kind.ok_or(ErrorCode::NoEntry)?))
    }

    /// The name that a call creates.
    fn vacant(&self, at: At<'_>) -> Result<PathBuf, ErrorCode> {
        match self.files.locate(at, false)? {
            Target { path, kind: None } => Ok(path),
            Target { kind: Some(_), .. } => Err(ErrorCode::Exist),
        }
    }

    /// Wasmtime reports `EXDEV` as an I/O error, on which no program falls back to copying.
    fn within_mount(&self, from: &Path, to: &Path, operation: FileOp<'_>) -> Verdict {
        if mount_id(from)? == mount_id(parent(to))? {
            return self.pass(operation);
        }
        // A move that no rule could make possible is nothing to learn from.
        if !self.files.gate.judge.is_on_trial() {
            self.judge(operation)?;
        }
        Err(ErrorCode::CrossDevice)
    }

    fn pass(&self, operation: FileOp<'_>) -> Verdict {
        let (op, _reservation) = (self.judge(operation)?, self.reserve_change(operation)?);
        Ok(Pass { op, path: operation.path().into(), moves_to: None, _reservation })
    }

    /// Under review, reserves the disk space that the overlay may take for `operation`.
    fn reserve_change(&self, operation: FileOp<'_>) -> Result<Option<Reservation>, ErrorCode> {
        let Some(review) = self.files.gate.review.get() else { return Ok(None) };
        let path = operation.path();
        let (paths, copies_content) = match operation {
            FileOp::Use { rights, .. } if !rights.intersects(Rights::CHANGE) => return Ok(None),
            FileOp::Use { rights, .. } => (vec![path], !rights.contains(Rights::TRUNCATE)),
            FileOp::Create { .. } | FileOp::Remove { .. } => (vec![path], false),
            FileOp::SetTimes { .. } => (vec![path], true),
            FileOp::Rename { to, .. } | FileOp::Link { to, .. } => (vec![path, to], true),
        };
        let status = copies_content.then(|| wasmlsm_longpath::lstat(path)).transpose();
        let copied =
            status.map_err(error_code)?.map(|status| (path, status.st_size.cast_unsigned()));
        review.reserve_change(&paths, copied).map(Some)
    }

    fn judge(&self, operation: FileOp<'_>) -> Result<Op, ErrorCode> {
        let gate = &*self.files.gate;
        let (is_tainted, captured) = (gate.check_taint(), OnceCell::new());
        let stack = || captured.get_or_init(self.stack);
        let holds = |when| match when {
            When::Always => true,
            When::Startup => !is_tainted,
            When::Function(index) => gate.functions.is_on(index, stack()),
        };
        let ruling = gate.judge.file(operation, &holds);
        let event = |function: Option<&str>| Event {
            function: function.map(String::from),
            ..gate.judge.file_event(operation, &ruling, &holds)
        };
        if ruling.is_notable() || gate.records_everything() {
            let caller = gate.functions.habits.caller(operation, || gate.functions.caller(stack()));
            gate.reporter.report((operation, ruling.verdict, is_tainted, &caller), || {
                event(caller.as_deref())
            });
        }
        if !is_tainted
            && ruling.verdict != Said::Denied
            && let Some(rule) = ruling.taint.clone().or_else(|| gate.judge.taint_left_by(operation))
        {
            gate.taint(|| event(gate.functions.caller(stack()).as_deref()).tainting(rule));
        }
        match (ruling.verdict, &ruling.why) {
            (Said::Denied, FileVerdict::Apart(_) | FileVerdict::Gains(_)) => {
                Err(ErrorCode::CrossDevice)
            }
            (Said::Denied, _) => Err(ErrorCode::Access),
            _ => Ok(Op::of(operation)),
        }
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// `mkdir` and `rename` act on the last name itself, even if it is a symlink with a slash after it.
fn without_final_slashes((fd, name): At<'_>) -> At<'_> {
    (fd, if name.starts_with('/') { name } else { name.trim_end_matches('/') })
}

fn mount_id(path: &Path) -> Result<u64, ErrorCode> {
    let status = wasmlsm_longpath::at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::statx(directory, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID)
    });
    status.map(|status| status.stx_mnt_id).map_err(error_code)
}

//! Decides whether the policy allows a file call, by the file that the call's path resolves to.
//!
//! Each `check_*` method of [`FileCall`] translates one kind of WASI call into a [`FileOp`], and
//! [`FileCall::decide`] checks it against the policy. The caller needs the resulting [`Permit`] to
//! complete the call, and only this module can create one.
//!
//! A call that is certain to fail, such as removing a missing file, gets its error here and never
//! reaches Wasmtime. If such a call went ahead unchecked, it would succeed whenever the file
//! appeared in the meantime.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, ResolveFlags, StatxFlags};
use wasmlsm_audit::DescribeDecision;
use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_policy::{FileKind, FileOp, FileVerdict, Rights, When};
use wasmtime::WasmBacktrace;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::descriptors::{FileGate, PathAt, error_code};
use super::resolve::ResolvedPath;
use super::standard_streams::StandardStream;
use crate::review::Reservation;

/// The flags of an `open`, in one form for every version of WASI.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OpenRequest {
    /// Whether a symlink in the last component of the path is followed.
    pub follow: bool,
    pub create: bool,
    pub exclusive: bool,
    pub truncate: bool,
    pub directory: bool,
    pub read: bool,
    pub write: bool,
    /// Whether the guest may intend only to append. In WASI 0.2 that is not known until the first
    /// write.
    pub append: bool,
}

impl OpenRequest {
    /// An exclusive `open` never follows a symlink in the last component.
    pub(super) fn follows_symlink(self) -> bool {
        self.follow && !self.exclusive
    }

    /// The right that the `open` needs first, as far as its flags tell.
    pub(super) fn main_right(self) -> Rights {
        match self {
            _ if self.writes() => Rights::WRITE,
            Self { directory: true, .. } => Rights::LIST,
            _ => Rights::READ,
        }
    }

    pub(super) fn writes(self) -> bool {
        self.write || self.create || self.truncate
    }
}

/// Proof that the policy allows one WASI call.
#[derive(Debug)]
pub(crate) struct Permit {
    pub op: Op,
    /// The resolved path that the call acts on.
    pub path: PathBuf,
    /// The destination, if the call is a rename.
    pub moves_to: Option<PathBuf>,
    /// Set if the call opens one of the guest's own streams, and no file.
    pub(super) stream: Option<StandardStream>,
    /// Under review, the disk space that is reserved until the call has returned.
    _reservation: Option<Reservation>,
}

impl Permit {
    fn new(op: Op, path: &Path, reservation: Option<Reservation>) -> Self {
        Self { op, path: path.into(), moves_to: None, stream: None, _reservation: reservation }
    }
}

/// One file call that is waiting for the gate's decision.
pub(crate) struct FileCall<'a> {
    pub files: &'a FileGate,
    /// Captures the guest's stack. That is slow, so it is done only to evaluate a function rule or
    /// to name the caller in an audit event.
    pub stack: &'a dyn Fn() -> Arc<WasmBacktrace>,
}

impl FileCall<'_> {
    /// Checks an `open`. If it is allowed, also returns the kind of file that will be opened.
    pub fn check_open(
        &self,
        at: PathAt<'_>,
        request: OpenRequest,
    ) -> Result<(Permit, FileKind), ErrorCode> {
        // Linux refuses to create a name that ends in a slash, whether or not it exists.
        if request.create && at.1.ends_with('/') {
            self.files.resolve(without_trailing_slashes(at), false)?;
            return Err(ErrorCode::IsDirectory);
        }
        let ResolvedPath { path, kind, stream } =
            self.files.resolve(at, request.follows_symlink())?;
        // This matches Wasmtime, which opens a file for reading unless it is asked to write only.
        let (reads, writes) = (request.read || !request.write, request.writes());
        let mut rights = if reads { Rights::READ } else { Rights::empty() };
        if writes {
            let appends = request.append && !request.truncate;
            rights |= if appends {
                self.files.gate.evaluator.right_to_append(&path)
            } else {
                Rights::WRITE
            };
        }
        let operation = match kind {
            None if request.create => {
                FileOp::Create { path: &path, kind: FileKind::Regular, rights }
            }
            None => {
                let rights = if request.directory { Rights::LIST } else { rights };
                return Err(self.missing(FileOp::Use { path: &path, rights }));
            }
            Some(_) if request.exclusive => return Err(ErrorCode::Exist),
            Some(FileKind::Dir) if !writes => FileOp::Use { path: &path, rights: Rights::LIST },
            Some(FileKind::Dir) => return Err(ErrorCode::IsDirectory),
            Some(FileKind::Symlink) => return Err(ErrorCode::Loop),
            Some(_) if request.directory => return Err(ErrorCode::NotDirectory),
            Some(kind) => {
                rights.set(Rights::TRUNCATE, request.truncate && kind == FileKind::Regular);
                FileOp::Use { path: &path, rights }
            }
        };
        let permit = match stream {
            None => self.permit(operation)?,
            // A stream works in one direction only, so the rights for that one must be checked.
            Some(StandardStream::Stdin) if !reads => return Err(ErrorCode::Unsupported),
            Some(StandardStream::Stdout | StandardStream::Stderr) if !writes => {
                return Err(ErrorCode::Unsupported);
            }
            Some(_) => Permit { stream, ..Permit::new(self.decide(operation)?, &path, None) },
        };
        Ok((permit, kind.unwrap_or(FileKind::Regular)))
    }

    /// Checks a call that needs `rights` on an open descriptor. Such a call creates no directory
    /// entry, so it reserves no disk space.
    fn check_descriptor(&self, fd: u32, rights: Rights) -> Result<Permit, ErrorCode> {
        let path = &self.files.descriptor(fd)?.path;
        let op = self.decide(FileOp::Use { path, rights })?;
        Ok(Permit::new(op, path, None))
    }

    pub fn check_list(&self, fd: u32) -> Result<Permit, ErrorCode> {
        self.check_descriptor(fd, Rights::LIST)
    }

    pub fn check_resize(&self, fd: u32) -> Result<Permit, ErrorCode> {
        self.check_descriptor(fd, Rights::TRUNCATE)
    }

    /// Checks a write at an offset. On an append-only file the policy denies it here, because the
    /// kernel would silently turn it into an append.
    ///
    /// Other files need no check, since a descriptor is writable only if its `open` was allowed to
    /// write.
    pub fn check_overwrite(&self, fd: u32) -> Result<(), ErrorCode> {
        if self.files.gate.evaluator.right_to_append(&self.files.descriptor(fd)?.path)
            == Rights::APPEND
        {
            self.check_descriptor(fd, Rights::WRITE)?;
        }
        Ok(())
    }

    /// Under review, reserves disk space for writing `bytes` to `fd`. Stdout and stderr need none.
    pub fn reserve_write(
        &self,
        fd: u32,
        bytes: impl FnOnce() -> u64,
    ) -> Result<Option<Reservation>, ErrorCode> {
        let is_file = || self.files.descriptor(fd).is_ok_and(|file| file.stream.is_none());
        let review = self.files.gate.review().filter(|_| is_file());
        review.map(|review| review.reserve_write(bytes())).transpose()
    }

    /// Checks setting the times of `fd` itself or, if `name` is given, of that path beneath `fd`.
    /// The flag in `name` says whether a final symlink is followed.
    pub fn check_set_times(
        &self,
        fd: u32,
        name: Option<(&str, bool)>,
    ) -> Result<Permit, ErrorCode> {
        let (path, kind) = &match name {
            Some((name, follow)) => self.resolve_existing((fd, name), follow)?,
            None => self
                .files
                .descriptor(fd)
                .map(|descriptor| (descriptor.path.clone(), descriptor.kind))?,
        };
        let permit = self.permit(FileOp::SetTimes { path, kind: *kind })?;
        // To follow a symlink Wasmtime opens the file, and opening a directory needs the right to
        // list it.
        if *kind == FileKind::Dir && name.is_some_and(|(_, follow)| follow) {
            self.decide(FileOp::Use { path, rights: Rights::LIST })?;
        }
        Ok(permit)
    }

    /// Checks creating a directory or a symlink.
    pub fn check_create(&self, at: PathAt<'_>, kind: FileKind) -> Result<Permit, ErrorCode> {
        let path = &self.resolve_new(if kind == FileKind::Dir {
            without_trailing_slashes(at)
        } else {
            at
        })?;
        self.permit(FileOp::Create { path, kind, rights: Rights::empty() })
    }

    pub fn check_remove(&self, at: PathAt<'_>) -> Result<Permit, ErrorCode> {
        let ResolvedPath { path, kind, .. } = self.files.resolve(at, false)?;
        let removal = |kind| FileOp::Remove { path: &path, kind };
        self.permit(removal(kind.ok_or_else(|| self.missing(removal(FileKind::Regular)))?))
    }

    pub fn check_rename(&self, from: PathAt<'_>, to: PathAt<'_>) -> Result<Permit, ErrorCode> {
        let (from, kind) = self.resolve_existing(without_trailing_slashes(from), false)?;
        let to = self.files.resolve(without_trailing_slashes(to), false)?;
        let operation = FileOp::Rename { from: &from, to: &to.path, kind, replaces: to.kind };
        let permit = self.check_within_mount(parent(&from), &to.path, operation)?;
        Ok(Permit { moves_to: Some(to.path), ..permit })
    }

    /// Checks creating a hard link.
    pub fn check_hard_link(&self, from: PathAt<'_>, to: PathAt<'_>) -> Result<Permit, ErrorCode> {
        let ((from, kind), to) = (self.resolve_existing(from, false)?, self.resolve_new(to)?);
        self.check_within_mount(&from, &to, FileOp::Link { from: &from, to: &to, kind })
    }

    /// Resolves the path of a file that must already exist.
    fn resolve_existing(
        &self,
        at: PathAt<'_>,
        follow: bool,
    ) -> Result<(PathBuf, FileKind), ErrorCode> {
        let resolved = self.files.resolve(at, follow);
        let existing =
            resolved.and_then(|file| Ok((file.path, file.kind.ok_or(ErrorCode::NoEntry)?)));
        existing.inspect_err(|error| self.report_if_covered(at, follow, Rights::WRITE, *error))
    }

    /// Resolves the path of a file that the call will create, and that must not exist yet.
    fn resolve_new(&self, at: PathAt<'_>) -> Result<PathBuf, ErrorCode> {
        match self.files.resolve(at, false)? {
            ResolvedPath { path, kind: None, .. } => Ok(path),
            ResolvedPath { kind: Some(_), .. } => Err(ErrorCode::Exist),
        }
    }

    /// Checks a rename or a hard link, and fails it with `EXDEV` if it would cross a mount.
    ///
    /// Wasmtime would report the kernel's `EXDEV` as a generic I/O error, and programs fall back to
    /// copying only on `EXDEV`.
    fn check_within_mount(
        &self,
        from: &Path,
        to: &Path,
        operation: FileOp<'_>,
    ) -> Result<Permit, ErrorCode> {
        if mount_id(from)? == mount_id(parent(to))? {
            return self.permit(operation);
        }
        // No rule can make this move work, so audit mode must not record it for `wasmlsm learn`.
        if !self.files.gate.evaluator.is_audit_mode() {
            self.decide(operation)?;
        }
        Err(ErrorCode::CrossDevice)
    }

    /// Issues a permit if the policy allows `operation` and, under review, there is space for it.
    fn permit(&self, operation: FileOp<'_>) -> Result<Permit, ErrorCode> {
        let (op, reservation) = (self.decide(operation)?, self.reserve_change(operation)?);
        Ok(Permit::new(op, operation.path(), reservation))
    }

    /// Under review, reserves the disk space that the overlay may take for `operation`.
    fn reserve_change(&self, operation: FileOp<'_>) -> Result<Option<Reservation>, ErrorCode> {
        let Some(review) = self.files.gate.review() else { return Ok(None) };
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

    /// Asks the evaluator whether the policy allows `operation`. Every file call passes through
    /// here, except a read that `plain_read.rs` allows and that is not recorded.
    ///
    /// This also reports the operation if it is to be recorded, and taints the task if a `taint`
    /// rule matches. It returns the operation's name in the audit log, or the error for the guest.
    pub(super) fn decide(&self, operation: FileOp<'_>) -> Result<Op, ErrorCode> {
        let gate = &*self.files.gate;
        let (is_tainted, backtrace) = (gate.sync_taint(), OnceCell::new());
        let stack = || backtrace.get_or_init(self.stack);
        let is_in_effect = |when| match when {
            When::Always => true,
            When::Startup => !is_tainted,
            When::Function(index) => gate.functions.is_on_stack(index, stack()),
        };
        let decision = gate.evaluator.evaluate_file(operation, &is_in_effect);
        let event = |function: Option<&str>| Event {
            function: function.map(String::from),
            ..gate.evaluator.file_event_after(
                &gate.file_history,
                operation,
                &decision,
                &is_in_effect,
            )
        };
        if decision.is_notable() || gate.records_allowed_calls() {
            let caller =
                gate.functions.caller_cache.caller(operation, || gate.functions.caller(stack()));
            gate.reporter.report((operation, decision.verdict, is_tainted, &caller), || {
                event(caller.as_deref())
            });
        }
        if !is_tainted
            && decision.verdict != Verdict::Denied
            && let Some(rule) =
                decision.taint.clone().or_else(|| gate.evaluator.taint_rule_evaded_by(operation))
        {
            gate.taint(|| event(gate.functions.caller(stack()).as_deref()).to_taint_event(rule));
        }
        match (decision.verdict, &decision.why) {
            // A move that the policy denies only because of its destination gets `EXDEV`, so that
            // the guest can fall back to copying.
            (Verdict::Denied, FileVerdict::Apart(_) | FileVerdict::Gains(_)) => {
                Err(ErrorCode::CrossDevice)
            }
            (Verdict::Denied, _) => Err(ErrorCode::Access),
            _ => {
                gate.file_history.note_allowed(operation);
                Ok(Op::of(operation))
            }
        }
    }

    /// Returns the error for an `operation` whose file does not exist. Audit mode remembers it, in
    /// case the guest creates that file, which the next run would then find.
    fn missing(&self, operation: FileOp<'_>) -> ErrorCode {
        if self.files.gate.evaluator.is_audit_mode() {
            self.files.gate.file_history.note_missing(operation);
        }
        ErrorCode::NoEntry
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Strips trailing slashes, because `mkdir` and `rename` act on the last component itself even if
/// it is a symlink followed by a slash.
pub(super) fn without_trailing_slashes((fd, name): PathAt<'_>) -> PathAt<'_> {
    (fd, if name.starts_with('/') { name } else { name.trim_end_matches('/') })
}

fn mount_id(path: &Path) -> Result<u64, ErrorCode> {
    let status = wasmlsm_longpath::at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::statx(directory, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID)
    });
    status.map(|status| status.stx_mnt_id).map_err(error_code)
}

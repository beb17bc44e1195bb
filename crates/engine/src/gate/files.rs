//! Judges file calls, by the file that they resolve to.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};
use wasmlsm_audit::{Event, Op, Verdict as Said};
use wasmlsm_policy::{FileKind, FileOp, FileVerdict, Rights, When};
use wasmtime::WasmBacktrace;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::FileGate;
use super::target::Target;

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
    pub op: Op,
    /// The file, if it was judged.
    pub path: Option<PathBuf>,
    /// Where a rename takes it.
    pub moves_to: Option<PathBuf>,
    /// Why the call is bound to fail, whatever the rules say.
    pub doom: Option<ErrorCode>,
}

impl Pass {
    /// For a call that will find `target` taken, or missing. With none, the cause is not known.
    fn doomed(target: Option<&Target>) -> Verdict {
        let cause = |own: &Target| own.kind.map_or(ErrorCode::NoEntry, |_| ErrorCode::Exist);
        Ok(Self { doom: target.map(cause), ..Self::default() })
    }
}

pub(super) type Verdict = Result<Pass, ErrorCode>;

/// One call, at the gate.
pub(super) struct Call<'a> {
    pub files: &'a FileGate,
    /// Walks the guest's stack, which is done only for a function rule or a record.
    pub stack: &'a dyn Fn() -> WasmBacktrace,
}

impl Call<'_> {
    pub fn open(&self, at: At<'_>, open: Open) -> Verdict {
        let Some(Target { path, kind }) = self.files.locate(at, open.follow && !open.exclusive)?
        else {
            return Ok(Pass::default());
        };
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
            None => return Pass::doomed(Some(&Target { path, kind })),
            Some(_) if open.create && open.exclusive => {
                return Pass::doomed(Some(&Target { path, kind }));
            }
            Some(FileKind::Dir) if !writes => FileOp::Use { path: &path, rights: Rights::LIST },
            Some(FileKind::Dir | FileKind::Symlink) => return Ok(Pass::default()),
            Some(_) if open.directory => return Err(ErrorCode::NotDirectory),
            Some(kind) => {
                rights.set(Rights::TRUNCATE, open.truncate && kind == FileKind::Regular);
                FileOp::Use { path: &path, rights }
            }
        };
        let op = self.judge(operation)?;
        Ok(Pass { op, path: Some(path), ..Pass::default() })
    }

    /// Judges a call on an open descriptor that needs `rights`.
    fn held(&self, fd: u32, rights: Rights) -> Verdict {
        self.files
            .path(fd)
            .map_or(Ok(Pass::default()), |path| self.pass(FileOp::Use { path, rights }))
    }

    pub fn list(&self, fd: u32) -> Verdict {
        self.held(fd, Rights::LIST)
    }

    pub fn resize(&self, fd: u32) -> Verdict {
        self.held(fd, Rights::TRUNCATE)
    }

    /// Judges a write at an offset, which the kernel would turn into an append.
    pub fn overwrite(&self, fd: u32) -> Verdict {
        match self.files.path(fd) {
            Some(path) if self.files.gate.judge.right_to_append(path) == Rights::APPEND => {
                self.held(fd, Rights::WRITE)
            }
            _ => Ok(Pass::default()),
        }
    }

    /// Judges setting the times of `name` beneath `fd`, or of `fd` itself.
    pub fn set_times(&self, fd: u32, name: Option<(&str, bool)>) -> Verdict {
        let found = match name {
            Some((name, follow)) => self.files.locate((fd, name), follow)?,
            None => self.files.path(fd).map(|path| Target {
                path: path.into(),
                kind: Some(if path.is_dir() { FileKind::Dir } else { FileKind::Regular }),
            }),
        };
        let Some(Target { path, kind: Some(kind) }) = &found else {
            return Pass::doomed(found.as_ref());
        };
        let pass = self.pass(FileOp::SetTimes { path, kind: *kind })?;
        // To follow a link, Wasmtime opens the file, and a folder opens only to be listed.
        if *kind == FileKind::Dir && name.is_some_and(|(_, follow)| follow) {
            self.judge(FileOp::Use { path, rights: Rights::LIST })?;
        }
        Ok(pass)
    }

    pub fn make(&self, at: At<'_>, kind: FileKind) -> Verdict {
        match self.files.locate(at, false)? {
            Some(Target { path, kind: None }) => {
                self.pass(FileOp::Create { path: &path, kind, rights: Rights::empty() })
            }
            taken => Pass::doomed(taken.as_ref()),
        }
    }

    pub fn remove(&self, at: At<'_>) -> Verdict {
        match self.files.locate(at, false)? {
            Some(Target { path, kind: Some(kind) }) => {
                self.pass(FileOp::Remove { path: &path, kind })
            }
            missing => Pass::doomed(missing.as_ref()),
        }
    }

    pub fn rename(&self, from: At<'_>, to: At<'_>) -> Verdict {
        match (self.files.locate(from, false)?, self.files.locate(to, false)?) {
            (Some(Target { path: from, kind: Some(kind) }), Some(to)) => {
                let operation =
                    FileOp::Rename { from: &from, to: &to.path, kind, replaces: to.kind };
                let pass = self.within_mount(from.parent(), &to.path, operation)?;
                Ok(Pass { moves_to: Some(to.path), ..pass })
            }
            (from, _) => Pass::doomed(from.as_ref().filter(|own| own.kind.is_none())),
        }
    }

    pub fn link(&self, from: At<'_>, to: At<'_>) -> Verdict {
        match (self.files.locate(from, false)?, self.files.locate(to, false)?) {
            (
                Some(Target { path: from, kind: Some(kind) }),
                Some(Target { path: to, kind: None }),
            ) => self.within_mount(Some(&from), &to, FileOp::Link { from: &from, to: &to, kind }),
            (Some(Target { kind: Some(_), .. }), taken) => Pass::doomed(taken.as_ref()),
            (missing, _) => Pass::doomed(missing.as_ref()),
        }
    }

    /// Wasmtime reports `EXDEV` as an I/O error, on which no program falls back to copying.
    fn within_mount(&self, from: Option<&Path>, to: &Path, operation: FileOp<'_>) -> Verdict {
        let mount = |path: Option<&Path>| {
            Some(
                rustix::fs::statx(CWD, path?, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID)
                    .ok()?
                    .stx_mnt_id,
            )
        };
        let is_within = mount(from) == mount(to.parent());
        // A move that no rule could make possible is nothing to learn from.
        let pass = if is_within || !self.files.gate.judge.is_on_trial() {
            self.pass(operation)?
        } else {
            Pass::default()
        };
        if is_within { Ok(pass) } else { Err(ErrorCode::CrossDevice) }
    }

    fn pass(&self, operation: FileOp<'_>) -> Verdict {
        Ok(Pass {
            op: self.judge(operation)?,
            path: Some(operation.path().into()),
            ..Pass::default()
        })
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

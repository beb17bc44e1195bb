//! The paths of one instance's open descriptors, and what becomes of a call that has been judged.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use wasmlsm_audit::{Event, Op, Verdict};
use wasmtime_wasi::filesystem::{self, Descriptor};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::{FsPerms, OpenMode};

use super::Gate;
use super::files::{At, Open, Pass};
use super::target::{self, Lost, Recent, Target};

/// The gate, as one instance passes it.
#[derive(Debug)]
pub(crate) struct FileGate {
    pub(super) gate: Arc<Gate>,
    held: HashMap<u32, Held>,
    /// Only for an instance that is alone in its process, and whose rules the kernel holds too.
    recent: Option<RefCell<Recent>>,
}

#[derive(Debug)]
struct Held {
    path: PathBuf,
    /// Its device and inode, where it matters that another instance may have moved it.
    identity: Option<(u64, u64)>,
}

/// How a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// The kernel said `EACCES`.
    Refused,
    /// An I/O error, which is what Wasmtime makes of `EROFS` and `EXDEV` too.
    Unexplained,
    /// `EPERM`, which is Wasmtime's answer to any change beneath a read-only preopen.
    Forbidden,
    Failed,
}

fn identify(path: &Path) -> Option<(u64, u64)> {
    rustix::fs::lstat(path).ok().map(|own| (own.st_dev, own.st_ino))
}

impl FileGate {
    pub fn new(gate: Arc<Gate>, is_alone: bool) -> Self {
        let recent = (is_alone && !gate.is_conditional()).then(RefCell::default);
        Self { gate, held: HashMap::new(), recent }
    }

    pub fn opened(&mut self, fd: u32, path: Option<PathBuf>) {
        let Some(path) = path else { return drop(self.held.remove(&fd)) };
        let identity = self.gate.is_conditional().then(|| identify(&path)).flatten();
        self.held.insert(fd, Held { path, identity });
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

    pub(super) fn path(&self, fd: u32) -> Option<&Path> {
        self.held.get(&fd).map(|held| &*held.path)
    }

    /// A descriptor of `/`, if the guest has left one open.
    pub(super) fn root(&self) -> Option<u32> {
        self.held.iter().find(|(_, held)| held.path.parent().is_none()).map(|(fd, _)| *fd)
    }

    /// `None` if the file cannot be found. Such a call fails by itself, or the kernel judges it;
    /// but where the kernel holds less than the gate, it fails here.
    pub(super) fn locate(
        &self,
        (fd, name): At<'_>,
        follow: bool,
    ) -> Result<Option<Target>, ErrorCode> {
        let is_in_place =
            |held: &&Held| held.identity.is_none() || held.identity == identify(&held.path);
        let found = match (self.held.get(&fd).filter(is_in_place), &self.recent) {
            (None, _) => Err(Lost::Otherwise),
            (Some(base), Some(recent)) => recent.borrow_mut().locate(&base.path, name, follow),
            (Some(base), None) => target::locate(&base.path, name, follow),
        };
        if let Err(Lost::AbsoluteLink(link)) = &found {
            self.report_refusal(Op::Follow, link, "WASI follows no link with an absolute target");
        }
        match found {
            Err(_) if self.gate.is_conditional() => Err(ErrorCode::NoEntry),
            found => Ok(found.ok()),
        }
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
        let path = pass
            .path
            .as_ref()
            .filter(|path| (open.write || open.create) && self.gate.judge.is_append_only(path))?;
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

    /// Takes note of how a call that had `pass` ended, and returns a better error if it has one.
    pub(super) fn ended(&mut self, pass: &Pass, outcome: Outcome) -> Result<(), ErrorCode> {
        // Else `rm -f` and `mkdir -p` would fail under a policy that gives just what they needed.
        if let (Some(doom), Outcome::Forbidden | Outcome::Unexplained) = (pass.doom, outcome) {
            return Err(doom);
        }
        let Some(path) = &pass.path else { return Ok(()) };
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
            (Outcome::Unexplained, Some(_)) if path.is_dir() && is_on_overlay(path) => {
                return Err(ErrorCode::CrossDevice);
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

fn is_on_overlay(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|own| own.f_type == libc::OVERLAYFS_SUPER_MAGIC)
}

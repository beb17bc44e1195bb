//! Tracks the path of each descriptor that an instance has open.
//!
//! WASI names a file by a directory descriptor and a relative path, while rules name absolute
//! paths. This table connects the two.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_policy::{FileKind, Preopen};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::resolve::{self, ResolveError, ResolvedPath};
use super::standard_streams::StandardStream;
use super::state::Gate;

/// A directory descriptor and a path relative to it, as `openat` takes them.
pub(crate) type PathAt<'a> = (u32, &'a str);

/// The gate's state for one instance: the task's [`Gate`] and the instance's open descriptors.
#[derive(Debug)]
pub(crate) struct FileGate {
    pub(super) gate: Arc<Gate>,
    descriptors: BTreeMap<u32, OpenDescriptor>,
    /// Those of the descriptors that are preopens.
    preopens: BTreeMap<u32, OpenPreopen>,
    /// Whether the guest's libc has been told the working directory.
    pub(super) has_called_chdir: Cell<bool>,
}

/// The file that a descriptor refers to.
#[derive(Debug)]
pub(super) struct OpenDescriptor {
    pub path: PathBuf,
    pub kind: FileKind,
    /// The device and inode of a directory when it was opened. They are recorded only if the gate
    /// is the sole enforcer, to detect that another process has since moved the directory away from
    /// `path`.
    identity: Option<Result<(u64, u64), Errno>>,
    /// The stream that the descriptor stands for, if the guest has opened one by its path.
    pub stream: Option<StandardStream>,
}

#[derive(Debug)]
struct OpenPreopen {
    /// The absolute path by which the guest knows the directory.
    name: PathBuf,
    is_working_directory: bool,
}

fn device_and_inode(path: &Path) -> Result<(u64, u64), Errno> {
    wasmlsm_longpath::lstat(path).map(|status| (status.st_dev, status.st_ino))
}

/// The device and inode of what is at the absolute `path`. Fails if the path has a symlink above it.
fn identity_without_symlinks(path: &Path) -> Result<(u64, u64), Errno> {
    if path.parent() == Some(Path::new("/")) {
        return device_and_inode(path);
    }
    // Our seccomp filter refuses `openat2` before Landlock ABI 3, so each name is then opened alone.
    let opened = resolve::open_without_symlinks(path).or_else(|_| {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let root = rustix::fs::openat(CWD, "/", flags, Mode::empty())?;
        let open = |parent, name| rustix::fs::openat(parent, name, flags, Mode::empty());
        path.iter().skip(1).try_fold(root, open)
    });
    identity_of(opened?.as_fd())
}

fn identity_of(directory: BorrowedFd<'_>) -> Result<(u64, u64), Errno> {
    rustix::fs::fstat(directory).map(|status| (status.st_dev, status.st_ino))
}

/// Converts `errno` to the WASI error that the guest gets.
pub(super) fn error_code(errno: Errno) -> ErrorCode {
    std::io::Error::from(errno).into()
}

impl FileGate {
    pub fn new(gate: Arc<Gate>) -> Self {
        let (descriptors, preopens, has_called_chdir) = Default::default();
        Self { gate, descriptors, preopens, has_called_chdir }
    }

    /// Records that `fd` is `preopen`, for a guest whose working directory is `cwd`.
    pub fn record_preopen(&mut self, fd: u32, preopen: &Preopen, cwd: &str) {
        self.record_open(fd, preopen.path().into(), FileKind::Dir);
        let name = wasmlsm_policy::path::absolute(cwd.as_ref(), preopen.name().as_ref());
        let is_working_directory = preopen.name() == "." && name != Path::new("/");
        self.preopens.insert(fd, OpenPreopen { name, is_working_directory });
    }

    /// Does the same as [`Self::record_preopen`] if `directory` is the directory at the preopen's
    /// path, and returns whether it is.
    ///
    /// A preopen that is no mount point can be moved or replaced with a symlink, both before
    /// Wasmtime opens it and afterwards. The gate would then judge other files than Wasmtime opens.
    pub fn record_verified_preopen(
        &mut self,
        fd: u32,
        directory: BorrowedFd<'_>,
        preopen: &Preopen,
        cwd: &str,
    ) -> bool {
        // The root can be neither moved nor replaced.
        if preopen.path() == "/" {
            self.record_preopen(fd, preopen, cwd);
            return true;
        }
        let identity = identity_of(directory);
        if identity.is_err() || identity_without_symlinks(preopen.path()) != identity {
            return false;
        }
        self.record_preopen(fd, preopen, cwd);
        // Another instance may have replaced the directory since the comparison.
        self.descriptors
            .entry(fd)
            .and_modify(|open| open.identity = open.identity.and(Some(identity)));
        true
    }

    pub fn record_open(&mut self, fd: u32, path: PathBuf, kind: FileKind) {
        let identity =
            (self.gate.is_sole_enforcer && kind == FileKind::Dir).then(|| device_and_inode(&path));
        self.descriptors.insert(fd, OpenDescriptor { path, kind, identity, stream: None });
    }

    /// Records the `stream` that the open descriptor `fd` stands for.
    pub(super) fn record_stream(&mut self, fd: u32, stream: Option<StandardStream>) {
        self.descriptors.entry(fd).and_modify(|descriptor| descriptor.stream = stream);
    }

    /// The stream that `fd` stands for, if the guest has opened one by its path.
    pub fn standard_stream(&self, fd: u32) -> Option<StandardStream> {
        self.descriptors.get(&fd)?.stream
    }

    pub fn record_close(&mut self, fd: u32) {
        self.descriptors.remove(&fd);
        self.preopens.remove(&fd);
    }

    pub fn record_renumber(&mut self, from: u32, to: u32) {
        let (descriptor, preopen) = (self.descriptors.remove(&from), self.preopens.remove(&from));
        self.record_close(to);
        self.descriptors.extend(descriptor.map(|descriptor| (to, descriptor)));
        self.preopens.extend(preopen.map(|preopen| (to, preopen)));
    }

    /// Updates the descriptors at or beneath `from` after the guest has renamed it to `to`.
    pub(super) fn record_rename(&mut self, from: &Path, to: &Path) {
        for descriptor in self.descriptors.values_mut() {
            if let Ok(relative) = descriptor.path.strip_prefix(from) {
                descriptor.path = to.iter().chain(relative).collect();
            }
        }
    }

    /// Looks up `fd`. The table has every descriptor except those of stdio, on which no checked
    /// file call works.
    pub(super) fn descriptor(&self, fd: u32) -> Result<&OpenDescriptor, ErrorCode> {
        self.descriptors.get(&fd).ok_or(ErrorCode::BadDescriptor)
    }

    /// The path by which the guest knows `fd`, if that is a preopen.
    pub(super) fn preopen_name(&self, fd: u32) -> Option<&Path> {
        Some(&self.preopens.get(&fd)?.name)
    }

    /// The preopens that the guest still has open, with the paths by which it knows them.
    pub(super) fn preopen_names(&self) -> impl Iterator<Item = (u32, &Path)> {
        self.preopens.iter().map(|(fd, preopen)| (*fd, &*preopen.name))
    }

    /// The preopens that the guest still has open, with their real paths.
    pub(super) fn preopen_paths(&self) -> impl Iterator<Item = (u32, &Path)> {
        self.preopens.keys().filter_map(|fd| Some((*fd, &*self.descriptors.get(fd)?.path)))
    }

    /// Whether `fd` is the preopen of a working directory other than `/`.
    pub(super) fn is_working_directory(&self, fd: u32) -> bool {
        self.preopens.get(&fd).is_some_and(|preopen| preopen.is_working_directory)
    }

    /// Resolves a path beneath an open directory. An error is returned to the guest as the result
    /// of its call.
    pub(super) fn resolve(&self, at: PathAt<'_>, follow: bool) -> Result<ResolvedPath, ErrorCode> {
        self.try_resolve(at, follow).map_err(|error| match error {
            ResolveError::Os(errno) | ResolveError::Unreachable { errno, .. } => error_code(errno),
            ResolveError::LeavesBase { .. } => ErrorCode::NotPermitted,
        })
    }

    /// Does the same as [`Self::resolve`], but says where a path that leaves its directory goes.
    pub(super) fn try_resolve(
        &self,
        (fd, name): PathAt<'_>,
        follow: bool,
    ) -> Result<ResolvedPath, ResolveError> {
        let base = self.descriptors.get(&fd).ok_or(Errno::BADF)?;
        if base.kind != FileKind::Dir {
            return Err(Errno::NOTDIR.into());
        }
        if let Some(identity) = base.identity
            && identity? != device_and_inode(&base.path)?
        {
            return Err(Errno::NOENT.into());
        }
        resolve::resolve(&base.path, name, follow)
    }

    /// Reports a denial that no rule of the policy caused, with `reason` as its explanation.
    pub(super) fn report_denial(&self, op: Op, path: &Path, reason: &str) {
        self.gate.reporter.report((op, path, reason), || {
            let path = self.gate.evaluator.watched().guest_path(path);
            let (path, note) = (Some(path.to_string_lossy().into()), Some(reason.into()));
            Event { path, note, verdict: Some(Verdict::Denied), ..Event::of(op) }
        });
    }
}

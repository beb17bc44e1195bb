//! Tracks the path of each descriptor that an instance has open.
//!
//! WASI names a file by a directory descriptor and a relative path, while rules name absolute
//! paths. This table connects the two.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_policy::FileKind;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::resolve::{self, DirectoryCache, ResolveError, ResolvedPath};
use super::state::Gate;

/// A directory descriptor and a path relative to it, as `openat` takes them.
pub(crate) type PathAt<'a> = (u32, &'a str);

/// The gate's state for one instance: the task's [`Gate`] and the instance's open descriptors.
#[derive(Debug)]
pub(crate) struct FileGate {
    pub(super) gate: Arc<Gate>,
    descriptors: HashMap<u32, OpenDescriptor>,
    /// Present only if the instance is alone in its process and the kernel enforces the same rules
    /// as the gate. The kernel then catches any call that a stale entry lets through.
    directory_cache: Option<RefCell<DirectoryCache>>,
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
}

fn device_and_inode(path: &Path) -> Result<(u64, u64), Errno> {
    wasmlsm_longpath::lstat(path).map(|status| (status.st_dev, status.st_ino))
}

/// Converts `errno` to the WASI error that the guest gets.
pub(super) fn error_code(errno: Errno) -> ErrorCode {
    std::io::Error::from(errno).into()
}

impl FileGate {
    /// `is_only_instance` says that no other instance runs in this process.
    pub fn new(gate: Arc<Gate>, is_only_instance: bool) -> Self {
        let directory_cache = (is_only_instance && !gate.is_sole_enforcer).then(RefCell::default);
        Self { gate, descriptors: HashMap::new(), directory_cache }
    }

    pub fn record_preopen(&mut self, fd: u32, path: &Path) {
        self.record_open(fd, path.into(), FileKind::Dir);
    }

    pub fn record_open(&mut self, fd: u32, path: PathBuf, kind: FileKind) {
        let identity =
            (self.gate.is_sole_enforcer && kind == FileKind::Dir).then(|| device_and_inode(&path));
        self.descriptors.insert(fd, OpenDescriptor { path, kind, identity });
    }

    pub fn record_close(&mut self, fd: u32) {
        self.descriptors.remove(&fd);
    }

    pub fn record_renumber(&mut self, from: u32, to: u32) {
        match self.descriptors.remove(&from) {
            Some(descriptor) => drop(self.descriptors.insert(to, descriptor)),
            None => self.record_close(to),
        }
    }

    /// Updates the descriptors at or beneath `from` after the guest has renamed it to `to`.
    pub(super) fn record_rename(&mut self, from: &Path, to: &Path) {
        for descriptor in self.descriptors.values_mut() {
            if let Ok(relative) = descriptor.path.strip_prefix(from) {
                descriptor.path = to.iter().chain(relative).collect();
            }
        }
    }

    pub(super) fn clear_directory_cache(&mut self) {
        if let Some(cache) = &mut self.directory_cache {
            cache.get_mut().clear();
        }
    }

    /// Looks up `fd`. The table has every descriptor except those of stdio, on which no checked
    /// file call works.
    pub(super) fn descriptor(&self, fd: u32) -> Result<&OpenDescriptor, ErrorCode> {
        self.descriptors.get(&fd).ok_or(ErrorCode::BadDescriptor)
    }

    /// Returns a descriptor for `/`, unless the guest has closed them all.
    pub fn root_fd(&self) -> Option<u32> {
        self.descriptors
            .iter()
            .find(|(_, descriptor)| descriptor.path.parent().is_none())
            .map(|(fd, _)| *fd)
    }

    /// Resolves a path beneath an open directory. An error is returned to the guest as the result
    /// of its call.
    pub(super) fn resolve(
        &self,
        (fd, name): PathAt<'_>,
        follow: bool,
    ) -> Result<ResolvedPath, ErrorCode> {
        let base = self.descriptor(fd)?;
        if base.kind != FileKind::Dir {
            return Err(ErrorCode::NotDirectory);
        }
        if let Some(identity) = base.identity
            && identity.map_err(error_code)? != device_and_inode(&base.path).map_err(error_code)?
        {
            return Err(ErrorCode::NoEntry);
        }
        let resolved = match &self.directory_cache {
            Some(cache) => cache.borrow_mut().resolve(&base.path, name, follow),
            None => resolve::resolve(&base.path, name, follow),
        };
        resolved.map_err(|error| match error {
            ResolveError::Os(errno) => error_code(errno),
            ResolveError::AbsoluteSymlink(path) => {
                let reason = "WASI does not follow a symlink with an absolute target";
                self.report_denial(Op::Follow, &path, reason);
                ErrorCode::NotPermitted
            }
        })
    }

    /// Reports a denial that no rule of the policy caused, with `reason` as its explanation.
    pub(super) fn report_denial(&self, op: Op, path: &Path, reason: &str) {
        self.gate.reporter.report((op, path, reason), || {
            let (path, note) = (Some(path.to_string_lossy().into()), Some(reason.into()));
            Event { path, note, verdict: Some(Verdict::Denied), ..Event::of(op) }
        });
    }
}

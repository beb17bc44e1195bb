//! Allows the most common `open` without examining its file first: one that only reads, of a path
//! with no symlink in it.
//!
//! The gate normally calls `lstat` to learn which file a path leads to. Here it judges the path as
//! it is written, and the caller has the kernel refuse a symlink in the last component. The file
//! that is opened is then the file that was judged.
//!
//! Nothing is denied here. If the policy does not simply allow the read, if the `open` fails, or if
//! it finds a directory, the call starts again at [`FileCall::route_and_check_open`].

use std::path::PathBuf;

use wasmlsm_policy::{FileKind, FileOp, Rights};

use super::descriptors::{FileGate, PathAt};
use super::files::{FileCall, OpenRequest};
use super::resolve::{is_plain, open_without_symlinks};
use super::working_directory::Purpose;

/// Proof that the policy allows reading a path, provided that it is no symlink and no directory.
#[derive(Debug)]
pub(crate) struct PlainRead {
    /// The directory at which the guest's path must start.
    pub fd: u32,
    path: PathBuf,
}

impl PlainRead {
    fn operation(&self) -> FileOp<'_> {
        FileOp::Use { path: &self.path, rights: Rights::READ }
    }
}

impl FileGate {
    /// Returns `None` if the `open` needs the full check. Otherwise the caller must open the path
    /// without following a symlink.
    pub fn check_plain_read(&self, at: PathAt<'_>, request: OpenRequest) -> Option<PlainRead> {
        // A gate that serializes its calls may have rules that depend on the stack or the taint.
        if request.writes() || request.directory || self.gate.serializes_file_calls() {
            return None;
        }
        self.gate.sync_taint();
        let (fd, name) = self.choose_start(at, Purpose::Read);
        let base = self.descriptor(fd).ok().filter(|_| is_plain(name))?;
        // `join` would allocate twice.
        let mut path = PathBuf::with_capacity(base.path.as_os_str().len() + 1 + name.len());
        path.extend([&*base.path, name.as_ref()]);
        let read = PlainRead { fd, path };
        let decision = self.gate.evaluator.evaluate_file(read.operation(), &|_| true);
        let is_simply_allowed = !decision.is_notable() && decision.taint.is_none();
        // Another process may have moved a directory that the guest has opened away from its path.
        let has_plain_parent = || {
            (!name.contains('/') && self.preopen_name(fd).is_some())
                || read.path.parent().is_some_and(|parent| open_without_symlinks(parent).is_ok())
        };
        (is_simply_allowed && has_plain_parent()).then_some(read)
    }

    /// Records the descriptor that the `open` of `read` has returned. The rules treat all files
    /// other than directories alike.
    pub fn finish_plain_read(&mut self, fd: u32, read: PlainRead) {
        self.record_open(fd, read.path, FileKind::Regular);
    }
}

impl FileCall<'_> {
    /// Reports an `open` that has succeeded, if allowed calls are being recorded.
    pub fn report_plain_read(&self, read: &PlainRead) {
        if self.files.gate.records_allowed_calls() {
            let _ = self.decide(read.operation());
        }
    }
}

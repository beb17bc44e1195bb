//! Handles the outcome of a file call that the gate has allowed.
//!
//! The call may have changed paths that the gate tracks. The kernel may also have refused it for a
//! reason outside the policy, which the gate then explains to the user.

use std::path::Path;

use wasmlsm_audit::Op;
use wasmlsm_policy::FileKind;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::descriptors::FileGate;
use super::files::Permit;

/// The result of Wasmtime's implementation of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Succeeded,
    /// The kernel returned `EACCES`.
    AccessDenied,
    /// A generic I/O error. Wasmtime also reports `EROFS` and `EXDEV` in this way.
    IoError,
    OtherError,
}

impl FileGate {
    /// Updates the gate after the call that `permit` allowed has returned. An error replaces
    /// Wasmtime's less precise one as the guest's result.
    pub fn finish_call(&mut self, permit: &Permit, outcome: Outcome) -> Result<(), ErrorCode> {
        let path = &permit.path;
        // If this call tainted the task, it no longer needs the kernel's startup rules.
        self.gate.sync_taint();
        match (outcome, &permit.moves_to) {
            (Outcome::Succeeded, Some(to)) => self.record_rename(path, to),
            (Outcome::AccessDenied, _) => self.report_denial(
                permit.op,
                path,
                "the file rules allow it, so check its owner and mode, whether it was replaced \
                 after the task started, and `dev-deny`",
            ),
            // A read fails for other reasons, such as opening a socket or running out of descriptors.
            (Outcome::IoError, _) if matches!(permit.op, Op::Read | Op::List) => {}
            (Outcome::IoError, _) if is_on_read_only_mount(path) => {
                self.report_denial(
                    permit.op,
                    path,
                    "the file rules allow it, but it is mounted read-only",
                );
                return Err(ErrorCode::ReadOnly);
            }
            // Overlayfs cannot rename a directory of its lower layer. Programs fall back to copying
            // only if they get `EXDEV`.
            (Outcome::IoError, Some(_)) if is_directory_on_overlay(path) => {
                return Err(ErrorCode::CrossDevice);
            }
            _ => {}
        }
        Ok(())
    }

    /// Records the descriptor that the `open` of `permit` has returned.
    pub fn finish_open(&mut self, fd: u32, permit: Permit, kind: FileKind) {
        self.record_open(fd, permit.path, kind);
        self.record_stream(fd, permit.stream);
    }

    /// If a rename failed because its directory is in the lower layer of a review, has the
    /// directory copied up. Returns whether the rename should be tried again.
    ///
    /// In a user namespace, overlayfs renames only a directory that is entirely in its upper layer.
    pub fn prepare_retry(&self, permit: &Permit, outcome: Outcome) -> bool {
        let Some(review) = self.gate.review() else { return false };
        (permit.op, outcome) == (Op::Rename, Outcome::IoError)
            && is_directory_on_overlay(&permit.path)
            && review.copy_up(&permit.path)
    }
}

fn is_on_read_only_mount(path: &Path) -> bool {
    let mount = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    mount.is_some_and(|mount| mount.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

fn is_directory_on_overlay(path: &Path) -> bool {
    let mount = path.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    mount.is_some_and(|mount| mount.f_type == libc::OVERLAYFS_SUPER_MAGIC)
        && wasmlsm_longpath::is_directory(path) == Ok(true)
}

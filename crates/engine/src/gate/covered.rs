//! Reports the calls that fail because a mount covers their path.
//!
//! A directory with a `*` exception is covered with an empty one, and so are `/proc` and `/sys`.
//! The files beneath seem not to exist, so a call on one of them fails before the gate decides on
//! it.

use std::path::Path;

use wasmlsm_policy::{FileOp, Rights};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::descriptors::PathAt;
use super::files::FileCall;
use super::resolve::{ResolveError, ResolvedPath};

impl FileCall<'_> {
    /// Reports a denial if a call that needed `rights` on `at` has failed with `error` because of a
    /// cover. The guest still gets `error`, as a native program would.
    pub(super) fn report_if_covered(
        &self,
        at: PathAt<'_>,
        follow: bool,
        rights: Rights,
        error: ErrorCode,
    ) {
        let files = self.files.gate.evaluator.files();
        if !matches!(error, ErrorCode::NoEntry | ErrorCode::Access) || !files.has_covers() {
            return;
        }
        let path = match self.files.try_resolve(at, follow) {
            Ok(ResolvedPath { path, kind: None, .. }) if error == ErrorCode::NoEntry => path,
            Err(ResolveError::Unreachable { path, .. }) => {
                wasmlsm_policy::path::absolute(Path::new("/"), &path)
            }
            _ => return,
        };
        if files.is_covered(&path) {
            let _ = self.decide(FileOp::Use { path: &path, rights });
        }
    }
}

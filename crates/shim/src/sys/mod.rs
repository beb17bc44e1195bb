//! Small helpers around the operating system and the standard library.
//!
//! Every process of the shim may run this code, with whatever privilege that process has. It calls
//! no other directory of this crate.

pub mod json;
pub mod log_capture;
mod mutex;
pub mod reaper;

use std::io::ErrorKind;

pub use mutex::lock;

/// Whether an error of this kind means that the disk is full or read-only.
pub fn is_unwritable(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::ReadOnlyFilesystem | ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}

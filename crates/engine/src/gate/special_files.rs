//! Opens the files that Wasmtime cannot open by itself: append-only files and standard streams.

use std::fs::File;

use rustix::fs::{Mode, OFlags};
use wasmtime_wasi::filesystem::{self, Descriptor};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::{FsPerms, OpenMode};

use super::descriptors::{FileGate, error_code};
use super::files::{OpenRequest, Permit};

impl FileGate {
    /// Opens the file of `permit` if Wasmtime cannot. Returns `None` for any other file.
    pub fn open_special(
        &self,
        permit: &Permit,
        request: OpenRequest,
    ) -> Option<Result<Descriptor, ErrorCode>> {
        match permit.stream {
            Some(stream) => Some(stream.placeholder()),
            None => self.open_append_only(permit, request),
        }
    }

    /// Opens the file of `permit` if the policy allows only appending to it.
    ///
    /// The kernel allows opening such a file only with `O_APPEND`, which Wasmtime never sets.
    fn open_append_only(
        &self,
        permit: &Permit,
        request: OpenRequest,
    ) -> Option<Result<Descriptor, ErrorCode>> {
        let path = &permit.path;
        if !((request.write || request.create) && self.gate.evaluator.is_append_only(path)) {
            return None;
        }
        let reads = request.read || !request.write;
        let mut flags = if reads { OFlags::RDWR } else { OFlags::WRONLY } | OFlags::APPEND;
        flags.set(OFlags::CREATE, request.create);
        flags.set(OFlags::EXCL, request.exclusive);
        let mode = Mode::from_raw_mode(if request.create { 0o666 } else { 0 });
        let opened = wasmlsm_longpath::open(path, flags | OFlags::NOFOLLOW, mode);
        let open_mode = if reads { OpenMode::all() } else { OpenMode::WRITE };
        let file = |fd| filesystem::File::new(File::from(fd), FsPerms::ReadWrite, open_mode, true);
        Some(opened.map(|fd| Descriptor::File(file(fd))).map_err(error_code))
    }
}

//! Lets a guest open its own stdin, stdout and stderr by a path, such as `/dev/stdout`.
//!
//! These paths lead through `/proc`, which a guest cannot see, to a pipe, on which Wasmtime's reads
//! and writes at an offset would fail. So no file is opened. The guest gets a placeholder
//! descriptor, and the wrappers connect its reads and writes to the stream that it already has.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use wasmlsm_policy::FileKind;
use wasmlsm_policy::path::{STANDARD_STREAMS, standard_stream};
use wasmtime_wasi::filesystem::{self, Descriptor};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::{FsPerms, OpenMode};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StandardStream {
    Stdin,
    Stdout,
    Stderr,
}

impl StandardStream {
    /// The stream that `path` names, unless a volume has replaced that stream's symlink in `/dev`.
    pub(super) fn named_by(path: &Path) -> Option<Self> {
        let stream = [Self::Stdin, Self::Stdout, Self::Stderr][standard_stream(path)?];
        let status = wasmlsm_longpath::lstat(stream.path()).ok()?;
        (FileKind::from_mode(status.st_mode) == FileKind::Symlink).then_some(stream)
    }

    /// The path by which rules and denials name the stream.
    pub(super) fn path(self) -> &'static Path {
        Path::new(STANDARD_STREAMS[self as usize])
    }

    /// Creates the descriptor that stands for the stream in Wasmtime's table. It is a disconnected
    /// socket, so that resizing it or writing at an offset cannot affect a file to which the stream
    /// is redirected.
    pub(super) fn placeholder(self) -> Result<Descriptor, ErrorCode> {
        let socket = File::from(OwnedFd::from(UnixStream::pair()?.0));
        let mode = if self == Self::Stdin { OpenMode::READ } else { OpenMode::WRITE };
        Ok(Descriptor::File(filesystem::File::new(socket, FsPerms::ReadWrite, mode, true)))
    }
}

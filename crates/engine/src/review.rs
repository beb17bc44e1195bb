//! Enforces the size limit of a review where no file system does, as under `wasmlsm run`.
//!
//! Before a call that can use disk space, the gate reserves that space from the process that
//! supervises the review. Each request and each reply is one line of JSON on a socket.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

/// The disk space that a file system may use for one new directory entry, or for one write in
/// addition to its data.
const BLOCK_SIZE: u64 = 4096;
/// The maximum length of a request in bytes. It is a multiple of the longest path because JSON
/// encodes a path as a list of numbers.
const MAX_REQUEST_BYTES: u64 = 8 * wasmlsm_longpath::MAX_PATH as u64;

/// A request from the gate to the process that supervises the review.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Asks for disk space. The reply is the number of bytes that the guest may add from now on.
    Reserve {
        /// The smallest grant that lets the call proceed.
        bytes: u64,
        /// The path and size of a file that overlayfs is about to copy to its upper layer, unless
        /// it is there already. The reply does not include the space for that copy.
        copies: Option<(OsString, u64)>,
    },
    /// Asks for a directory to be copied entirely into the upper layer, where it can be renamed.
    CopyUp(OsString),
}

/// Replies to the requests on `socket` until the guest closes it. `handle` returns `None` to refuse
/// a request.
pub fn serve(
    socket: &UnixStream,
    mut handle: impl FnMut(Request) -> Option<u64>,
) -> io::Result<()> {
    let mut reader = BufReader::new(socket);
    while let Some(request) = receive(&mut reader)? {
        send(socket, &handle(request))?;
    }
    Ok(())
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

fn receive<T: for<'a> Deserialize<'a>>(reader: impl BufRead) -> io::Result<Option<T>> {
    let line = reader.take(MAX_REQUEST_BYTES).lines().next().transpose()?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}

/// The gate's end of the socket, and the disk space that it has been granted.
#[derive(Debug)]
pub(crate) struct ReviewClient {
    socket: UnixStream,
    /// The number of bytes that may still be reserved without a new request. This lock also keeps
    /// requests from interleaving on the socket.
    granted: Mutex<u64>,
    /// The bytes reserved by calls that are still running, which the supervisor may not see yet
    /// when it measures the review.
    in_flight: AtomicU64,
}

/// The disk space reserved for one call. It must be kept until that call has returned.
#[derive(Debug)]
pub(crate) struct Reservation {
    client: Arc<ReviewClient>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.client.in_flight.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}

impl ReviewClient {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, granted: Mutex::new(0), in_flight: AtomicU64::new(0) }
    }

    /// Sends `request` and returns the reply. A broken socket counts as a refusal.
    fn send_request(&self, request: &Request) -> Option<u64> {
        send(&self.socket, request).ok()?;
        receive(BufReader::new(&self.socket)).ok()??
    }

    /// Reserves space for writing `bytes` to an open file.
    pub fn reserve_write(self: &Arc<Self>, bytes: u64) -> Result<Reservation, ErrorCode> {
        self.reserve(bytes + 2 * BLOCK_SIZE, None)
    }

    /// Reserves space for changing the directory entries at `paths`. Overlayfs first copies up
    /// their parent directories and, if given, the file `copied`, which is a path with its size.
    pub fn reserve_change(
        self: &Arc<Self>,
        paths: &[&Path],
        copied: Option<(&Path, u64)>,
    ) -> Result<Reservation, ErrorCode> {
        let entries = paths.iter().map(|path| path.iter().count() as u64 + 2).sum::<u64>();
        self.reserve(entries * BLOCK_SIZE, copied)
    }

    fn reserve(
        self: &Arc<Self>,
        bytes: u64,
        copied: Option<(&Path, u64)>,
    ) -> Result<Reservation, ErrorCode> {
        let mut granted = self.granted.lock().unwrap_or_else(PoisonError::into_inner);
        let reserved = bytes.saturating_add(copied.map_or(0, |(_, size)| size));
        let remaining = granted.checked_sub(reserved).or_else(|| {
            // The supervisor accounts for the copy itself, because an earlier call has usually made
            // it already.
            let bytes = bytes.saturating_add(self.in_flight.load(Ordering::SeqCst));
            let copies = copied.map(|(path, size)| (path.into(), size));
            self.send_request(&Request::Reserve { bytes, copies })?.checked_sub(bytes)
        });
        *granted = remaining.unwrap_or(0);
        remaining.ok_or(ErrorCode::InsufficientSpace)?;
        self.in_flight.fetch_add(reserved, Ordering::SeqCst);
        Ok(Reservation { client: self.clone(), bytes: reserved })
    }

    /// Asks for `directory` to be copied into the upper layer, and returns whether that succeeded.
    pub fn copy_up(&self, directory: &Path) -> bool {
        let mut granted = self.granted.lock().unwrap_or_else(PoisonError::into_inner);
        // The copy uses disk space, so the next call must ask for a new grant.
        *granted = 0;
        self.send_request(&Request::CopyUp(directory.into())).is_some()
    }
}

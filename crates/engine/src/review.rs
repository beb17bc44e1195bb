//! The guest's side of a review whose size no file system limits, as under `wasmlsm run`.
//!
//! Before a call that can take disk space, the gate reserves that space from the process that
//! watches the review. Each request and each answer is one line of JSON on a socket.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

/// What a file system may take for one new name, or for one write beyond its bytes.
const BLOCK: u64 = 4096;
/// The longest request, in bytes. A path is written as a list of numbers.
const MAX_REQUEST: u64 = 8 * wasmlsm_longpath::MAX_PATH as u64;

/// What the gate asks of the process that watches the review.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Asks for room. The answer is how many bytes the guest may add from now on.
    Reserve {
        /// The least that is of use.
        bytes: u64,
        /// A file, with its size, that the overlay is about to copy to its upper layer unless it is
        /// there already. The answer does not include the room for that.
        copies: Option<(OsString, u64)>,
    },
    /// Asks that a directory be moved wholly into the upper layer, where it can be renamed.
    CopyUp(OsString),
}

/// Answers the requests on `socket` until the guest closes it. `None` refuses a request.
pub fn serve(
    socket: &UnixStream,
    mut answer: impl FnMut(Request) -> Option<u64>,
) -> io::Result<()> {
    let mut reader = BufReader::new(socket);
    while let Some(request) = receive(&mut reader)? {
        send(socket, &answer(request))?;
    }
    Ok(())
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

fn receive<T: for<'a> Deserialize<'a>>(reader: impl BufRead) -> io::Result<Option<T>> {
    let line = reader.take(MAX_REQUEST).lines().next().transpose()?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}

/// The gate's end of the socket, with the room that it has been granted.
#[derive(Debug)]
pub(crate) struct Channel {
    socket: UnixStream,
    /// How many bytes may still be reserved without asking. Its lock also orders the requests.
    granted: Mutex<u64>,
    /// The bytes of calls that have not ended, which a measurement of the review may not see yet.
    in_flight: AtomicU64,
}

/// Room for one call. It must be kept until that call has ended.
#[derive(Debug)]
pub(crate) struct Reservation(Arc<Channel>, u64);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(self.1, Ordering::SeqCst);
    }
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, granted: Mutex::new(0), in_flight: AtomicU64::new(0) }
    }

    /// A broken socket counts as a refusal.
    fn ask(&self, request: &Request) -> Option<u64> {
        send(&self.socket, request).ok()?;
        receive(BufReader::new(&self.socket)).ok()??
    }

    /// Reserves room to write `bytes` to an open file.
    pub fn reserve_write(self: &Arc<Self>, bytes: u64) -> Result<Reservation, ErrorCode> {
        self.reserve(bytes + 2 * BLOCK, None)
    }

    /// Reserves room to change the names at `paths`. The overlay first copies the directories above
    /// them, and `copied`, which is a file with its size.
    pub fn reserve_change(
        self: &Arc<Self>,
        paths: &[&Path],
        copied: Option<(&Path, u64)>,
    ) -> Result<Reservation, ErrorCode> {
        let names = paths.iter().map(|path| path.iter().count() as u64 + 2).sum::<u64>();
        self.reserve(names * BLOCK, copied)
    }

    fn reserve(
        self: &Arc<Self>,
        bytes: u64,
        copied: Option<(&Path, u64)>,
    ) -> Result<Reservation, ErrorCode> {
        let mut granted = self.granted.lock().unwrap_or_else(PoisonError::into_inner);
        let reserved = bytes.saturating_add(copied.map_or(0, |(_, size)| size));
        let left = granted.checked_sub(reserved).or_else(|| {
            // The answer allows for the copy, which most often was made by an earlier call.
            let bytes = bytes.saturating_add(self.in_flight.load(Ordering::SeqCst));
            let copies = copied.map(|(path, size)| (path.into(), size));
            self.ask(&Request::Reserve { bytes, copies })?.checked_sub(bytes)
        });
        *granted = left.unwrap_or(0);
        left.ok_or(ErrorCode::InsufficientSpace)?;
        self.in_flight.fetch_add(reserved, Ordering::SeqCst);
        Ok(Reservation(self.clone(), reserved))
    }

    /// Has `directory` moved into the upper layer, and returns whether that worked.
    pub fn copy_up(&self, directory: &Path) -> bool {
        let mut granted = self.granted.lock().unwrap_or_else(PoisonError::into_inner);
        // The copy takes room, so the next call must ask again.
        *granted = 0;
        self.ask(&Request::CopyUp(directory.into())).is_some()
    }
}

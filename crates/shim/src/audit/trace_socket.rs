//! The socket that `wasmlsm trace` connects to. A task is traced for as long as a client is
//! connected.
//!
//! Each client receives one line: either `ok` and the directory of the log, or `error` and the
//! reason.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::Result;
use wasmlsm_audit::{TASK_POLICY, TRACE_DIRECTORY, TRACE_IDENTITY, TRACE_SOCKET};
use wasmlsm_policy::origins::Entry;

use crate::oci::bundle::Bundle;

const MAX_CLIENTS: usize = 16;

pub struct TraceSocket {
    listener: UnixListener,
    connected: Vec<UnixStream>,
}

fn directory_of(bundle: &Bundle) -> PathBuf {
    Path::new(TRACE_DIRECTORY).join(format!("{}@{}", bundle.id, bundle.namespace))
}

pub fn remove_socket(bundle: &Bundle) -> io::Result<()> {
    match fs::remove_dir_all(directory_of(bundle)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Stores the task's rules beside its socket, where the agent finds them for `kubectl wasmlsm
/// policy`. They are removed with the socket.
pub fn save_policy(bundle: &Bundle, entries: &[Entry]) -> io::Result<()> {
    let mut lines = Vec::new();
    for entry in entries {
        serde_json::to_writer(&mut lines, entry)?;
        lines.push(b'\n');
    }
    fs::write(directory_of(bundle).join(TASK_POLICY), lines)
}

impl TraceSocket {
    pub fn listen(bundle: &Bundle) -> io::Result<Self> {
        remove_socket(bundle)?;
        DirBuilder::new().recursive(true).mode(0o700).create(directory_of(bundle))?;
        fs::write(
            directory_of(bundle).join(TRACE_IDENTITY),
            serde_json::to_vec(&bundle.identity())?,
        )?;
        // The full path may be too long for a socket address.
        let directory = File::open(directory_of(bundle))?;
        let listener =
            UnixListener::bind(format!("/proc/self/fd/{}/{TRACE_SOCKET}", directory.as_raw_fd()))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, connected: Vec::new() })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.connected.iter().map(AsFd::as_fd).chain([self.listener.as_fd()])
    }

    /// Accepts a new client and drops those that have disconnected. Calls `switch` with `true` for
    /// each new client, and with `false` when the last one has disconnected.
    pub fn handle_clients(&mut self, mut switch: impl FnMut(bool) -> Result<PathBuf>) {
        let mut was_tracing = !self.connected.is_empty();
        let has_disconnected = |client: &mut UnixStream| {
            !client.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        // These sockets stay open until the final counts have been written, because their clients
        // wait for that.
        let _disconnected: Vec<_> = self.connected.extract_if(.., has_disconnected).collect();
        if let Ok((mut client, _)) = self.listener.accept()
            && self.connected.len() < MAX_CLIENTS
            && client.set_nonblocking(true).is_ok()
        {
            was_tracing = true;
            match switch(true) {
                Ok(log) if writeln!(client, "ok {}", log.display()).is_ok() => {
                    self.connected.push(client)
                }
                Ok(_) => {}
                Err(error) => drop(writeln!(client, "error {error:#}")),
            }
        }
        if was_tracing
            && self.connected.is_empty()
            && let Err(error) = switch(false)
        {
            log::warn!("cannot stop tracing a task: {error:#}");
        }
    }
}

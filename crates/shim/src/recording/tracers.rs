//! The socket of `wasmlsm trace`. A task is traced for as long as somebody is connected to it.
//!
//! Each gets one line: `ok` and the folder of the log, or `error` and the reason.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::Result;
use wasmlsm_audit::{TRACE_IDENTITY, TRACE_SOCKET, TRACEABLE};

use crate::bundle::Bundle;

const AT_ONCE: usize = 16;

pub struct Tracers {
    listener: UnixListener,
    connected: Vec<UnixStream>,
}

fn folder_of(bundle: &Bundle) -> PathBuf {
    Path::new(TRACEABLE).join(format!("{}@{}", bundle.id, bundle.namespace))
}

pub fn remove_socket(bundle: &Bundle) -> io::Result<()> {
    match fs::remove_dir_all(folder_of(bundle)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

impl Tracers {
    pub fn listen(bundle: &Bundle) -> io::Result<Self> {
        remove_socket(bundle)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder_of(bundle))?;
        fs::write(folder_of(bundle).join(TRACE_IDENTITY), serde_json::to_vec(&bundle.identity())?)?;
        // The whole path may be too long for a socket.
        let folder = File::open(folder_of(bundle))?;
        let listener =
            UnixListener::bind(format!("/proc/self/fd/{}/{TRACE_SOCKET}", folder.as_raw_fd()))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, connected: Vec::new() })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.connected.iter().map(AsFd::as_fd).chain([self.listener.as_fd()])
    }

    /// Calls `switch` with `true` for each who comes, and with `false` when the last has gone.
    pub fn attend(&mut self, mut switch: impl FnMut(bool) -> Result<PathBuf>) {
        let mut was_tracing = !self.connected.is_empty();
        let has_left = |own: &mut UnixStream| {
            !own.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        // They stay open until the last counts are written.
        let _left: Vec<_> = self.connected.extract_if(.., has_left).collect();
        if let Ok((mut tracer, _)) = self.listener.accept()
            && self.connected.len() < AT_ONCE
            && tracer.set_nonblocking(true).is_ok()
        {
            was_tracing = true;
            match switch(true) {
                Ok(log) if writeln!(tracer, "ok {}", log.display()).is_ok() => {
                    self.connected.push(tracer)
                }
                Ok(_) => {}
                Err(error) => drop(writeln!(tracer, "error {error:#}")),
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

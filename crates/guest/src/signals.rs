//! Signal handlers for a process that runs a Wasm guest.
//!
//! The kernel applies no default action to a signal for pid 1, and a guest cannot install a
//! handler. Without these handlers, only SIGKILL could stop a Wasm container.

use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Context, Result};
use libc::c_int;

#[allow(deprecated)]
pub use crate::deprecated::signals::*;

/// The signals that end a process by default. The faults that Wasmtime turns into traps are left
/// out, and so is SIGPIPE, for which WASI returns an error.
const FATAL: [c_int; 15] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTERM,
    libc::SIGXCPU,
    libc::SIGXFSZ,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGPWR,
    libc::SIGSYS,
];

/// The socket that SIGTERM shuts down, or -1 if SIGTERM ends the process.
static STOP_SOCKET: AtomicI32 = AtomicI32::new(-1);

/// From now on, SIGTERM shuts down `stop_socket` and does not end the process, so that an HTTP
/// server can finish its requests.
pub(crate) fn forward_sigterm(stop_socket: UnixStream) {
    STOP_SOCKET.store(stop_socket.into_raw_fd(), Ordering::SeqCst);
}

/// Makes each fatal signal end the process at once, with the status 128 plus the signal's number.
/// `execve` restores the default actions.
pub fn exit_on_fatal_signals() -> Result<()> {
    extern "C" fn exit(signal: c_int) {
        let stop_socket = STOP_SOCKET.load(Ordering::SeqCst);
        if signal != libc::SIGTERM || stop_socket < 0 {
            crate::exit(128 + signal);
        }
        // SAFETY: `forward_sigterm` has leaked the descriptor, so it stays open.
        let stop_socket = unsafe { BorrowedFd::borrow_raw(stop_socket) };
        let _ = rustix::net::shutdown(stop_socket, rustix::net::Shutdown::Write);
    }
    for signal in FATAL.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
        // SAFETY: the handler calls only `_exit` and `shutdown`, which are async-signal-safe.
        if unsafe { libc::signal(signal, exit as extern "C" fn(c_int) as libc::sighandler_t) }
            == libc::SIG_ERR
        {
            return Err(io::Error::last_os_error()).context("cannot handle signals");
        }
    }
    Ok(())
}

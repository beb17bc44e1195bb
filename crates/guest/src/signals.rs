//! Signal handlers for a process that runs a Wasm guest.
//!
//! The kernel applies no default action to a signal for pid 1, and a guest cannot install a
//! handler. Without these handlers, only SIGKILL could stop a Wasm container.

use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, AtomicI64, Ordering};

use anyhow::{Context, Result};
use libc::c_int;
use rustix::time::{ClockId, clock_gettime};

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

/// The socket that SIGTERM and SIGINT shut down, or -1 if they end the process.
static STOP_SOCKET: AtomicI32 = AtomicI32::new(-1);
/// When the first SIGINT arrived, in milliseconds of the monotonic clock, or `i64::MAX`.
static FIRST_INTERRUPT: AtomicI64 = AtomicI64::new(i64::MAX);
/// One press of Ctrl-C arrives twice: from the terminal, and from the parent that forwards it.
const SAME_INTERRUPT_MILLIS: i64 = 500;

fn is_second_interrupt() -> bool {
    let now = clock_gettime(ClockId::Monotonic);
    let now = now.tv_sec * 1000 + now.tv_nsec / 1_000_000;
    now - FIRST_INTERRUPT.fetch_min(now, Ordering::SeqCst) > SAME_INTERRUPT_MILLIS
}

/// From now on, SIGTERM and SIGINT shut down `stop_socket` and do not end the process, so that an
/// HTTP server can finish its requests. A second SIGINT does end it.
pub(crate) fn drain_on_stop_signals(stop_socket: UnixStream) {
    STOP_SOCKET.store(stop_socket.into_raw_fd(), Ordering::SeqCst);
}

/// Makes each fatal signal end the process at once, with the status 128 plus the signal's number.
/// `execve` restores the default actions.
pub fn exit_on_fatal_signals() -> Result<()> {
    extern "C" fn exit(signal: c_int) {
        let stop_socket = STOP_SOCKET.load(Ordering::SeqCst);
        let drains = signal == libc::SIGTERM || (signal == libc::SIGINT && !is_second_interrupt());
        if !drains || stop_socket < 0 {
            crate::exit(128 + signal);
        }
        // SAFETY: `drain_on_stop_signals` has leaked the descriptor, so it stays open.
        let stop_socket = unsafe { BorrowedFd::borrow_raw(stop_socket) };
        let _ = rustix::net::shutdown(stop_socket, rustix::net::Shutdown::Write);
    }
    for signal in FATAL.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
        // SAFETY: the handler calls only `_exit`, `clock_gettime` and `shutdown`, which are async-signal-safe.
        if unsafe { libc::signal(signal, exit as extern "C" fn(c_int) as libc::sighandler_t) }
            == libc::SIG_ERR
        {
            return Err(io::Error::last_os_error()).context("cannot handle signals");
        }
    }
    Ok(())
}

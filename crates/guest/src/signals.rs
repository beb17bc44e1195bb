//! As pid 1, a process gets no default action for a signal. A Wasm guest cannot install any, so we do.

use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Context, Result};
use libc::c_int;

/// Those that end a process by default, less the faults that Wasmtime turns into traps, and
/// SIGPIPE, for which WASI has an error.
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

static STOPPER: AtomicI32 = AtomicI32::new(-1);

/// From now on SIGTERM shuts `stopper` down, so that a server can finish its requests.
pub(crate) fn forward_sigterm(stopper: UnixStream) {
    STOPPER.store(stopper.into_raw_fd(), Ordering::SeqCst);
}

/// Makes each fatal signal end the process at once, with 128 and its number. `execve` undoes it.
pub fn exit_on_any() -> Result<()> {
    extern "C" fn exit(signal: c_int) {
        let stopper = STOPPER.load(Ordering::SeqCst);
        if signal != libc::SIGTERM || stopper < 0 {
            crate::exit(128 + signal);
        }
        // SAFETY: `forward_sigterm` has given the descriptor up, so it stays open.
        let stopper = unsafe { BorrowedFd::borrow_raw(stopper) };
        let _ = rustix::net::shutdown(stopper, rustix::net::Shutdown::Write);
    }
    for signal in FATAL.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
        // SAFETY: the handler calls only `_exit` and `shutdown`, which are safe in one.
        if unsafe { libc::signal(signal, exit as extern "C" fn(c_int) as libc::sighandler_t) }
            == libc::SIG_ERR
        {
            return Err(io::Error::last_os_error()).context("cannot handle signals");
        }
    }
    Ok(())
}

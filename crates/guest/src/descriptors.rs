//! Closes the descriptors that a process has inherited, so that a workload cannot use them.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use anyhow::{Context, Result};
use rustix::fs::Stat;

const FIRST_AFTER_STDIO: RawFd = 3;
const CLOSE_FAILED: &str = "cannot close descriptors (seccomp must allow close_range)";
/// How many descriptor numbers [`open_on`] searches. That is enough, because a new process has few
/// descriptors and the kernel hands out the lowest free number.
const MAX_SEARCHED: RawFd = 1024;

/// Marks every descriptor other than stdio as close-on-exec.
pub fn close_on_exec() -> Result<()> {
    mark_close_on_exec().context(CLOSE_FAILED)
}

/// Like [`close_on_exec`], but does not allocate, so it may run between `fork` and `execve`.
pub fn mark_close_on_exec() -> io::Result<()> {
    close_range(FIRST_AFTER_STDIO, RawFd::MAX, libc::CLOSE_RANGE_CLOEXEC)
}

/// Closes every descriptor other than stdio and those in `kept`.
///
/// # Safety
///
/// No value that owns one of the closed descriptors may be used or dropped afterwards.
pub(crate) unsafe fn close_all_but(mut kept: Vec<RawFd>) -> Result<()> {
    kept.sort_unstable();
    let mut first = FIRST_AFTER_STDIO;
    for descriptor in kept {
        if first < descriptor {
            close_range(first, descriptor - 1, 0).context(CLOSE_FAILED)?;
        }
        first = first.max(descriptor + 1);
    }
    close_range(first, RawFd::MAX, 0).context(CLOSE_FAILED)
}

/// Finds the descriptors that are open on `files`. Wasmtime keeps one for mapped code, and does not
/// reveal its number.
pub(crate) fn open_on(files: &[Stat]) -> Vec<RawFd> {
    let identity = |status: &Stat| (status.st_dev, status.st_ino);
    let is_on_file = |descriptor: &RawFd| {
        // SAFETY: the process has one thread, and `fstat` merely fails for a number that is not
        // open.
        let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(*descriptor) });
        status.is_ok_and(|status| files.iter().any(|file| identity(file) == identity(&status)))
    };
    (FIRST_AFTER_STDIO..MAX_SEARCHED).filter(is_on_file).take(files.len()).collect()
}

fn close_range(first: RawFd, last: RawFd, flags: u32) -> io::Result<()> {
    // SAFETY: the call takes no pointer. Each caller ensures that no value still owns a descriptor
    // that is closed.
    match unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

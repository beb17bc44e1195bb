//! Rids a process of the descriptors that it inherited.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use anyhow::{Context, Result};
use rustix::fs::Stat;

const FIRST: RawFd = 3;
const FAILED: &str = "cannot close descriptors (seccomp must allow close_range)";
/// A new process has few descriptors, and the kernel gives out the lowest that is free.
const SEARCHED: RawFd = 1024;

/// Has `execve` close all but stdio.
pub fn close_on_exec() -> Result<()> {
    mark_close_on_exec().context(FAILED)
}

/// The same as [`close_on_exec`]. It does not allocate, so it may run between `fork` and `execve`.
pub fn mark_close_on_exec() -> io::Result<()> {
    close_range(FIRST, RawFd::MAX, libc::CLOSE_RANGE_CLOEXEC)
}

/// Closes all but stdio and `kept`.
///
/// # Safety
///
/// Nothing that owns one of the others may be used or dropped afterwards.
pub(crate) unsafe fn close_all_but(mut kept: Vec<RawFd>) -> Result<()> {
    kept.sort_unstable();
    let mut first = FIRST;
    for descriptor in kept {
        if first < descriptor {
            close_range(first, descriptor - 1, 0).context(FAILED)?;
        }
        first = first.max(descriptor + 1);
    }
    close_range(first, RawFd::MAX, 0).context(FAILED)
}

/// The descriptors that are open on `file`.
pub(crate) fn open_on(file: &Stat) -> Vec<RawFd> {
    let is_on_it = |descriptor: &RawFd| {
        // SAFETY: the process has one thread, and `fstat` on a number that is not open only fails.
        let own = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(*descriptor) });
        own.is_ok_and(|own| (own.st_dev, own.st_ino) == (file.st_dev, file.st_ino))
    };
    (FIRST..SEARCHED).filter(is_on_it).take(1).collect()
}

fn close_range(first: RawFd, last: RawFd, flags: u32) -> io::Result<()> {
    // SAFETY: the call touches no memory. The callers answer for the descriptors.
    match unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

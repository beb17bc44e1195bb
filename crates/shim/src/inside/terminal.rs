//! A process's terminal, from the container's own `/dev/pts`.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use oci_spec::runtime::Process;
use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

/// Makes a terminal the stdio and the controlling one of this process, and returns its other side.
pub fn open_if_asked(process: &Process) -> Result<Option<OwnedFd>> {
    if process.terminal() != Some(true) {
        return Ok(None);
    }
    let open = || {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let outer = rustix::fs::open("/dev/pts/ptmx", flags, Mode::empty())?;
        rustix::pty::unlockpt(&outer)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let inner = rustix::pty::ioctl_tiocgptpeer(&outer, flags)?;
        if let Some(size) = process.console_size() {
            let [ws_row, ws_col] =
                [size.height(), size.width()].map(|own| own.try_into().unwrap_or(u16::MAX));
            rustix::termios::tcsetwinsize(
                &outer,
                Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 },
            )?;
        }
        rustix::process::ioctl_tiocsctty(&inner)?;
        rustix::stdio::dup2_stdin(&inner)?;
        rustix::stdio::dup2_stdout(&inner)?;
        rustix::stdio::dup2_stderr(&inner)?;
        rustix::io::Result::Ok(Some(outer))
    };
    open().context("cannot make a terminal from /dev/pts/ptmx")
}

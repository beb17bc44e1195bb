//! Creates a process's terminal from the container's own `/dev/pts`.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use oci_spec::runtime::Process;
use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

/// If the spec asks for a terminal, makes a new one the stdio and the controlling terminal of this
/// process, and returns its master side.
pub fn open_if_asked(process: &Process) -> Result<Option<OwnedFd>> {
    if process.terminal() != Some(true) {
        return Ok(None);
    }
    let open = || {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let master = rustix::fs::open("/dev/pts/ptmx", flags, Mode::empty())?;
        rustix::pty::unlockpt(&master)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let peer = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        if let Some(size) = process.console_size() {
            let [ws_row, ws_col] =
                [size.height(), size.width()].map(|cells| cells.try_into().unwrap_or(u16::MAX));
            rustix::termios::tcsetwinsize(
                &master,
                Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 },
            )?;
        }
        rustix::process::ioctl_tiocsctty(&peer)?;
        rustix::stdio::dup2_stdin(&peer)?;
        rustix::stdio::dup2_stdout(&peer)?;
        rustix::stdio::dup2_stderr(&peer)?;
        rustix::io::Result::Ok(Some(master))
    };
    open().context("cannot make a terminal from /dev/pts/ptmx")
}

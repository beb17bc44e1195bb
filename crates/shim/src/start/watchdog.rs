//! The socket watchdog: a fork of the `start` action that runs as root until containerd connects.
//!
//! containerd runs the `delete` action only for a shim that it has connected to. If the server dies
//! before that, nothing else would remove its socket.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;

use anyhow::Result;
use nix::unistd::ForkResult;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags};

use crate::containerd::socket;

/// Forks a process that removes the socket at `address` if `server` dies. The first connection to
/// `listener` raises `SIGIO`, which ends that process.
pub fn spawn(listener: &UnixListener, address: &str, server: Pid) -> Result<()> {
    let server = rustix::process::pidfd_open(server, PidfdFlags::empty())?;
    // SAFETY: the `start` action has one thread.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        // SAFETY: the descriptor is open, and `F_SETOWN` takes a number and no pointer.
        let owned = unsafe { libc::fcntl(listener.as_raw_fd(), libc::F_SETOWN, child.as_raw()) };
        nix::errno::Errno::result(owned)?;
        let flags = rustix::fs::fcntl_getfl(listener)?;
        return Ok(rustix::fs::fcntl_setfl(listener, flags | OFlags::ASYNC)?);
    }
    // containerd waits for the end of stdout and stderr, so this process must not keep them open.
    let _ = (rustix::stdio::dup2_stdout(&server), rustix::stdio::dup2_stderr(&server));
    let mut poll_fds = [PollFd::new(&server, PollFlags::IN)];
    if rustix::io::retry_on_intr(|| rustix::event::poll(&mut poll_fds, None)).is_ok() {
        // This process still has the listener open, so no other server can have taken the address.
        socket::remove(address);
    }
    wasmlsm_guest::exit(0)
}

//! The server's socket file, which goes when the server does.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::ForkResult;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags};

/// Well within the five seconds that containerd gives `delete`.
const PATIENCE: Duration = Duration::from_secs(2);

fn path_of(address: &str) -> &Path {
    Path::new(address.strip_prefix("unix://").unwrap_or(address))
}

/// Listens at `address`, unless a server answers there.
pub fn claim(address: &str) -> Result<Option<UnixListener>> {
    let path = path_of(address);
    let folder = path.parent().context("the socket has no folder")?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let listener = match UnixListener::bind(path) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            if UnixStream::connect(path).is_ok() {
                return Ok(None);
            }
            fs::remove_file(path).and_then(|()| UnixListener::bind(path))
        }
        listener => listener,
    };
    listener.map(Some).with_context(|| format!("cannot listen on {}", path.display()))
}

pub fn remove(address: &str) {
    let _ = fs::remove_file(path_of(address));
}

/// Removes the socket at `address` unless a server answers there.
pub fn remove_if_dead(address: &str) {
    // The kernel may close a dying server's listener well after containerd's connection. This waits
    // for that, or for a live server to hang up on a client with nothing to say.
    let _ = UnixStream::connect(path_of(address)).and_then(|mut probe| {
        probe.set_read_timeout(Some(PATIENCE))?;
        probe.shutdown(Shutdown::Write)?;
        probe.read(&mut [0])
    });
    let connected = UnixStream::connect(path_of(address));
    if connected.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        remove(address);
    }
}

/// containerd runs `delete` only for a shim that it has reached. This leaves a process that removes
/// the socket if `server` dies before that. The first client ends that process, by `SIGIO`.
pub fn mind_until_first_client(listener: &UnixListener, address: &str, server: Pid) -> Result<()> {
    let server = rustix::process::pidfd_open(server, PidfdFlags::empty())?;
    // SAFETY: the `start` action has one thread.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        // SAFETY: the descriptor is open, and this command takes a number.
        let owned = unsafe { libc::fcntl(listener.as_raw_fd(), libc::F_SETOWN, child.as_raw()) };
        nix::errno::Errno::result(owned)?;
        let flags = rustix::fs::fcntl_getfl(listener)?;
        return Ok(rustix::fs::fcntl_setfl(listener, flags | OFlags::ASYNC)?);
    }
    // containerd reads both to their ends.
    let _ = (rustix::stdio::dup2_stdout(&server), rustix::stdio::dup2_stderr(&server));
    let mut death = [PollFd::new(&server, PollFlags::IN)];
    if rustix::io::retry_on_intr(|| rustix::event::poll(&mut death, None)).is_ok() {
        // It holds the listener, so no other server has taken the address.
        remove(address);
    }
    wasmlsm_guest::exit(0)
}

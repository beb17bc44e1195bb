//! The server's socket file, which goes when the server does.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use containerd_shim::api::ConnectRequest;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::ttrpc::proto::KeyValue;
use containerd_shim::protos::ttrpc::{Code, Request};
use nix::unistd::ForkResult;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags};

/// With this key in its metadata, a Connect request asks the server to stay for that task's Create.
pub const RESERVE_KEY: &str = "wasmlsm-reserve";
/// Well within the five seconds that containerd gives `delete`.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn path_of(address: &str) -> &Path {
    Path::new(address.strip_prefix("unix://").unwrap_or(address))
}

/// Listens at `address`, unless a server there has promised to stay for the task `id`.
pub fn claim(address: &str, id: &str) -> Result<Option<UnixListener>> {
    let path = path_of(address);
    let folder = path.parent().context("the socket has no folder")?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let listener = unless_served(path, Some(id), || bind_for_owner(path));
    listener.with_context(|| format!("cannot listen on {}", path.display()))
}

/// The directory is the operator's choice, and may be open to other users.
fn bind_for_owner(path: &Path) -> io::Result<UnixListener> {
    // The `start` action has one thread, so no other file is made under this umask.
    let umask = rustix::process::umask(Mode::XUSR | Mode::RWXG | Mode::RWXO);
    let listener = UnixListener::bind(path);
    rustix::process::umask(umask);
    listener
}

pub fn remove(address: &str) {
    if let Err(error) = unlink(path_of(address)) {
        log::warn!("cannot remove the socket {address}: {error}");
    }
}

/// Removes the socket at `address` unless a server answers there.
pub fn remove_if_dead(address: &str) -> Result<()> {
    let removed = unless_served(path_of(address), None, || Ok(()));
    removed.map(drop).with_context(|| format!("cannot remove the socket {address}"))
}

fn unlink(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Returns `None` if a server answers at `path`. Otherwise it removes the socket and calls `vacant`.
///
/// That a connection succeeds proves nothing: the kernel may close a killed server's listener well
/// after its other descriptors. So this waits for an answer, or for the listener to be closed.
fn unless_served<T>(
    path: &Path,
    reserve: Option<&str>,
    vacant: impl FnOnce() -> io::Result<T>,
) -> Result<Option<T>> {
    let deadline = Instant::now() + PROBE_TIMEOUT * 2;
    loop {
        // Without the lock, one of two that find the socket dead could remove the other's new one.
        let directory = File::open(path.parent().unwrap_or(path))?;
        directory.lock()?;
        let connection = match UnixStream::connect(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                unlink(path)?;
                return Ok(Some(vacant()?));
            }
            connection => connection?,
        };
        drop(directory);
        if is_serving(connection, reserve)? {
            return Ok(None);
        }
        ensure!(Instant::now() < deadline, "the server there neither serves nor exits");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn is_serving(connection: UnixStream, reserve: Option<&str>) -> io::Result<bool> {
    let connect = ConnectRequest { id: reserve.unwrap_or_default().into(), ..Default::default() };
    let key = KeyValue { key: RESERVE_KEY.into(), ..Default::default() };
    let request = Request {
        service: "containerd.task.v2.Task".into(),
        method: "Connect".into(),
        payload: connect.write_to_bytes()?,
        metadata: Vec::from_iter(reserve.map(|_| key)),
        ..Request::default()
    };
    match crate::ttrpc_call::call(connection, &request, PROBE_TIMEOUT) {
        Ok(response) => Ok(response.status.code() == Code::OK),
        Err(error) => match error.kind() {
            // A server that is slow still has its tasks, which must stay within containerd's reach.
            ErrorKind::WouldBlock => Ok(true),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Ok(false)
            }
            _ => Err(error),
        },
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

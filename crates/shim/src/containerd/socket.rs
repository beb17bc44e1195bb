//! The Unix socket on which a shim's server listens: binding it, probing it and removing it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use containerd_shim::api::ConnectRequest;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::ttrpc::proto::KeyValue;
use containerd_shim::protos::ttrpc::{Code, Request};
use rustix::fs::Mode;

/// A Connect request with this key in its metadata asks the server to stay alive until the Create
/// of the named task arrives.
pub const RESERVE_KEY: &str = "wasmlsm-reserve";
/// This is well within the five seconds that containerd gives the `delete` action.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the path of a socket address, which may start with `unix://`.
pub fn path_of(address: &str) -> &Path {
    Path::new(address.strip_prefix("unix://").unwrap_or(address))
}

/// Binds a listener at `address`. Returns `None` if a server already listens there and has agreed
/// to wait for the Create of the task `id`.
pub fn bind_unless_served(address: &str, id: &str) -> Result<Option<UnixListener>> {
    let path = path_of(address);
    let directory = path.parent().context("the socket has no directory")?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let listener = unless_served(path, Some(id), || bind_for_owner(path));
    listener.with_context(|| format!("cannot listen on {}", path.display()))
}

/// Binds a socket that only its owner can connect to. The operator chooses the directory, and other
/// users may have access to it.
fn bind_for_owner(path: &Path) -> io::Result<UnixListener> {
    // The `start` action has one thread, so no other file is created under this umask.
    let umask = rustix::process::umask(Mode::XUSR | Mode::RWXG | Mode::RWXO);
    let listener = UnixListener::bind(path);
    rustix::process::umask(umask);
    listener
}

/// Removes the socket at `address`. A failure is only logged.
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

/// Returns `None` if a server answers at `path`. Otherwise it removes the socket and returns the
/// result of `when_unused`.
///
/// A successful `connect` does not prove that a server is alive, because the kernel may close a
/// killed server's listener long after its other descriptors. This function therefore waits for a
/// response, or for the listener to be closed.
fn unless_served<T>(
    path: &Path,
    reserve: Option<&str>,
    when_unused: impl FnOnce() -> io::Result<T>,
) -> Result<Option<T>> {
    let deadline = Instant::now() + PROBE_TIMEOUT * 2;
    loop {
        // Without the lock, two processes could both find the socket dead, and the second would
        // remove the new socket of the first.
        let directory = File::open(path.parent().unwrap_or(path))?;
        directory.lock()?;
        let connection = match UnixStream::connect(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                unlink(path)?;
                return Ok(Some(when_unused()?));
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
    match super::ttrpc_call::call(connection, &request, PROBE_TIMEOUT) {
        Ok(response) => Ok(response.status.code() == Code::OK),
        Err(error) => match error.kind() {
            // A slow server counts as alive, because containerd must still be able to reach its
            // tasks.
            ErrorKind::WouldBlock => Ok(true),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Ok(false)
            }
            _ => Err(error),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_socket_of_a_dead_server_is_replaced_by_one_for_the_owner_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        drop(UnixListener::bind(&path).unwrap());
        let listener = bind_unless_served(&format!("unix://{}", path.display()), "task").unwrap();
        assert!(listener.is_some() && UnixStream::connect(&path).is_ok());
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

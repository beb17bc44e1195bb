//! The store process's side of the socket: it receives a guest's operations, and passes each to a
//! Redis server.
//!
//! The guest may have escaped from Wasm, so everything that arrives is checked again here. A guest
//! can choose only a store and an [`Operation`], never an address or a Redis command.

mod commands;
mod connections;

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
pub use connections::Resolve;
use connections::{Connections, Network};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use wasmlsm_policy::NetAccess;

use crate::protocol::{self, Failure, Operation, TIMEOUT};
use crate::runtime_config::RuntimeConfig;

/// The most operations that have been received and not answered. Each holds a descriptor.
const MAX_PENDING: usize = 256;

/// All that the store process needs.
#[derive(Serialize, Deserialize)]
pub struct StoreServer {
    /// The stores.
    pub config: RuntimeConfig,
    /// The TLS root certificates for `rediss://`, in PEM.
    pub roots: String,
    /// The network rules of the node's ceilings. Each must allow a server's address.
    pub ceilings: Vec<NetAccess>,
}

impl StoreServer {
    /// Answers the operations on `socket`. Returns when the task's last process has closed the other
    /// end, or has sent anything that is not a request.
    pub fn serve(self, socket: OwnedFd, resolve: Resolve) -> Result<()> {
        let network = Arc::new(Network { resolve, ceilings: self.ceilings });
        let connect = |url: &String| Connections::new(url, &self.roots, &network).map(Arc::new);
        let servers = self.config.urls.iter().map(connect).collect::<Result<Vec<_>>>()?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let socket = register(socket)?;
            let pending = Arc::new(Semaphore::new(MAX_PENDING));
            loop {
                let permit = pending.clone().acquire_owned().await?;
                let request = socket.async_io(Interest::READABLE, || next_request(&socket)).await;
                let Ok(Some((server, stream))) = request else { return Ok(()) };
                let server = servers.get(usize::from(server)).context("no such store")?.clone();
                let answered = answer(server, stream);
                tokio::spawn(async move { (answered.await, permit) });
            }
        })
    }
}

/// Returns the number of a server, and the socket on which the operation follows.
fn next_request(socket: &UnixStream) -> std::io::Result<Option<(u8, OwnedFd)>> {
    let mut server = [0];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut server)], &mut control, flags)?;
    let Some(RecvAncillaryMessage::ScmRights(mut attached)) = control.drain().next() else {
        return Ok(None);
    };
    Ok(attached.next().map(|stream| (server[0], stream)))
}

fn register(socket: OwnedFd) -> std::io::Result<UnixStream> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    UnixStream::from_std(socket.into())
}

async fn answer(server: Arc<Connections>, stream: OwnedFd) -> Option<()> {
    let mut stream = register(stream).ok()?;
    // An operation and its reply are in memory only while they have one of the server's turns.
    let mut turn = None;
    let execute = async {
        turn = server.wait_for_turn().await;
        let operation: Operation = protocol::receive(&mut stream).await.ok_or(Failure::TooLarge)?;
        operation.check()?;
        server.execute(operation).await
    };
    let outcome = timeout(TIMEOUT, execute).await.unwrap_or(Err(Failure::TimedOut));
    timeout(TIMEOUT, protocol::send(&mut stream, &outcome)).await.ok()?
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use rustix::net::{AddressFamily, SocketFlags, SocketType};
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::protocol::{MAX_KEY_SIZE, Outcome};
    use crate::stores::remote;

    /// Serves one store at the address of `listener`, and returns the guest's end of the socket.
    fn serve(listener: &TcpListener, ceilings: Vec<NetAccess>) -> OwnedFd {
        let address = listener.local_addr().unwrap();
        let text = format!("key_value_store.a = {{ type = 'redis', url = 'redis://{address}' }}");
        let config = RuntimeConfig::parse(text.as_bytes()).unwrap();
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, guests) =
            rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None).unwrap();
        let server = StoreServer { config, roots: String::new(), ceilings };
        std::thread::spawn(|| {
            server.serve(ours, Box::new(|_| unreachable!("the URL has no name")))
        });
        guests
    }

    fn unused_listener() -> TcpListener {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        listener
    }

    #[tokio::test]
    async fn a_request_that_bypasses_the_guests_checks_never_reaches_the_server() {
        let listener = unused_listener();
        let socket = serve(&listener, Vec::new());
        let long_key = Operation::Exists("k".repeat(MAX_KEY_SIZE + 1));
        assert_eq!(remote::execute(&socket, 0, &long_key).await, Err(Failure::KeyTooLong));

        let mut stream = remote::open_stream(&socket, 0).unwrap();
        stream.write_all(b"FLUSHALL\r\n").await.unwrap();
        stream.shutdown().await.unwrap();
        assert!(protocol::receive::<Outcome>(&mut stream).await.unwrap().is_err());

        assert_eq!(remote::execute(&socket, 1, &Operation::Keys(0)).await, Err(Failure::NoAnswer));
        assert!(listener.accept().is_err());
    }

    #[tokio::test]
    async fn a_server_above_a_ceiling_is_not_contacted() {
        let listener = unused_listener();
        let socket = serve(&listener, vec![NetAccess::default()]);
        let outcome = remote::execute(&socket, 0, &Operation::Keys(0)).await;
        assert_eq!(outcome, Err(Failure::AboveCeiling));
        assert!(listener.accept().is_err());
    }
}

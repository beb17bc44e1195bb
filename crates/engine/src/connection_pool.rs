//! Keeps the idle connections of a guest's outgoing HTTP requests, so that later requests can reuse
//! them.
//!
//! The pool owns the sockets themselves, and no task reads from them. Removing a connection
//! therefore closes it at once, even if the guest never lets the runtime run again.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::task::{Context, Waker};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;
use wasmtime_wasi::runtime::{AbortOnDropJoinHandle, spawn};

/// The most idle connections that are kept. Beyond that, the one that has been idle for longest is
/// closed.
const MAX_IDLE_CONNECTIONS: usize = 64;
/// A connection is closed after it has been idle for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// An older connection is not kept, so that a busy guest notices when a host's address changes.
const MAX_AGE: Duration = Duration::from_secs(300);

/// A TCP connection, with or without TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    fn socket(&self) -> &TcpStream;
}

impl Stream for TcpStream {
    fn socket(&self) -> &TcpStream {
        self
    }
}

impl Stream for TlsStream<TcpStream> {
    fn socket(&self) -> &TcpStream {
        self.get_ref().0
    }
}

/// The server that a request names. Only requests with the same origin share a connection.
///
/// Two host names are different origins even if they have the same address, because different rules
/// and certificates apply to them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Origin {
    pub is_https: bool,
    /// The host as a URL has it, in lower case.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// The facts about a connection that decide which requests may reuse it.
pub(crate) struct ConnectionInfo {
    pub origin: Origin,
    pub address: SocketAddr,
    /// Whether the task was already tainted when the gate allowed the connection.
    pub is_tainted: bool,
    pub opened: Instant,
}

/// An open connection that carries no request at present.
pub(crate) struct Connection {
    pub stream: Box<dyn Stream>,
    pub info: ConnectionInfo,
}

impl Connection {
    /// Whether the peer has neither closed the connection nor sent anything since its last
    /// response. Such data would be mistaken for the response to the next request.
    fn is_usable(&mut self) -> bool {
        // The kernel is asked directly, because the runtime does not poll its sockets while a
        // command computes. The read that follows finds data that TLS has already buffered.
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let peeked = rustix::net::recv(self.stream.socket(), &mut [0u8; 1], flags);
        let mut context = Context::from_waker(Waker::noop());
        matches!(peeked, Err(Errno::AGAIN))
            && Pin::new(&mut self.stream)
                .poll_read(&mut context, &mut ReadBuf::new(&mut [0]))
                .is_pending()
    }
}

struct IdleConnection {
    connection: Connection,
    expires: Instant,
    /// The task that closes the connection when it expires.
    _timer: AbortOnDropJoinHandle<()>,
}

/// The idle connections of all the instances in a process.
pub(crate) struct ConnectionPool {
    state: Arc<Mutex<State>>,
    idle_timeout: Duration,
    taint: Once,
}

#[derive(Default)]
struct State {
    /// The connection that became idle most recently is last.
    idle: VecDeque<IdleConnection>,
    is_tainted: bool,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ConnectionPool {
    /// Removes and returns the most recently used connection to `origin` that is still usable. The
    /// caller must ask the gate before it sends a request on that connection.
    pub fn take(&self, origin: &Origin) -> Option<Connection> {
        let idle = &mut lock(&self.state).idle;
        loop {
            let index = idle.iter().rposition(|entry| entry.connection.info.origin == *origin)?;
            let IdleConnection { mut connection, expires, .. } = idle.remove(index)?;
            if Instant::now() < expires && connection.is_usable() {
                return Some(connection);
            }
        }
    }

    /// Keeps `connection` for a later request, or closes it if it is too old or was opened before
    /// the taint.
    pub fn put(&self, connection: Connection) {
        let mut state = lock(&self.state);
        let info = &connection.info;
        if info.is_tainted != state.is_tainted || info.opened.elapsed() >= MAX_AGE {
            return;
        }
        if state.idle.len() == MAX_IDLE_CONNECTIONS {
            state.idle.pop_front();
        }
        let (expires, weak_state) =
            (Instant::now() + self.idle_timeout, Arc::downgrade(&self.state));
        let timer = spawn(async move {
            tokio::time::sleep_until(expires).await;
            if let Some(state) = weak_state.upgrade() {
                lock(&state).idle.retain(|entry| entry.expires > expires);
            }
        });
        state.idle.push_back(IdleConnection { connection, expires, _timer: timer });
    }

    /// Closes the idle connections that were opened before the taint, and refuses the others when
    /// they become idle. A startup rule may have allowed them. Only the first call has an effect.
    pub fn close_untainted(&self) {
        self.taint.call_once(|| {
            *lock(&self.state) = State { idle: VecDeque::new(), is_tainted: true };
        });
    }
}

impl Default for ConnectionPool {
    fn default() -> Self {
        Self { state: Arc::default(), idle_timeout: IDLE_TIMEOUT, taint: Once::new() }
    }
}

impl fmt::Debug for ConnectionPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionPool").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    fn origin() -> Origin {
        Origin { is_https: false, host: "api.example".into(), port: 80 }
    }

    /// Returns a connection that counts as opened at `opened`, and its other end.
    async fn connect(opened: Instant) -> (Connection, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let stream = Box::new(TcpStream::connect(address).await.unwrap());
        let info = ConnectionInfo { origin: origin(), address, is_tainted: false, opened };
        (Connection { stream, info }, listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn an_idle_connection_is_closed_without_another_request() {
        let pool = ConnectionPool { idle_timeout: Duration::from_millis(1), ..Default::default() };
        let (connection, mut peer) = connect(Instant::now()).await;
        pool.put(connection);
        let read = tokio::time::timeout(Duration::from_secs(60), peer.read(&mut [0])).await;
        assert_eq!(read.unwrap().unwrap(), 0);
    }

    #[tokio::test]
    async fn a_young_connection_is_kept_and_an_old_one_is_not() {
        let pool = ConnectionPool::default();
        for (age, is_kept) in [(Duration::ZERO, true), (MAX_AGE, false)] {
            let (connection, _peer) = connect(Instant::now() - age).await;
            pool.put(connection);
            assert_eq!(pool.take(&origin()).is_some(), is_kept);
        }
    }
}

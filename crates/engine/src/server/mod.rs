//! Serves a `wasi:http/proxy` component over HTTP/1.0, HTTP/1.1 and h2c.

mod handler;
mod pool;
mod socket;
mod store;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use handler::Handler;
use hyper::body::{Body, Incoming};
use hyper::header::CONTENT_LENGTH;
use hyper::service::service_fn;
use hyper::{Request, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
pub(crate) use pool::pooled;
use socket::ClientSocket;
pub(crate) use store::AbortingStore;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;

/// How many requests have an instance at once. More wait their turn.
const REQUESTS: u32 = 128;
/// How many instances wait for a further request, where they may have one.
const IDLE_INSTANCES: u32 = 32;
/// How long a request may take, from its headers to the end of its response.
const REQUEST_TIME: Duration = Duration::from_secs(60);
/// How many bytes the memories and tables of one request may have.
const REQUEST_MEMORY: usize = 256 << 20;
/// How many connections are open at once. More wait in the kernel's queue.
const CONNECTIONS: usize = 512;
/// How long an HTTP/1.1 client may take to send the headers of its next request.
const HEADER_TIME: Duration = Duration::from_secs(30);
/// A connection on which no request begins for this long has none in flight, and is closed.
const IDLE_TIME: Duration = Duration::from_secs(90);

/// Where requests come from.
#[derive(Debug)]
pub struct Listener {
    /// Bound and listening.
    pub socket: std::net::TcpListener,
    /// When this can be read, the server finishes the requests that it has, and returns.
    pub stop: std::os::unix::net::UnixStream,
}

pub(crate) async fn serve(
    Listener { socket, stop }: Listener,
    handler: Arc<Handler>,
) -> io::Result<()> {
    handler.prepare().await;
    socket.set_nonblocking(true)?;
    stop.set_nonblocking(true)?;
    let (socket, stop) = (TcpListener::from_std(socket)?, UnixStream::from_std(stop)?);
    let (open, connections) = (GracefulShutdown::new(), Arc::new(Semaphore::new(CONNECTIONS)));
    loop {
        let next = async { (connections.clone().acquire_owned().await, socket.accept().await) };
        let (place, accepted) = tokio::select! {
            next = next => next,
            _ = stop.readable() => break,
        };
        let Ok((stream, _)) = accepted else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let conversation = converse(stream, handler.clone(), open.watcher());
        tokio::spawn(async move { (conversation.await, place) });
    }
    drop(socket);
    // A guest may go on after its response.
    let drained = async { (open.shutdown().await, handler.idle().await) };
    if tokio::time::timeout(REQUEST_TIME, drained).await.is_err() {
        handler.report(&wasmtime::format_err!("it was still open when the server stopped"));
    }
    Ok(())
}

async fn converse(stream: TcpStream, handler: Arc<Handler>, watcher: Watcher) {
    let _ = stream.set_nodelay(true);
    let was_used = Arc::new(AtomicBool::new(false));
    let used = was_used.clone();
    let is_close_delimited = Arc::new(AtomicBool::new(false));
    let stream = ClientSocket::new(stream, is_close_delimited.clone());
    let service = service_fn(move |request: Request<Incoming>| {
        used.store(true, Ordering::Relaxed);
        let (handler, is_close_delimited) = (handler.clone(), is_close_delimited.clone());
        async move {
            let version = request.version();
            let response = handler.respond(request).await;
            let has_length =
                response.headers().contains_key(CONTENT_LENGTH) || response.is_end_stream();
            is_close_delimited.store(version == Version::HTTP_10 && !has_length, Ordering::Relaxed);
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIME);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(REQUESTS);
    let idle = async {
        tokio::time::sleep(IDLE_TIME).await;
        while was_used.swap(false, Ordering::Relaxed) {
            tokio::time::sleep(IDLE_TIME).await;
        }
    };
    // What goes wrong with a connection is the client's concern.
    tokio::select! {
        _ = watcher.watch(builder.serve_connection(TokioIo::new(stream), service)) => {}
        () = idle => {}
    }
}

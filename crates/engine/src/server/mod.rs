//! Serves a `wasi:http/proxy` component over HTTP/1.0, HTTP/1.1 and h2c.

mod handler;
mod limits;
mod pool;
mod socket;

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
use limits::{
    HEADER_TIMEOUT, IDLE_TIMEOUT, MAX_CONCURRENT_REQUESTS, MAX_CONNECTIONS, REQUEST_TIMEOUT,
};
pub(crate) use pool::with_instance_pool;
use socket::ClientSocket;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;

/// The sockets of an HTTP server.
#[derive(Debug)]
pub struct Listener {
    /// The socket that clients connect to. It must already be bound and listening.
    pub socket: std::net::TcpListener,
    /// When this socket becomes readable, the server finishes its current requests and returns.
    pub stop: std::os::unix::net::UnixStream,
}

/// Accepts connections until `stop` becomes readable, and then waits for the current requests.
pub(crate) async fn serve(
    Listener { socket, stop }: Listener,
    handler: Arc<Handler>,
) -> io::Result<()> {
    handler.instantiate_for_startup().await;
    socket.set_nonblocking(true)?;
    stop.set_nonblocking(true)?;
    let (socket, stop) = (TcpListener::from_std(socket)?, UnixStream::from_std(stop)?);
    let (graceful, connections) =
        (GracefulShutdown::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    loop {
        let next = async { (connections.clone().acquire_owned().await, socket.accept().await) };
        let (slot, accepted) = tokio::select! {
            next = next => next,
            _ = stop.readable() => break,
        };
        let Ok((stream, _)) = accepted else {
            // The most likely cause is that the process has run out of descriptors, so wait for
            // some to be closed.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let connection = handle_connection(stream, handler.clone(), graceful.watcher());
        tokio::spawn(async move { (connection.await, slot) });
    }
    drop(socket);
    // A guest may keep running after it has sent its response, so closed connections are not
    // enough.
    let drained = async { (graceful.shutdown().await, handler.wait_until_idle().await) };
    if tokio::time::timeout(REQUEST_TIMEOUT, drained).await.is_err() {
        handler
            .report_failure(&wasmtime::format_err!("it had not finished when the server stopped"));
    }
    Ok(())
}

async fn handle_connection(stream: TcpStream, handler: Arc<Handler>, watcher: Watcher) {
    let _ = stream.set_nodelay(true);
    let saw_request = Arc::new(AtomicBool::new(false));
    let mark_request = saw_request.clone();
    let is_close_delimited = Arc::new(AtomicBool::new(false));
    let stream = ClientSocket::new(stream, is_close_delimited.clone());
    let service = service_fn(move |request: Request<Incoming>| {
        mark_request.store(true, Ordering::Relaxed);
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
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_CONCURRENT_REQUESTS);
    let idle = async {
        tokio::time::sleep(IDLE_TIMEOUT).await;
        while saw_request.swap(false, Ordering::Relaxed) {
            tokio::time::sleep(IDLE_TIMEOUT).await;
        }
    };
    // Connection errors are the client's concern, so they are not logged.
    tokio::select! {
        _ = watcher.watch(builder.serve_connection(TokioIo::new(stream), service)) => {}
        () = idle => {}
    }
}

//! Serves one connection, and closes it when it is idle, surplus or deserted.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SendFlags;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::Instant;

use super::connection_table::{Place, Status, WAKE_AFTER};
use super::dispatcher::Dispatcher;
use super::limits::DEFAULT_CONCURRENCY;
use super::socket::ClientSocket;

/// How long an HTTP/1.1 client may take to send the headers of its next request.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection is closed if it has had no request for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// A surplus connection is closed if it has had no request for this long.
const SURPLUS_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a connection that is being closed may take to send what it has buffered.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The answer to a client that a flood of connections has displaced before its request was read.
const EARLY_REFUSAL: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

/// `draining` is absent for a connection that is accepted while the server drains, since the server
/// does not wait for such a connection.
pub(super) async fn serve(
    stream: TcpStream,
    client: SocketAddr,
    place: Place,
    dispatcher: Arc<Dispatcher>,
    mut draining: Option<watch::Receiver<bool>>,
) {
    let _ = stream.set_nodelay(true);
    let (descriptor, is_close_delimited) = (stream.as_raw_fd(), Arc::new(AtomicBool::new(false)));
    let stream = ClientSocket::new(stream, is_close_delimited.clone());
    let has_had_request = AtomicBool::new(false);
    let service = service_fn(|request: Request<Incoming>| {
        has_had_request.store(true, Ordering::Relaxed);
        let (active, version) = (place.begin_request(), request.version());
        let (dispatcher, is_close_delimited) = (dispatcher.clone(), is_close_delimited.clone());
        async move {
            let is_surplus = active.is_none();
            let mut response = dispatcher.respond(request, client, active).await;
            if is_surplus && version < Version::HTTP_2 {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            let has_length =
                response.headers().contains_key(CONTENT_LENGTH) || response.is_end_stream();
            is_close_delimited.store(version == Version::HTTP_10 && !has_length, Ordering::Relaxed);
            Ok::<_, Infallible>(response)
        }
    });
    let builder = builder(&dispatcher);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));

    let (mut close_deadline, mut is_drained) = (None, false);
    let mut next_check = Instant::now() + SURPLUS_TIMEOUT;
    loop {
        tokio::select! {
            biased;
            // Connection errors are the client's concern, so they are not logged.
            _ = &mut connection => return,
            () = wait_for_drain(draining.as_mut()), if !is_drained => {
                is_drained = true;
                connection.as_mut().graceful_shutdown();
            }
            () = place.changed.notified() => {}
            () = tokio::time::sleep_until(next_check) => {}
        }
        let now = Instant::now();
        // SAFETY: `connection` owns the socket until it ends, which it has not done.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
        next_check = match place.status() {
            Status::Busy if has_hung_up(socket) => return,
            Status::Busy => now + WAKE_AFTER,
            Status::Idle(idle) if idle < WAKE_AFTER => now + WAKE_AFTER,
            Status::Idle(idle) if idle < IDLE_TIMEOUT => now + (IDLE_TIMEOUT - idle),
            Status::Surplus(idle) if idle < SURPLUS_TIMEOUT => now + (SURPLUS_TIMEOUT - idle),
            Status::Surplus(_) if close_deadline.is_none_or(|deadline| now < deadline) => {
                connection.as_mut().graceful_shutdown();
                *close_deadline.get_or_insert(now + CLOSE_TIMEOUT)
            }
            Status::Removed if !has_had_request.load(Ordering::Relaxed) => {
                let _ = rustix::net::send(
                    socket,
                    EARLY_REFUSAL,
                    SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                );
                return;
            }
            Status::Idle(_) | Status::Surplus(_) | Status::Removed => return,
        };
    }
}

fn builder(dispatcher: &Dispatcher) -> auto::Builder<TokioExecutor> {
    let limits = dispatcher.limits();
    let buffer = limits.connection_buffer;
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(buffer as usize);
    // A client holds back the streams beyond this number, so it would stall and see no 503 if the
    // number were no higher than the concurrency.
    let streams = limits.concurrency.max(DEFAULT_CONCURRENCY) * 2;
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(streams)
        .initial_connection_window_size(buffer)
        .initial_stream_window_size(buffer)
        .max_send_buf_size(buffer as usize);
    builder
}

async fn wait_for_drain(draining: Option<&mut watch::Receiver<bool>>) {
    match draining {
        Some(draining) => drop(draining.wait_for(|is_draining| *is_draining).await),
        None => std::future::pending().await,
    }
}

/// Whether the client has closed the connection. hyper notices that only when it reads, and it does
/// not read while the guest leaves a request's body unread.
fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut sockets = [PollFd::from_borrowed_fd(socket, PollFlags::RDHUP)];
    rustix::event::poll(&mut sockets, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

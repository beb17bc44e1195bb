//! Sends a guest's outgoing `wasi:http` requests.
//!
//! This replaces Wasmtime's default sender, which would look up the host and connect without asking
//! the gate.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::uri::Scheme;
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::ServerName;
use wasmlsm_policy::NetOp;
use wasmlsm_policy::rule::Protocol;
use wasmtime_wasi::runtime::{AbortOnDropJoinHandle, spawn};
use wasmtime_wasi_http::{Error, RequestOptions, Result, WasiBody, WasiHttpHooks};

use crate::context::GuestContext;
use crate::gate::{Gate, Host, LookupError};

/// The timeout for connecting, for the first byte and between bytes, wherever the guest sets none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

type Connection = Box<dyn Future<Output = Result<()>> + Send>;

pub(crate) struct HttpSender(pub Arc<GuestContext>);

impl WasiHttpHooks for HttpSender {
    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _done: Connection,
    ) -> Box<dyn Future<Output = Result<(Response<WasiBody>, Connection)>> + Send> {
        let guest = self.0.clone();
        Box::new(async move { send(&guest, request, options.unwrap_or_default()).await })
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn send(
    guest: &GuestContext,
    mut request: Request<WasiBody>,
    options: RequestOptions,
) -> Result<(Response<WasiBody>, Connection)> {
    let or_default = |timeout: Option<Duration>| timeout.unwrap_or(DEFAULT_TIMEOUT);
    let stream =
        timeout(or_default(options.connect_timeout), open_stream(guest, request.uri())).await;
    let stream = TokioIo::new(stream.map_err(|_| Error::ConnectionTimeout)??);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let connection: AbortOnDropJoinHandle<_> = spawn(connection);

    // The request line has only the path and query. The absolute form is for proxies.
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    let response =
        timeout(or_default(options.first_byte_timeout), sender.send_request(request)).await;
    let response = response.map_err(|_| Error::ConnectionReadTimeout)??;
    let frame_timeout = or_default(options.between_bytes_timeout);
    let response = response.map(|body| TimeoutBody::new(body, frame_timeout).boxed_unsync());
    Ok((response, Box::new(async { Ok(connection.await?) })))
}

/// Checks the host of `uri` with the gate, connects to it and, for HTTPS, completes the TLS
/// handshake.
async fn open_stream(guest: &GuestContext, uri: &Uri) -> Result<Box<dyn Stream>> {
    let is_https = uri.scheme() == Some(&Scheme::HTTPS);
    let port = uri.port_u16().unwrap_or(if is_https { 443 } else { 80 });
    let host =
        guest.gate.check_host(uri.host().unwrap_or_default(), Some(port)).map_err(lookup_error)?;
    let stream = connect(&guest.gate, &host, port).await?;
    if !is_https {
        return Ok(Box::new(stream));
    }
    let name = match host {
        Host::Address(address) => ServerName::from(address),
        Host::Name(name) => ServerName::try_from(name.to_string())?,
    };
    let tls_stream = guest.roots.connector()?.connect(name, stream).await;
    Ok(Box::new(tls_stream.map_err(crate::tls::handshake_error)?))
}

/// Connects to the first address of `host` that the policy allows and that accepts the connection.
async fn connect(gate: &Gate, host: &Host, port: u16) -> Result<TcpStream> {
    let names = match host {
        Host::Address(_) => &[][..],
        Host::Name(name) => std::slice::from_ref(name),
    };
    let mut last_error = Error::HttpRequestDenied;
    for address in gate.resolve_host(host).await.map_err(lookup_error)? {
        let address = SocketAddr::new(address, port);
        if gate.allows_address(NetOp::Connect, Protocol::Tcp, address, names) {
            match TcpStream::connect(address).await {
                Ok(stream) => return Ok(stream),
                Err(error) => last_error = Error::Connect(error),
            }
        }
    }
    Err(last_error)
}

fn lookup_error(error: LookupError) -> Error {
    match error {
        LookupError::Invalid => Error::HttpRequestUriInvalid,
        LookupError::Denied => Error::HttpRequestDenied,
        LookupError::NotFound => Error::DestinationNotFound,
        LookupError::Busy => Error::DnsTimeout,
    }
}

/// A response body that fails if its next frame does not arrive within `frame_timeout`.
struct TimeoutBody {
    body: Incoming,
    frame_timeout: Duration,
    sleep: Option<std::pin::Pin<Box<tokio::time::Sleep>>>,
}

impl TimeoutBody {
    fn new(body: Incoming, frame_timeout: Duration) -> Self {
        Self { body, frame_timeout, sleep: None }
    }
}

impl hyper::body::Body for TimeoutBody {
    type Data = hyper::body::Bytes;
    type Error = Error;

    fn poll_frame(
        self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<hyper::body::Frame<Self::Data>>>> {
        let Self { body, frame_timeout, sleep } = self.get_mut();
        let frame = std::pin::Pin::new(body).poll_frame(context);
        if frame.is_ready() {
            *sleep = None;
            return frame.map_err(Error::from);
        }
        let timer = sleep.get_or_insert_with(|| Box::pin(tokio::time::sleep(*frame_timeout)));
        timer.as_mut().poll(context).map(|()| Some(Err(Error::ConnectionReadTimeout)))
    }
}

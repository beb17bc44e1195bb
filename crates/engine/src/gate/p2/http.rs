//! Outgoing `wasi:http`. Wasmtime's own sender would ask about no address.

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

use crate::World;
use crate::gate::Gate;
use crate::gate::names::{Host, Unresolved};

/// For each step for which the guest sets none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

type Connection = Box<dyn Future<Output = Result<()>> + Send>;

pub(crate) struct Sender(pub Arc<World>);

impl WasiHttpHooks for Sender {
    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _done: Connection,
    ) -> Box<dyn Future<Output = Result<(Response<WasiBody>, Connection)>> + Send> {
        let world = self.0.clone();
        Box::new(async move { send(&world, request, options.unwrap_or_default()).await })
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn send(
    world: &World,
    mut request: Request<WasiBody>,
    options: RequestOptions,
) -> Result<(Response<WasiBody>, Connection)> {
    let limit = |own: Option<Duration>| own.unwrap_or(DEFAULT_TIMEOUT);
    let stream = timeout(limit(options.connect_timeout), open(world, request.uri())).await;
    let stream = TokioIo::new(stream.map_err(|_| Error::ConnectionTimeout)??);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let connection: AbortOnDropJoinHandle<_> = spawn(connection);

    // Only a proxy is told the scheme and the host.
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    let response = timeout(limit(options.first_byte_timeout), sender.send_request(request)).await;
    let response = response.map_err(|_| Error::ConnectionReadTimeout)??;
    let pause = limit(options.between_bytes_timeout);
    let response = response.map(|body| Impatient::new(body, pause).boxed_unsync());
    Ok((response, Box::new(async { Ok(connection.await?) })))
}

async fn open(world: &World, uri: &Uri) -> Result<Box<dyn Stream>> {
    let is_secure = uri.scheme() == Some(&Scheme::HTTPS);
    let port = uri.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
    let host =
        world.gate.admit_host(uri.host().unwrap_or_default(), Some(port)).map_err(unresolved)?;
    let stream = connect(&world.gate, &host, port).await?;
    if !is_secure {
        return Ok(Box::new(stream));
    }
    let name = match host {
        Host::Address(address) => ServerName::from(address),
        Host::Name(name) => ServerName::try_from(name.to_string())?,
    };
    let secured = world.roots.connector()?.connect(name, stream).await;
    Ok(Box::new(secured.map_err(crate::tls::classify)?))
}

/// Tries each address of `host` that the rules allow.
async fn connect(gate: &Gate, host: &Host, port: u16) -> Result<TcpStream> {
    let names = match host {
        Host::Address(_) => &[][..],
        Host::Name(name) => std::slice::from_ref(name),
    };
    let mut failure = Error::HttpRequestDenied;
    for address in gate.resolve(host).await.map_err(unresolved)? {
        let address = SocketAddr::new(address, port);
        if gate.judge_resolved(NetOp::Connect, Protocol::Tcp, address, names) {
            match TcpStream::connect(address).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = Error::Connect(error),
            }
        }
    }
    Err(failure)
}

fn unresolved(why: Unresolved) -> Error {
    match why {
        Unresolved::Invalid => Error::HttpRequestUriInvalid,
        Unresolved::Denied => Error::HttpRequestDenied,
        Unresolved::Unknown => Error::DestinationNotFound,
        Unresolved::Busy => Error::DnsTimeout,
    }
}

/// A body that fails when it has waited too long for its next part.
struct Impatient {
    body: Incoming,
    pause: Duration,
    waiting: Option<std::pin::Pin<Box<tokio::time::Sleep>>>,
}

impl Impatient {
    fn new(body: Incoming, pause: Duration) -> Self {
        Self { body, pause, waiting: None }
    }
}

impl hyper::body::Body for Impatient {
    type Data = hyper::body::Bytes;
    type Error = Error;

    fn poll_frame(
        self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<hyper::body::Frame<Self::Data>>>> {
        let Self { body, pause, waiting } = self.get_mut();
        let frame = std::pin::Pin::new(body).poll_frame(context);
        if frame.is_ready() {
            *waiting = None;
            return frame.map_err(Error::from);
        }
        let timer = waiting.get_or_insert_with(|| Box::pin(tokio::time::sleep(*pause)));
        timer.as_mut().poll(context).map(|()| Some(Err(Error::ConnectionReadTimeout)))
    }
}

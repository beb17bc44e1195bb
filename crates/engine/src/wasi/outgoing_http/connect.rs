//! Finds a connection for an outgoing request: an idle one if there is any, or else a new one. The
//! gate decides on the request in the same way in both cases.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::Uri;
use hyper::http::uri::Scheme;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::rustls::pki_types::ServerName;
use wasmlsm_policy::NetOp;
use wasmlsm_policy::rule::Protocol;
use wasmtime_wasi_http::{Error, Result};

use crate::connection_pool::{Connection, ConnectionInfo, Origin, Stream};
use crate::context::GuestContext;
use crate::gate::{Gate, Host, LookupError};
use crate::tls;

/// The server of one request. If it has a host name, the policy allows looking that name up.
pub(super) struct Destination {
    host: Host,
    pub origin: Origin,
}

impl Destination {
    /// Checks the host of `uri` with the gate.
    pub fn check(gate: &Gate, uri: &Uri) -> Result<Self> {
        let (scheme, port) = scheme_and_port(uri);
        let host =
            gate.check_url(scheme, uri.host().unwrap_or_default(), port).map_err(lookup_error)?;
        let origin = Origin { is_https: scheme == "https", host: host.in_url(), port };
        Ok(Self { host, origin })
    }

    /// Returns an idle connection, if there is one and the policy still allows its address.
    pub fn reuse(&self, gate: &Gate) -> Option<Connection> {
        let connection = gate.idle_connections().take(&self.origin)?;
        // The taint is compared last, because another request may taint the task at any time.
        let is_allowed = self.allows(gate, connection.info.address)
            && gate.sync_taint() == connection.info.is_tainted;
        is_allowed.then_some(connection)
    }

    /// Opens a new connection and, for HTTPS, completes the TLS handshake, all within `limit`.
    pub async fn connect(&self, guest: &GuestContext, limit: Duration) -> Result<Connection> {
        // This is read before the gate decides, so that a connection that a startup rule allows
        // never counts as opened after the taint.
        let (is_tainted, opened) = (guest.gate.sync_taint(), Instant::now());
        let connected = timeout(limit, self.connect_tcp(&guest.gate)).await;
        let (socket, address) = connected.map_err(|_| Error::ConnectionTimeout)??;
        // On a reused connection, Nagle's algorithm would hold a body back until the peer's delayed
        // acknowledgement of the head.
        socket.set_nodelay(true).map_err(Error::Connect)?;
        let stream = match self.origin.is_https {
            true => self.start_tls(guest, socket, limit.saturating_sub(opened.elapsed())).await?,
            false => Box::new(socket),
        };
        let info = ConnectionInfo { origin: self.origin.clone(), address, is_tainted, opened };
        Ok(Connection { stream, info })
    }

    /// Connects to the first address that the policy allows and that accepts the connection.
    async fn connect_tcp(&self, gate: &Gate) -> Result<(TcpStream, SocketAddr)> {
        let mut last_error = Error::HttpRequestDenied;
        for address in gate.resolve_host(&self.host).await.map_err(lookup_error)? {
            let address = SocketAddr::new(address, self.origin.port);
            if self.allows(gate, address) {
                match TcpStream::connect(address).await {
                    Ok(socket) => return Ok((socket, address)),
                    Err(error) => last_error = Error::Connect(error),
                }
            }
        }
        Err(last_error)
    }

    async fn start_tls(
        &self,
        guest: &GuestContext,
        socket: TcpStream,
        limit: Duration,
    ) -> Result<Box<dyn Stream>> {
        let name = match &self.host {
            Host::Address(address) => ServerName::from(*address),
            Host::Name(name) => ServerName::try_from(name.to_string())?,
        };
        let report = |error: &io::Error| {
            guest.gate.reporter().report_tls_failure(&tls::describe_failure(&self.origin, error));
        };
        match timeout(limit, guest.roots.connector()?.connect(name, socket)).await {
            Ok(stream) => Ok(Box::new(stream.inspect_err(report).map_err(tls::handshake_error)?)),
            Err(_) => {
                report(&io::Error::new(io::ErrorKind::TimedOut, "the handshake timed out"));
                Err(Error::ConnectionTimeout)
            }
        }
    }

    /// Asks the gate whether this request may go to `address`. The gate also records its decision.
    fn allows(&self, gate: &Gate, address: SocketAddr) -> bool {
        let names = match &self.host {
            Host::Address(_) => &[][..],
            Host::Name(name) => std::slice::from_ref(name),
        };
        gate.allows_address(NetOp::Connect, Protocol::Tcp, address, names)
    }
}

/// The scheme of `uri`, and the port that it names or implies.
pub(super) fn scheme_and_port(uri: &Uri) -> (&'static str, u16) {
    let is_https = uri.scheme() == Some(&Scheme::HTTPS);
    let (scheme, default_port) = if is_https { ("https", 443) } else { ("http", 80) };
    (scheme, uri.port_u16().unwrap_or(default_port))
}

fn lookup_error(error: LookupError) -> Error {
    match error {
        LookupError::Invalid => Error::HttpRequestUriInvalid,
        LookupError::Denied => Error::HttpRequestDenied,
        LookupError::NotFound => Error::DestinationNotFound,
        LookupError::Busy => Error::DnsTimeout,
    }
}

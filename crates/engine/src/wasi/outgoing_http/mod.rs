//! Sends a guest's outgoing `wasi:http` requests, for WASI 0.2 and 0.3 alike.
//!
//! This replaces Wasmtime's default sender, which would look up the host and connect without asking
//! the gate, and would open a connection for each request.

mod connect;
mod exchange;
mod local;
mod timeout_body;
mod whole;

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Body;
use hyper::header::CONTENT_LENGTH;
use hyper::{Method, Request, Response, Uri};
use wasmtime_wasi_http::{Error, RequestOptions, Result, WasiBody, WasiHttpHooks};

use self::connect::Destination;
use self::exchange::Exchange;
pub(crate) use self::local::{LocalCall, LocalServer};
use self::timeout_body::TimeoutBody;
pub(crate) use self::whole::{send_whole, whole_body};
use crate::context::GuestContext;
use crate::gate::NetworkAccess;
use crate::tls;

/// The timeout for connecting, for the first byte and between bytes, wherever the guest sets none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Finishes when the bodies of a request and of its response have been transferred.
type Transfer = Box<dyn Future<Output = Result<()>> + Send>;

pub(crate) struct HttpSender {
    pub guest: Arc<GuestContext>,
    /// Present while a component of an application handles a request.
    pub local: Option<LocalServer>,
}

impl WasiHttpHooks for HttpSender {
    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _done: Transfer,
    ) -> Box<dyn Future<Output = Result<(Response<WasiBody>, Transfer)>> + Send> {
        let (guest, options) = (self.guest.clone(), options.unwrap_or_default());
        match &self.local {
            Some(server) if server.router.is_local(request.uri().host().unwrap_or_default()) => {
                Box::new(send_locally(guest, server.clone(), request, options))
            }
            _ => Box::new(send(guest, request, options)),
        }
    }
}

/// The path and query of `uri`, for the request line. The absolute form is for proxies.
fn request_target(uri: &Uri) -> Result<Uri> {
    // Formatting writes an empty path as `/`.
    let target = uri.path_and_query().map_or("/".into(), ToString::to_string);
    target.parse().map_err(|_| Error::HttpRequestUriInvalid)
}

/// Sends `request` to the component's own application. Only the component's list decides on it.
async fn send_locally(
    guest: Arc<GuestContext>,
    server: LocalServer,
    request: Request<WasiBody>,
    options: RequestOptions,
) -> Result<(Response<WasiBody>, Transfer)> {
    let (scheme, port) = connect::scheme_and_port(request.uri());
    let host = request.uri().host().unwrap_or_default().to_ascii_lowercase();
    if !guest.gate.component_allows(NetworkAccess::Request { scheme, host: &host, port }) {
        return Err(Error::HttpRequestDenied);
    }
    let response =
        server.call(request, options.first_byte_timeout.unwrap_or(DEFAULT_TIMEOUT)).await?;
    let frame_timeout = options.between_bytes_timeout.unwrap_or(DEFAULT_TIMEOUT);
    let response = response.map(|body| TimeoutBody::new(body, frame_timeout).boxed_unsync());
    Ok((response, Box::new(std::future::ready(Ok(())))))
}

async fn send(
    guest: Arc<GuestContext>,
    mut request: Request<WasiBody>,
    options: RequestOptions,
) -> Result<(Response<WasiBody>, Transfer)> {
    let destination = Destination::check(&guest.gate, request.uri())?;
    *request.uri_mut() = request_target(request.uri())?;
    let exchange = start_exchange(&guest, &destination, request, options).await;

    // TLS can also fail after the handshake. In TLS 1.3, that is when a server demands a client
    // certificate.
    let report_if_tls = move |error: Error| {
        if let Some(cause) = tls::cause_of(&error) {
            let message = tls::describe_failure(&destination.origin, cause);
            guest.gate.reporter().report_tls_failure(&message);
        }
        error
    };
    let Exchange { response, transfer } = exchange.map_err(&report_if_tls)?;
    let frame_timeout = options.between_bytes_timeout.unwrap_or(DEFAULT_TIMEOUT);
    let response = response
        .map(|body| TimeoutBody::new(body, frame_timeout).map_err(report_if_tls).boxed_unsync());
    Ok((response, Box::new(transfer)))
}

/// Sends `request` on an idle connection if there is one, and otherwise on a new connection.
async fn start_exchange(
    guest: &GuestContext,
    destination: &Destination,
    mut request: Request<WasiBody>,
    options: RequestOptions,
) -> Result<Exchange> {
    let first_byte_timeout = options.first_byte_timeout.unwrap_or(DEFAULT_TIMEOUT);
    if let Some(connection) = destination.reuse(&guest.gate) {
        let copy = copy_if_repeatable(&request);
        let started = Exchange::start(guest.gate.clone(), connection, request, first_byte_timeout);
        match (started.await, copy) {
            // The peer closed the idle connection while the request was on its way.
            (Err(Error::Hyper(error)), Some(copy)) if !error.is_parse() && !error.is_user() => {
                request = copy;
            }
            (outcome, _) => return outcome,
        }
    }
    let connect_timeout = options.connect_timeout.unwrap_or(DEFAULT_TIMEOUT);
    let connection = destination.connect(guest, connect_timeout).await?;
    Exchange::start(guest.gate.clone(), connection, request, first_byte_timeout).await
}

/// Copies `request` if it may be sent twice. Its method must be idempotent, because the peer may
/// have acted on the first attempt. It must have no body, because the guest writes a body only once.
fn copy_if_repeatable(request: &Request<WasiBody>) -> Option<Request<WasiBody>> {
    let (method, body) = (request.method(), request.body());
    // A WASI 0.3 body cannot tell in advance that it is empty. hyper never sends a body of unknown
    // length with GET or HEAD.
    let has_no_body = match request.headers().get(CONTENT_LENGTH) {
        Some(length) => length == "0",
        None if matches!(*method, Method::GET | Method::HEAD) => body.size_hint().lower() == 0,
        None => body.is_end_stream(),
    };
    (method.is_idempotent() && has_no_body).then(|| {
        let mut copy = Request::new(WasiBody::default());
        copy.method_mut().clone_from(method);
        copy.uri_mut().clone_from(request.uri());
        copy.headers_mut().clone_from(request.headers());
        copy
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_path_is_sent_as_a_slash() {
        for (path, target) in [("", "/"), ("?a=1", "/?a=1"), ("//b%2F?a", "//b%2F?a")] {
            let uri = Uri::builder().scheme("http").authority("host").path_and_query(path);
            assert_eq!(request_target(&uri.build().unwrap()).unwrap().to_string(), target);
        }
    }
}

//! Sends a request of an interface that passes each body whole, as any other request is sent.

use http_body_util::{BodyExt, Full, Limited};
use hyper::HeaderMap;
use hyper::header::{CONTENT_LENGTH, HOST};
use wasmlsm_services::spin_http::{Request, SendError, Sending};
use wasmtime_wasi_http::{DEFAULT_FORBIDDEN_HEADERS, Error, WasiBody, WasiHttpHooks};

/// The largest response that is read for a guest. Spin has the same limit.
const MAX_RESPONSE_SIZE: usize = 128 << 20;

/// Makes `bytes` the body of a message with `headers`. The headers that describe the connection or
/// the body's framing are removed, because `wasi:http` does not let a guest set them either.
pub(crate) fn whole_body(headers: &mut HeaderMap, bytes: Vec<u8>) -> WasiBody {
    for name in DEFAULT_FORBIDDEN_HEADERS {
        headers.remove(name);
    }
    if !bytes.is_empty() {
        headers.insert(CONTENT_LENGTH, bytes.len().into());
    }
    Full::from(bytes).map_err(|never| match never {}).boxed_unsync()
}

pub(crate) fn send_whole(sender: &mut dyn WasiHttpHooks, request: Request) -> Sending {
    let (mut parts, body) = request.into_parts();
    parts.headers.remove(CONTENT_LENGTH);
    let body = whole_body(&mut parts.headers, body);
    let host =
        parts.uri.authority().and_then(|host| host.as_str().rsplit('@').next()?.parse().ok());
    parts.headers.extend(host.map(|host| (HOST, host)));
    let request = hyper::Request::from_parts(parts, body);
    let sent = sender.send_request(request, None, Box::new(async { Ok(()) }));
    Box::pin(async move {
        let (response, _transfer) = Box::into_pin(sent).await.map_err(|error| match error {
            Error::HttpRequestDenied => SendError::DestinationNotAllowed,
            Error::HttpRequestUriInvalid => SendError::InvalidUrl,
            _ => SendError::RuntimeError,
        })?;
        let (parts, body) = response.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_SIZE).collect().await;
        let body = body.map_err(|_| SendError::RuntimeError)?.to_bytes();
        Ok(hyper::Response::from_parts(parts, body.into()))
    })
}

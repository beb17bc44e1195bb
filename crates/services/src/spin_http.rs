//! Spin's own HTTP interfaces, which pass each body whole. Its Go SDK up to version 2 uses them.
//!
//! This module only converts between their types and those of `http`. The engine serves and sends
//! the requests as it does those of `wasi:http`, so the same limits and rules apply.

use std::pin::Pin;

use hyper::header::{HeaderName, HeaderValue};
use hyper::{HeaderMap, Method, StatusCode};
use wasmtime::component::{
    ComponentExportIndex, ComponentType, Instance, InstancePre, Lift, Linker, Lower,
};
use wasmtime::error::Context;
use wasmtime::{Result, Store};

/// The interface that a handler exports.
pub const HANDLER_EXPORT: &str = "fermyon:spin/inbound-http";
const CLIENT_IMPORT: &str = "fermyon:spin/http";
/// The origin by which a component of `wasi:http` names its own application.
const SELF_ORIGIN: &str = "http://self.alt";

/// A request with its whole body.
pub type Request = hyper::Request<Vec<u8>>;
/// A response with its whole body.
pub type Response = hyper::Response<Vec<u8>>;
/// A request that is being sent.
pub type Sending = Pin<Box<dyn Future<Output = Result<Response, SendError>> + Send>>;

type Pairs = Vec<(String, String)>;

#[derive(ComponentType, Lift, Lower, Clone, Copy, PartialEq, Eq)]
#[component(enum)]
#[repr(u8)]
enum WitMethod {
    #[component(name = "get")]
    Get,
    #[component(name = "post")]
    Post,
    #[component(name = "put")]
    Put,
    #[component(name = "delete")]
    Delete,
    #[component(name = "patch")]
    Patch,
    #[component(name = "head")]
    Head,
    #[component(name = "options")]
    Options,
}

const METHODS: [(WitMethod, Method); 7] = [
    (WitMethod::Get, Method::GET),
    (WitMethod::Post, Method::POST),
    (WitMethod::Put, Method::PUT),
    (WitMethod::Delete, Method::DELETE),
    (WitMethod::Patch, Method::PATCH),
    (WitMethod::Head, Method::HEAD),
    (WitMethod::Options, Method::OPTIONS),
];

#[derive(ComponentType, Lift, Lower)]
#[component(record)]
struct WitRequest {
    method: WitMethod,
    uri: String,
    headers: Pairs,
    /// Spin no longer fills or reads this.
    params: Pairs,
    body: Option<Vec<u8>>,
}

#[derive(ComponentType, Lift, Lower)]
#[component(record)]
struct WitResponse {
    status: u16,
    headers: Option<Pairs>,
    body: Option<Vec<u8>>,
}

/// The interface's `http-error`.
#[derive(ComponentType, Lift, Lower, Debug, Clone, Copy)]
#[component(enum)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum SendError {
    #[component(name = "success")]
    Success,
    #[component(name = "destination-not-allowed")]
    DestinationNotAllowed,
    #[component(name = "invalid-url")]
    InvalidUrl,
    #[component(name = "request-error")]
    RequestError,
    #[component(name = "runtime-error")]
    RuntimeError,
    #[component(name = "too-many-requests")]
    TooManyRequests,
}

fn to_pairs(headers: &HeaderMap) -> Pairs {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    headers.iter().map(|(name, value)| (name.to_string(), text(value))).collect()
}

fn from_pairs(pairs: Pairs) -> Result<HeaderMap, hyper::http::Error> {
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        headers.try_append(HeaderName::try_from(name)?, value.try_into()?)?;
    }
    Ok(headers)
}

/// The function of a component that handles requests.
#[derive(Clone, Copy)]
pub struct Handler(ComponentExportIndex);

impl Handler {
    /// Returns `None` if the component does not export the function.
    pub fn find<T>(linked: &InstancePre<T>) -> Option<Self> {
        let interface = linked.component().get_export_index(None, HANDLER_EXPORT)?;
        linked.component().get_export_index(Some(&interface), "handle-request").map(Self)
    }

    /// Has `instance` answer `request`. A method that the interface lacks gets a 405.
    pub async fn call<T: Send>(
        self,
        store: &mut Store<T>,
        instance: Instance,
        request: Request,
    ) -> Result<Response> {
        let (parts, body) = request.into_parts();
        let mut response = Response::default();
        let Some((method, _)) = METHODS.into_iter().find(|(_, method)| *method == parts.method)
        else {
            *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
            return Ok(response);
        };
        let request = WitRequest {
            method,
            uri: parts.uri.path_and_query().map_or("/".into(), ToString::to_string),
            headers: to_pairs(&parts.headers),
            params: Pairs::new(),
            body: Some(body),
        };
        let function = instance.get_typed_func(&mut *store, self.0)?;
        let (WitResponse { status, headers, body },) =
            function.call_async(store, (request,)).await?;
        *response.status_mut() =
            status.try_into().ok().context("its response has an invalid status")?;
        *response.headers_mut() = from_pairs(headers.unwrap_or_default())?;
        *response.body_mut() = body.unwrap_or_default();
        Ok(response)
    }
}

/// Defines the interface for outgoing requests. `send` gets each with an `http` or `https` URL.
pub fn add_client_to_linker<T: Send>(
    linker: &mut Linker<T>,
    send: fn(&mut T, Request) -> Sending,
) -> Result<()> {
    linker.instance(CLIENT_IMPORT)?.func_wrap_async("send-request", move |mut store, (request,)| {
        let sending = outgoing_request(request).map(|request| send(store.data_mut(), request));
        let response = async {
            let (parts, body) = sending?.await?.into_parts();
            let (status, headers) = (parts.status.into(), Some(to_pairs(&parts.headers)));
            Ok::<_, SendError>(WitResponse { status, headers, body: Some(body) })
        };
        Box::new(async { Ok((response.await,)) })
    })
}

fn outgoing_request(
    WitRequest { method, uri, headers, body, .. }: WitRequest,
) -> Result<Request, SendError> {
    let uri = if uri.starts_with('/') { format!("{SELF_ORIGIN}{uri}") } else { uri };
    let mut request = Request::new(body.unwrap_or_default());
    *request.uri_mut() = (uri.parse::<hyper::Uri>().ok())
        .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
        .ok_or(SendError::InvalidUrl)?;
    *request.method_mut() = METHODS[method as usize].1.clone();
    *request.headers_mut() = from_pairs(headers).map_err(|_| SendError::RequestError)?;
    Ok(request)
}

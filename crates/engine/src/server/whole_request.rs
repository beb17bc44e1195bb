//! Runs one request in a handler that takes and returns each body whole.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::{Request, Response, StatusCode};
use wasmlsm_services::spin_http;
use wasmtime::Store;
use wasmtime::component::Instance;
use wasmtime_wasi_http::WasiBody;

use super::memory::{MemoryCharge, SharedMemory};
use crate::wasi::{ComponentHost, whole_body};

/// Reads the request's body into the memory that all instances share, and calls `handler`. A body
/// of more than `max_size` bytes gets a 413.
pub(super) async fn handle(
    store: &mut Store<ComponentHost>,
    (instance, handler): (Instance, spin_http::Handler),
    request: Request<WasiBody>,
    memory: &Arc<SharedMemory>,
    max_size: u64,
) -> wasmtime::Result<Response<WasiBody>> {
    let (parts, mut body) = request.into_parts();
    let (mut bytes, charge) = (Vec::new(), MemoryCharge::new(memory, 0)?);
    while let Some(frame) = body.frame().await {
        let chunk = frame?.into_data().unwrap_or_default();
        if (bytes.len() + chunk.len()) as u64 > max_size {
            let response = Response::builder().status(StatusCode::PAYLOAD_TOO_LARGE);
            return Ok(response.body(WasiBody::default())?);
        }
        charge.add(chunk.len() as u64)?;
        bytes.extend_from_slice(&chunk);
    }
    let response = handler.call(store, instance, Request::from_parts(parts, bytes)).await?;
    let (mut parts, bytes) = response.into_parts();
    let body = whole_body(&mut parts.headers, bytes);
    Ok(Response::from_parts(parts, body))
}

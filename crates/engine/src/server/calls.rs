//! Serves the requests that the components of an application send to each other.
//!
//! A caller keeps its slot while it waits. Calls therefore have slots of their own, or a server at
//! its limit of concurrency could complete no request that makes one.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::{Request, Response};
use tokio::sync::mpsc::UnboundedReceiver;
use wasmtime_wasi_http::{Error, Result, WasiBody};

use super::body::fixed_response;
use super::dispatcher::{Dispatcher, Source};
use super::limits::MAX_CALL_DEPTH;
use crate::application::{Route, Router};
use crate::wasi::LocalCall;

pub(super) async fn serve(
    mut calls: UnboundedReceiver<LocalCall>,
    router: Arc<dyn Router>,
    dispatcher: Arc<Dispatcher>,
) {
    while let Some(LocalCall { request, depth, mut reply }) = calls.recv().await {
        let (router, dispatcher) = (router.clone(), dispatcher.clone());
        tokio::spawn(async move {
            tokio::select! {
                response = answer(request, depth, &*router, dispatcher) => drop(reply.send(response)),
                () = reply.closed() => {}
            }
        });
    }
}

async fn answer(
    request: Request<WasiBody>,
    depth: u32,
    router: &dyn Router,
    dispatcher: Arc<Dispatcher>,
) -> Result<Response<WasiBody>> {
    if depth > MAX_CALL_DEPTH {
        dispatcher.reporter().report_failed_request(&wasmtime::format_err!(
            "its calls between components are nested more than {MAX_CALL_DEPTH} deep; look for components that call each other in a circle"
        ));
        return Err(Error::LoopDetected);
    }
    let (mut parts, body) = request.into_parts();
    let response = match router.route_call(&mut parts) {
        Route::Component(index) => {
            dispatcher.admit(index, Request::from_parts(parts, body), Source::Call { depth }).await
        }
        Route::Response(response) | Route::HealthCheck(response) => {
            fixed_response(response, &parts.method)
        }
    };
    Ok(response.map(BodyExt::boxed_unsync))
}

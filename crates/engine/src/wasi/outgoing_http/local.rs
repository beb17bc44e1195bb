//! Passes a component's request to the server of its own application, without a connection.

use std::sync::Arc;
use std::time::Duration;

use hyper::{Request, Response};
use tokio::sync::{mpsc, oneshot};
use wasmtime_wasi_http::{Error, Result, WasiBody};

use crate::application::Router;

/// A request from a component to its own application.
pub(crate) struct LocalCall {
    pub request: Request<WasiBody>,
    /// The number of calls between the client's request and the component that gets this one.
    pub depth: u32,
    /// The receiver is dropped if the caller gives up.
    pub reply: oneshot::Sender<Result<Response<WasiBody>>>,
}

/// The server that an instance runs in, as that instance can call it during one request.
#[derive(Clone)]
pub(crate) struct LocalServer {
    pub router: Arc<dyn Router>,
    pub calls: mpsc::UnboundedSender<LocalCall>,
    /// The depth of the request that the instance is handling, which is 0 for a client's.
    pub depth: u32,
}

impl LocalServer {
    /// Sends `request`, and waits up to `first_byte_timeout` for the head of the response.
    pub(super) async fn call(
        &self,
        request: Request<WasiBody>,
        first_byte_timeout: Duration,
    ) -> Result<Response<WasiBody>> {
        let (reply, response) = oneshot::channel();
        let call = LocalCall { request, depth: self.depth + 1, reply };
        self.calls.send(call).map_err(|_| Error::ConnectionRefused)?;
        let response = tokio::time::timeout(first_byte_timeout, response).await;
        response
            .map_err(|_| Error::ConnectionReadTimeout)?
            .unwrap_or(Err(Error::ConnectionTerminated))
    }
}

//! Sends one request on a connection, and returns the connection to the pool afterwards.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use wasmtime_wasi::runtime::{AbortOnDropJoinHandle, spawn};
use wasmtime_wasi_http::{Error, Result, WasiBody};

use crate::connection_pool::Connection;
use crate::gate::Gate;

/// A request whose response has begun.
pub(super) struct Exchange {
    pub response: Response<Incoming>,
    /// The task that transfers both bodies. Dropping it before they have ended closes the
    /// connection.
    pub transfer: AbortOnDropJoinHandle<Result<()>>,
}

impl Exchange {
    /// Sends `request`, and waits up to `first_byte_timeout` for the head of the response.
    pub async fn start(
        gate: Arc<Gate>,
        Connection { stream, info }: Connection,
        request: Request<WasiBody>,
        first_byte_timeout: Duration,
    ) -> Result<Self> {
        // With vectored writes, hyper is not ready for another request until it has written the
        // whole body of this one.
        let (mut sender, mut http) =
            http1::Builder::new().writev(true).handshake(TokioIo::new(stream)).await?;
        // The request is queued before `http` is first polled, so `sender` becomes ready only when
        // both bodies have ended and the peer keeps the connection open.
        let response = sender.send_request(request);
        let transfer = spawn(async move {
            tokio::select! {
                biased;
                closed = &mut http => return Ok(closed?),
                Ok(()) = sender.ready() => {}
            }
            let http1::Parts { io, read_buf: unread, .. } = http.into_parts();
            let mut stream = io.into_inner();
            if stream.flush().await.is_ok() && unread.is_empty() {
                gate.idle_connections().put(Connection { stream, info });
            }
            Ok(())
        });
        let response = timeout(first_byte_timeout, response).await;
        Ok(Self { response: response.map_err(|_| Error::ConnectionReadTimeout)??, transfer })
    }
}

//! Enforces the timeout between the bytes of a response.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame};
use tokio::time::Sleep;
use wasmtime_wasi_http::{Error, Result};

/// A response body that fails if its next frame does not arrive within `frame_timeout`.
pub(super) struct TimeoutBody<B> {
    body: B,
    frame_timeout: Duration,
    sleep: Option<Pin<Box<Sleep>>>,
}

impl<B> TimeoutBody<B> {
    pub fn new(body: B, frame_timeout: Duration) -> Self {
        Self { body, frame_timeout, sleep: None }
    }
}

impl<B: Body<Data = Bytes, Error: Into<Error>> + Unpin> Body for TimeoutBody<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>>>> {
        let Self { body, frame_timeout, sleep } = self.get_mut();
        let frame = Pin::new(body).poll_frame(context);
        if frame.is_ready() {
            *sleep = None;
            return frame.map_err(Into::into);
        }
        let timer = sleep.get_or_insert_with(|| Box::pin(tokio::time::sleep(*frame_timeout)));
        timer.as_mut().poll(context).map(|()| Some(Err(Error::ConnectionReadTimeout)))
    }
}

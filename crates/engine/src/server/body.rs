//! The body of a response, which tells the server whether the client took all of it, and which the
//! server can break while the guest is blocked.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use hyper::{HeaderMap, StatusCode};
use tokio::sync::oneshot;
use wasmtime_wasi_http::{Error, WasiBody};

use super::memory::{MemoryInUse, SharedMemory};

/// The default value is an empty body.
#[derive(Default)]
pub(super) struct ResponseBody {
    body: WasiBody,
    /// The number of bytes that the client still expects, if the headers say so.
    remaining: Option<u64>,
    ended: Option<oneshot::Sender<Ending>>,
    aborted: Option<oneshot::Receiver<()>>,
    memory: Option<Arc<SharedMemory>>,
}

/// Why a body is no longer being sent.
pub(super) enum Ending {
    /// The connection has taken all that the guest has put in it.
    Sent,
    ClientLeft,
    OutOfMemory,
}

/// The server's end of a [`ResponseBody`]. Dropping it breaks the body, unless that has ended.
pub(super) struct BodyWatch {
    ended: oneshot::Receiver<Ending>,
    _abort: oneshot::Sender<()>,
}

impl BodyWatch {
    pub async fn ending(self) -> Ending {
        let Self { ended, _abort } = self;
        ended.await.unwrap_or(Ending::ClientLeft)
    }
}

/// Whether HTTP lets the response have a body, whatever its `content-length` says.
pub(super) fn may_have_body(status: StatusCode, is_head: bool) -> bool {
    !is_head && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
}

pub(super) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}

impl ResponseBody {
    pub fn watched(
        body: WasiBody,
        expected_length: Option<u64>,
        memory: Arc<SharedMemory>,
    ) -> (Self, BodyWatch) {
        let ((end, ended), (_abort, aborted)) = (oneshot::channel(), oneshot::channel());
        let (remaining, aborted) = (expected_length, Some(aborted));
        (
            Self { body, remaining, ended: Some(end), aborted, memory: Some(memory) },
            BodyWatch { ended, _abort },
        )
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        let is_at_end = self.remaining == Some(0) || self.body.is_end_stream();
        if let Some(ended) = self.ended.take().filter(|_| is_at_end) {
            let _ = ended.send(Ending::Sent);
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if let Some(aborted) = &mut self.aborted
            && (aborted.is_terminated() || Pin::new(aborted).poll(context).is_ready())
        {
            return Poll::Ready(Some(Err(Error::HttpProtocolError)));
        }
        let mut frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let data = frame.as_mut().and_then(|frame| frame.as_mut().ok()?.data_mut());
        if let Some((data, memory)) = data.zip(self.memory.as_ref()) {
            match memory.charge_chunk(std::mem::take(data)) {
                Ok(charged) => *data = charged,
                Err(MemoryInUse) => {
                    if let Some(ended) = self.ended.take() {
                        let _ = ended.send(Ending::OutOfMemory);
                    }
                    return Poll::Ready(Some(Err(Error::HttpProtocolError)));
                }
            }
        }
        // Trailers and errors end a body too.
        self.remaining = match frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            Some(data) => self.remaining.map(|bytes| bytes.saturating_sub(data.len() as u64)),
            None => Some(0),
        };
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

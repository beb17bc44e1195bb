//! The body of a response, which tells the server whether the client took all of it, and which the
//! server can break while the guest is blocked.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, ready};

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use hyper::{HeaderMap, Method, Response, StatusCode};
use tokio::sync::oneshot;
use wasmtime_wasi_http::{Error, WasiBody};

use super::memory::{MemoryInUse, SharedMemory};

/// The default value is an empty body.
#[derive(Default)]
pub(super) struct ResponseBody {
    body: Arc<GuestBody>,
    /// The number of bytes that the client still expects, if the headers say so.
    remaining: Option<u64>,
    ended: Option<oneshot::Sender<Ending>>,
    aborted: Option<oneshot::Receiver<()>>,
    memory: Option<Arc<SharedMemory>>,
}

/// The body as the guest writes it, with the chunks that the connection has not taken yet. It is
/// `None` once the server has broken it.
struct GuestBody(Mutex<Option<WasiBody>>);

impl GuestBody {
    fn new(body: WasiBody) -> Self {
        Self(Mutex::new(Some(body)))
    }

    fn lock(&self) -> MutexGuard<'_, Option<WasiBody>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Default for GuestBody {
    fn default() -> Self {
        Self::new(WasiBody::default())
    }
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
    body: Weak<GuestBody>,
    _abort: oneshot::Sender<()>,
}

impl BodyWatch {
    pub async fn ending(mut self) -> Ending {
        (&mut self.ended).await.unwrap_or(Ending::ClientLeft)
    }
}

impl Drop for BodyWatch {
    /// Frees the waiting chunks, which were charged to the instance. hyper does not poll the body of
    /// a client that has stopped reading, so they would otherwise outlive that charge.
    fn drop(&mut self) {
        if let Some(body) = self.body.upgrade() {
            body.lock().take();
        }
    }
}

/// Whether HTTP lets the response have a body, whatever its `content-length` says.
pub(super) fn may_have_body(status: StatusCode, is_head: bool) -> bool {
    !is_head && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
}

pub(super) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}

/// Prepares a response that no guest writes, as the answer to a request with `method`.
pub(super) fn fixed_response(response: Response<Bytes>, method: &Method) -> Response<ResponseBody> {
    let (mut parts, bytes) = response.into_parts();
    parts.headers.remove(TRANSFER_ENCODING);
    parts.headers.remove(CONTENT_LENGTH);
    if may_have_body(parts.status, false) {
        parts.headers.insert(CONTENT_LENGTH, bytes.len().into());
    }
    let body = ResponseBody::default();
    if may_have_body(parts.status, method == Method::HEAD) {
        *body.body.lock() = Some(Full::new(bytes).map_err(|never| match never {}).boxed_unsync());
    }
    Response::from_parts(parts, body)
}

impl ResponseBody {
    pub fn watched(
        body: WasiBody,
        expected_length: Option<u64>,
        memory: Arc<SharedMemory>,
    ) -> (Self, BodyWatch) {
        let ((end, ended), (_abort, aborted)) = (oneshot::channel(), oneshot::channel());
        let (remaining, aborted) = (expected_length, Some(aborted));
        let body = Arc::new(GuestBody::new(body));
        let watch = BodyWatch { ended, body: Arc::downgrade(&body), _abort };
        (Self { body, remaining, ended: Some(end), aborted, memory: Some(memory) }, watch)
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        let is_at_end = self.remaining == Some(0) || self.is_end_stream();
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
        let mut frame = match &mut *self.body.lock() {
            Some(body) => ready!(Pin::new(body).poll_frame(context)),
            None => return Poll::Ready(Some(Err(Error::HttpProtocolError))),
        };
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
        self.body.lock().as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.lock().as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

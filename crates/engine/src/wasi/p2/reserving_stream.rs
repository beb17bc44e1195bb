//! An output stream for files under review, which reserves disk space before each write.

use std::sync::Arc;

use hyper::body::Bytes;
use rustix::io::Errno;
use wasmtime_wasi::async_trait;
use wasmtime_wasi::p2::{DynOutputStream, OutputStream, Pollable, StreamError, StreamResult};

use crate::review::{Reservation, ReviewClient};

pub(super) struct ReservingStream {
    file: DynOutputStream,
    review: Arc<ReviewClient>,
    /// The reservation for the write in progress. Wasmtime writes on another thread and accepts no
    /// new write until the previous one has finished, so there is at most one.
    last_write: Option<Reservation>,
}

impl ReservingStream {
    pub fn new(file: DynOutputStream, review: Arc<ReviewClient>) -> Self {
        Self { file, review, last_write: None }
    }

    fn reserve(&self, bytes: &Bytes) -> StreamResult<Reservation> {
        let no_space =
            |_| StreamError::LastOperationFailed(std::io::Error::from(Errno::NOSPC).into());
        self.review.reserve_write(bytes.len() as u64).map_err(no_space)
    }
}

#[async_trait]
impl Pollable for ReservingStream {
    async fn ready(&mut self) {
        self.file.ready().await;
        self.last_write = None;
    }
}

#[async_trait]
impl OutputStream for ReservingStream {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let reservation = self.reserve(&bytes)?;
        self.file.write(bytes)?;
        self.last_write = Some(reservation);
        Ok(())
    }

    async fn blocking_write_and_flush(&mut self, bytes: Bytes) -> StreamResult<()> {
        let _reservation = self.reserve(&bytes)?;
        self.file.blocking_write_and_flush(bytes).await
    }

    fn flush(&mut self) -> StreamResult<()> {
        self.file.flush()
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        self.file.check_write()
    }

    async fn cancel(&mut self) {
        self.file.cancel().await;
    }
}

//! Writes a guest's stream to a file under review, and reserves disk space before each write.
//!
//! Wasmtime's own consumer of such a stream is private, so it cannot be wrapped.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustix::io::{ReadWriteFlags, pwritev2};
use tokio::sync::oneshot;
use wasmtime::StoreContextMut;
use wasmtime::component::{Source, StreamConsumer, StreamResult};
use wasmtime_wasi::p3::bindings::filesystem::types::ErrorCode;

use super::file_error::error_code;
use crate::review::ReviewClient;

pub(super) struct ReservingWriter {
    file: Arc<File>,
    /// Where the next write goes. Without an offset it is appended.
    offset: Option<u64>,
    review: Arc<ReviewClient>,
    failure: Option<oneshot::Sender<ErrorCode>>,
}

impl ReservingWriter {
    /// Also returns the future that tells the guest how the stream ended.
    pub fn new(
        file: Arc<File>,
        offset: Option<u64>,
        review: Arc<ReviewClient>,
    ) -> (Self, impl Future<Output = wasmtime::Result<Result<(), ErrorCode>>>) {
        let (sender, failure) = oneshot::channel();
        // The sender is dropped unused if the stream ends without an error.
        let result = async { Ok(failure.await.map_or(Ok(()), Err)) };
        (Self { file, offset, review, failure: Some(sender) }, result)
    }

    /// Writes on the current thread, as every file call under review does.
    fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorCode> {
        let _reservation = self.review.reserve_write(bytes.len() as u64).map_err(error_code)?;
        let written = match self.offset {
            Some(offset) => self.file.write_at(bytes, offset)?,
            None => pwritev2(&self.file, &[IoSlice::new(bytes)], 0, ReadWriteFlags::APPEND)
                .map_err(io::Error::from)?,
        };
        self.offset = self.offset.map(|offset| offset.saturating_add(written as u64));
        Ok(written)
    }
}

impl<D> StreamConsumer<D> for ReservingWriter {
    type Item = u8;

    fn poll_consume(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        store: StoreContextMut<D>,
        source: Source<u8>,
        _finish: bool,
    ) -> Poll<wasmtime::Result<StreamResult>> {
        let mut source = source.as_direct(store);
        Poll::Ready(Ok(match self.write(source.remaining()) {
            Ok(written) => {
                source.mark_read(written);
                StreamResult::Completed
            }
            Err(error) => {
                // The guest may have dropped the future.
                let _ = self.failure.take().map(|failure| failure.send(error));
                StreamResult::Dropped
            }
        }))
    }
}

//! A client connection that is reset if it is closed in the middle of an HTTP/1.0 body.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// An HTTP/1.0 body with no `content-length` ends where its connection does, so only a reset tells
/// the client that it is incomplete.
///
/// `SO_LINGER` is zero from the first byte of such a response until hyper shuts the socket down,
/// which it does only after a complete body. The kernel then sends the reset however the socket is
/// closed, even if this process is killed.
pub(super) struct ClientSocket {
    stream: TcpStream,
    is_close_delimited: Arc<AtomicBool>,
    resets_on_close: bool,
}

impl ClientSocket {
    /// `is_close_delimited` says whether the latest response on `stream` has a body that ends only
    /// when the connection closes.
    pub fn new(stream: TcpStream, is_close_delimited: Arc<AtomicBool>) -> Self {
        Self { stream, is_close_delimited, resets_on_close: false }
    }

    fn reset_on_close(&mut self, resets: bool) -> io::Result<()> {
        if resets != self.resets_on_close {
            let linger = resets.then_some(Duration::ZERO);
            rustix::net::sockopt::set_socket_linger(&self.stream, linger)?;
            self.resets_on_close = resets;
        }
        Ok(())
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let resets = self.is_close_delimited.load(Ordering::Relaxed);
        self.reset_on_close(resets)?;
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.reset_on_close(false)?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

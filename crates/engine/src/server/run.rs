//! The server's handle to a guest that runs on another thread.

use std::io;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::threads::GuestThreads;

/// A guest that has been started. Dropping this stops it, as [`Self::cancel`] does.
pub(super) struct Run {
    cancel: Option<oneshot::Sender<()>>,
    result: oneshot::Receiver<wasmtime::Result<()>>,
}

impl Run {
    pub fn start(
        threads: &Arc<GuestThreads>,
        guest: impl Future<Output = wasmtime::Result<()>> + Send + 'static,
    ) -> io::Result<Self> {
        let (cancel, cancelled) = oneshot::channel();
        // The future is large, and each one around it would hold a copy.
        let guest = Box::pin(guest);
        let result = threads.spawn(async {
            tokio::select! {
                biased;
                _ = cancelled => Ok(()),
                result = guest => result,
            }
        })?;
        Ok(Self { cancel: Some(cancel), result })
    }

    /// Stops the guest at its next time slice. A guest that is blocked in a system call stops only
    /// when that call returns.
    pub fn cancel(&mut self) {
        self.cancel = None;
    }

    /// Waits until the guest has ended and has been dropped. An error is returned only once.
    pub async fn wait(&mut self) -> wasmtime::Result<()> {
        if self.result.is_terminated() {
            return Ok(());
        }
        (&mut self.result)
            .await
            .unwrap_or_else(|_| Err(wasmtime::format_err!("the engine panicked")))
    }
}

//! Writes a server's own lines to stderr on a thread of their own, so that a full stderr blocks
//! neither the server nor the gate.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

/// Lines beyond this many are dropped. The audit log still has every denial.
const MAX_QUEUED_LINES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct StderrQueue(SyncSender<Message>);

enum Message {
    Text(String),
    /// Asks for stdout to be flushed too. The sender is dropped afterwards.
    Flush(mpsc::Sender<()>),
}

impl StderrQueue {
    pub fn start() -> io::Result<Self> {
        let (sender, messages) = mpsc::sync_channel(MAX_QUEUED_LINES);
        std::thread::Builder::new().spawn(move || {
            for message in messages {
                let _ = match message {
                    Message::Text(text) => io::stderr().write_all(text.as_bytes()),
                    Message::Flush(_done) => io::stdout().flush(),
                };
            }
        })?;
        Ok(Self(sender))
    }

    pub fn write(&self, text: String) {
        let _ = self.0.try_send(Message::Text(text));
    }

    /// Waits until the queued lines and stdout have been written, but not for long.
    pub fn flush(&self) {
        let (done, is_done) = mpsc::channel();
        drop(self.0.try_send(Message::Flush(done)));
        let _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }
}

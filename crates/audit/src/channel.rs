//! The channel from a task's gates (the policy checks in front of WASI calls) to its audit
//! recorder. It consists of a pipe, with one JSON event per line, and the task's [`SharedState`].
//!
//! A guest that has escaped from Wasm can write anything to the channel. It can therefore add
//! records to its own log, as it could by making calls. It cannot change an existing record, or
//! make an event look as if it came from the kernel.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;

use crate::{Event, Layer, Op, SharedState};

/// The pipe has space for a burst of a few thousand events. It uses memory only for unread events.
const PIPE_CAPACITY: usize = 1 << 20;
/// Long enough for an event that contains two paths three times each, with every byte escaped.
const MAX_LINE_LENGTH: usize = 192 << 10;

/// The recorder's end of the channel.
#[derive(Debug)]
pub struct EventReceiver {
    pipe: PipeReader,
    state: SharedState,
    partial_line: Vec<u8>,
}

/// The descriptors that make up the gates' end of the channel.
#[derive(Debug)]
pub struct EventSender {
    /// The write end of the event pipe.
    pub pipe: OwnedFd,
    /// The memfd of the task's shared state, to be passed to [`SharedState::map`].
    pub board: OwnedFd,
}

impl EventReceiver {
    /// Creates both ends of a channel.
    ///
    /// If `blocking` is set, a gate waits when the pipe is full, so no event is lost. Otherwise a
    /// gate never waits, and events that do not fit are counted as dropped.
    pub fn open(blocking: bool) -> io::Result<(Self, EventSender)> {
        let (reader, writer) = io::pipe()?;
        // The kernel may refuse this size to a user other than root, who then loses events sooner.
        let _ = rustix::pipe::fcntl_setpipe_size(&reader, PIPE_CAPACITY);
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        if !blocking {
            rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        }
        let memory = SharedState::allocate()?;
        let receiver =
            Self { pipe: reader, state: SharedState::map(&memory)?, partial_line: Vec::new() };
        Ok((receiver, EventSender { pipe: writer.into(), board: memory }))
    }

    /// The task's shared flags and counters.
    pub fn shared_state(&self) -> &SharedState {
        &self.state
    }

    /// Reads one chunk from the pipe without blocking, and calls `on_event` for each event that is
    /// now complete. Returns whether any bytes were read.
    pub fn read(&mut self, mut on_event: impl FnMut(Event)) -> bool {
        let mut chunk = [0; 16 << 10];
        let length = self.pipe.read(&mut chunk).unwrap_or(0);
        let mut lost = self.state.take_dropped(false);
        for part in chunk[..length].split_inclusive(|byte| *byte == b'\n') {
            if self.partial_line.len() <= MAX_LINE_LENGTH {
                self.partial_line.extend(part);
            }
            if !part.ends_with(b"\n") {
                continue;
            }
            match parse_event(&std::mem::take(&mut self.partial_line)) {
                Some(event) => on_event(event),
                None => lost = lost.saturating_add(1),
            }
        }
        if lost > 0 {
            on_event(drop_event(lost));
        }
        length > 0
    }

    /// Calls `on_event` for all remaining events. Call this after the task has ended.
    pub fn finish(mut self, mut on_event: impl FnMut(Event)) {
        // Read no more than the pipe's capacity, in case some process is still writing.
        let _ = (0..=PIPE_CAPACITY >> 14).all(|_| self.read(&mut on_event));
        match self.state.take_dropped(true).saturating_add((!self.partial_line.is_empty()).into()) {
            0 => {}
            lost => on_event(drop_event(lost)),
        }
    }
}

fn drop_event(count: u64) -> Event {
    Event { layer: Some(Layer::Gate), ..Event::dropped(count) }
}

/// Parses one untrusted line. The event is always attributed to the gate, and cannot be a start
/// event or carry the fields of one.
fn parse_event(line: &[u8]) -> Option<Event> {
    let event: Event = serde_json::from_slice(line).ok()?;
    let is_invalid = matches!(event.op, Op::Start | Op::Unknown) || event.count == 0;
    let (layer, secrets, programs) = (Some(Layer::Gate), Vec::new(), Vec::new());
    (!is_invalid).then_some(Event {
        layer,
        mode: None,
        service: None,
        pod_uid: None,
        secrets,
        programs,
        ..event
    })
}

impl AsFd for EventReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

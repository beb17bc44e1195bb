//! The way from a task's gates to its recorder: a pipe with an event on each line, and the board.
//!
//! A guest that has escaped can write anything here. It can add to its own log, as it could by
//! making calls, but it can neither change a record nor pass for the kernel.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;

use crate::{Board, Event, Layer, Op};

/// Room for a burst of some thousand events. It takes memory only while they are in it.
const CAPACITY: usize = 1 << 20;
/// Two paths, three times each, with every byte escaped.
const LONGEST_LINE: usize = 192 << 10;

/// The recorder's end.
#[derive(Debug)]
pub struct Inbox {
    pipe: PipeReader,
    board: Board,
    unfinished: Vec<u8>,
}

/// The gates' end.
#[derive(Debug)]
pub struct Outlet {
    /// Takes the events.
    pub pipe: OwnedFd,
    /// For [`Board::map`].
    pub board: OwnedFd,
}

impl Inbox {
    /// Both ends. If the gate `waits` for room, nothing is lost; if not, it is never held up.
    pub fn open(waits: bool) -> io::Result<(Self, Outlet)> {
        let (reader, writer) = io::pipe()?;
        // A user other than root may be refused that much, and then loses events sooner.
        let _ = rustix::pipe::fcntl_setpipe_size(&reader, CAPACITY);
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        if !waits {
            rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        }
        let memory = Board::allocate()?;
        let inbox = Self { pipe: reader, board: Board::map(&memory)?, unfinished: Vec::new() };
        Ok((inbox, Outlet { pipe: writer.into(), board: memory }))
    }

    /// The task's board.
    pub fn board(&self) -> &Board {
        &self.board
    }

    /// Passes on some of the events that have come, and returns whether there were any bytes.
    pub fn read(&mut self, mut each: impl FnMut(Event)) -> bool {
        let mut chunk = [0; 16 << 10];
        let length = self.pipe.read(&mut chunk).unwrap_or(0);
        let mut lost = self.board.take_dropped(false);
        for part in chunk[..length].split_inclusive(|byte| *byte == b'\n') {
            if self.unfinished.len() <= LONGEST_LINE {
                self.unfinished.extend(part);
            }
            if !part.ends_with(b"\n") {
                continue;
            }
            match parse(&std::mem::take(&mut self.unfinished)) {
                Some(event) => each(event),
                None => lost = lost.saturating_add(1),
            }
        }
        if lost > 0 {
            each(dropped(lost));
        }
        length > 0
    }

    /// Passes on all that is left once the task has ended.
    pub fn finish(mut self, mut each: impl FnMut(Event)) {
        // No more than the pipe holds, in case something still writes.
        let _ = (0..=CAPACITY >> 14).all(|_| self.read(&mut each));
        match self.board.take_dropped(true).saturating_add((!self.unfinished.is_empty()).into()) {
            0 => {}
            lost => each(dropped(lost)),
        }
    }
}

fn dropped(count: u64) -> Event {
    Event { layer: Some(Layer::Gate), ..Event::dropped(count) }
}

fn parse(line: &[u8]) -> Option<Event> {
    let event: Event = serde_json::from_slice(line).ok()?;
    let is_ours = matches!(event.op, Op::Start | Op::Unknown) || event.count == 0;
    let (layer, secrets, programs) = (Some(Layer::Gate), Vec::new(), Vec::new());
    (!is_ours).then_some(Event { layer, mode: None, secrets, programs, ..event })
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

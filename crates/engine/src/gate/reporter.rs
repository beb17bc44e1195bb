//! Sends events to the recorder, and tells the user of each distinct denial.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use wasmlsm_audit::{Board, Event, Teller};
use wasmlsm_policy::{LogMode, Policy};

/// This many repeats are sent as they come, and then one for each `PACE`, with the count of the rest.
const BURST: u32 = 256;
const PACE: Duration = Duration::from_millis(10);
/// How many bytes of distinct events are remembered. They are the task's to pay for.
const MEMORY: usize = 2 << 20;
/// How many lines of a backtrace are shown.
const BACKTRACE: usize = 42;

/// Writes `wasmlsm: …` lines to the task's stderr, and events to its recorder.
#[derive(Debug)]
pub struct Reporter {
    to_stderr: bool,
    recorder: Option<File>,
    board: Board,
    hasher: RandomState,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    teller: Teller,
    /// Each with the count of its repeats that have not been sent.
    seen: HashMap<u64, Event>,
    remembered: usize,
    /// When the repeats sent so far will have been paid for.
    paid_at: Instant,
    /// Whether the pipe took only the start of the last line.
    is_torn: bool,
}

fn tell_failure(what: &str, error: &wasmtime::Error) {
    let backtrace = error
        .downcast_ref::<wasmtime::WasmBacktrace>()
        .map(ToString::to_string)
        .unwrap_or_default();
    let backtrace: String =
        backtrace.lines().take(BACKTRACE).flat_map(|line| [line, "\n"]).collect();
    let _ = io::stderr()
        .write_all(format!("wasmlsm: {what}: {}\n{backtrace}", error.root_cause()).as_bytes());
}

impl Reporter {
    /// Reports as `policy` asks. `recorder` is the pipe of an [`Outlet`](wasmlsm_audit::Outlet).
    pub fn new(policy: &Policy, recorder: Option<File>) -> Self {
        let (teller, seen, paid_at) = (Teller::new(policy), HashMap::new(), Instant::now());
        let state = Mutex::new(State { teller, seen, remembered: 0, paid_at, is_torn: false });
        let to_stderr = policy.log == LogMode::Stderr;
        Self { to_stderr, recorder, board: Board::default(), hasher: RandomState::new(), state }
    }

    /// With the board that the task's other processes and its recorder have.
    pub fn sharing(self, board: Board) -> Self {
        Self { board, ..self }
    }

    pub(super) fn board(&self) -> &Board {
        &self.board
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports an event. It is made only the first time that its `key` comes.
    pub(super) fn report(&self, key: impl Hash, make: impl FnOnce() -> Event) {
        let hash = self.hasher.hash_one(key);
        let state = &mut *self.state();
        let event = match state.seen.get_mut(&hash) {
            Some(seen) => {
                let now = Instant::now();
                if state.paid_at >= now + PACE * BURST {
                    seen.count += 1;
                    return self.board.hold_back();
                }
                state.paid_at = state.paid_at.max(now) + PACE;
                self.board.release(seen.count);
                Event { count: std::mem::take(&mut seen.count) + 1, ..seen.clone() }
            }
            None => {
                if state.remembered > MEMORY {
                    self.send_held_back(state);
                }
                let event = make();
                state.remembered += event.size();
                state.seen.insert(hash, Event { count: 0, ..event.clone() });
                event
            }
        };
        state.teller.tell(&event, |line| self.say(line));
        self.send(&event, &mut state.is_torn);
    }

    /// The same for one that has been made.
    pub(super) fn report_whole(&self, event: Event) {
        self.report(&event, || event.clone());
    }

    fn send_held_back(&self, state: &mut State) {
        for (_, event) in state.seen.drain().filter(|(_, event)| event.count > 0) {
            self.board.release(event.count);
            self.send(&event, &mut state.is_torn);
        }
        state.remembered = 0;
    }

    fn send(&self, event: &Event, is_torn: &mut bool) {
        let Some(mut recorder) = self.recorder.as_ref() else { return };
        let end_of_last = if *is_torn { "\n" } else { "" };
        let line = format!("{end_of_last}{}\n", serde_json::to_string(event).unwrap_or_default());
        match recorder.write(line.as_bytes()) {
            // The recorder counts a torn line as dropped.
            Ok(length) => *is_torn = length < line.len(),
            Err(_) => self.board.count_dropped(event.count),
        }
    }

    /// Sends the last counts, and says how many denials were left out, if any were.
    pub(crate) fn finish(&self) {
        let state = &mut *self.state();
        self.send_held_back(state);
        state.teller.finish(|line| self.say(line));
    }

    /// Tells of a trap. That is the guest's own failure, so it goes to stderr whatever `log` says.
    pub(crate) fn trap(&self, error: &wasmtime::Error) {
        tell_failure("the guest stopped", error);
    }

    /// The same for one request. Clients decide how often that happens, so it is paced too.
    pub(crate) fn request_failed(&self, error: &wasmtime::Error) {
        if self.state().teller.may_speak() {
            tell_failure("a request failed", error);
        }
    }

    /// A reader that has gone away is no reason to stop the guest.
    fn say(&self, line: &str) {
        if self.to_stderr {
            let _ = io::stderr().write_all(format!("wasmlsm: {line}\n").as_bytes());
        }
    }
}

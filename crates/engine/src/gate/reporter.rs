//! Sends the gate's events to the audit recorder, and prints each distinct denial on the task's
//! stderr.
//!
//! An event travels as one line of JSON on a pipe. A guest can repeat a call millions of times, so
//! repeats are rate-limited and sent as counts.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use wasmlsm_audit::{DenialLogger, Event, SharedState};
use wasmlsm_policy::{LogMode, Policy, printable};

use super::stderr_queue::StderrQueue;

/// This many repeats may be sent at once. After that, one is sent per `REPEAT_INTERVAL`, and it
/// carries the count of those that were deferred.
const REPEAT_BURST: u32 = 256;
const REPEAT_INTERVAL: Duration = Duration::from_millis(10);
/// The most bytes of distinct events that are remembered. This memory counts against the task's
/// limit.
const MAX_REMEMBERED_BYTES: usize = 2 << 20;
/// The most lines of a backtrace that are printed.
const MAX_BACKTRACE_LINES: usize = 42;

/// Writes `wasmlsm: …` lines to the task's stderr, and events to its audit recorder.
#[derive(Debug, Clone)]
pub struct Reporter {
    /// The component that each event and line is about, in an application.
    component: Option<String>,
    to_stderr: bool,
    /// The write end of the pipe to the audit recorder.
    recorder: Option<Arc<File>>,
    shared_state: Arc<SharedState>,
    hasher: RandomState,
    state: Arc<Mutex<State>>,
    /// Set in an HTTP server, which must not wait for stderr.
    stderr_queue: Arc<OnceLock<StderrQueue>>,
}

#[derive(Debug)]
struct State {
    /// Deduplicates and rate-limits the lines on stderr.
    denial_logger: DenialLogger,
    /// Rate-limits the lines about TLS separately, so that a peer cannot keep denials off stderr.
    tls_logger: DenialLogger,
    /// The events reported so far, by the hash of their key. Each `count` is the number of repeats
    /// that have not been sent yet.
    seen: HashMap<u64, Event>,
    remembered_bytes: usize,
    /// The rate limiter's clock. Each repeat that is sent moves it `REPEAT_INTERVAL` further ahead,
    /// and repeats are deferred while it is a whole burst ahead of the present.
    rate_limit_clock: Instant,
    /// Whether the pipe accepted only part of the last line, so that the next write must end that
    /// line first.
    has_partial_line: bool,
}

fn describe_failure(summary: &str, error: &wasmtime::Error) -> String {
    let backtrace = error
        .downcast_ref::<wasmtime::WasmBacktrace>()
        .map(ToString::to_string)
        .unwrap_or_default();
    let backtrace: String =
        backtrace.lines().take(MAX_BACKTRACE_LINES).flat_map(|line| [line, "\n"]).collect();
    let remedy = match error.downcast_ref() {
        Some(wasmtime::Trap::StackOverflow) => "; raise `wasm-stack` if its recursion has an end",
        _ => "",
    };
    format!("wasmlsm: {summary}: {}{remedy}\n{backtrace}", error.root_cause())
}

impl Reporter {
    /// Creates a reporter that follows the `log` setting of `policy`. `recorder` is the write end
    /// of the audit recorder's event pipe.
    pub fn new(policy: &Policy, recorder: Option<File>) -> Self {
        let (denial_logger, seen, rate_limit_clock) =
            (DenialLogger::new(policy), HashMap::new(), Instant::now());
        let state = Mutex::new(State {
            denial_logger,
            tls_logger: DenialLogger::for_node(policy),
            seen,
            remembered_bytes: 0,
            rate_limit_clock,
            has_partial_line: false,
        });
        let to_stderr = policy.log == LogMode::Stderr;
        Self {
            component: None,
            to_stderr,
            recorder: recorder.map(Arc::new),
            shared_state: Arc::default(),
            hasher: RandomState::new(),
            state: Arc::new(state),
            stderr_queue: Arc::default(),
        }
    }

    /// Uses the memory page that the task's other processes and its audit recorder share, in place
    /// of a private one. The page has the taint and tracing flags and the counts of lost events.
    pub fn with_shared_state(self, shared_state: SharedState) -> Self {
        Self { shared_state: Arc::new(shared_state), ..self }
    }

    /// A reporter that names the component `name`, and shares its rate limits with this one.
    pub(super) fn for_component(&self, name: &str) -> Self {
        Self { component: Some(name.into()), ..self.clone() }
    }

    pub(crate) fn component(&self) -> Option<&str> {
        self.component.as_deref()
    }

    /// From now on, a full stderr drops lines and blocks no caller. This starts a thread.
    pub(crate) fn print_in_background(&self) -> io::Result<()> {
        StderrQueue::start().map(|queue| drop(self.stderr_queue.set(queue)))
    }

    pub(super) fn shared_state(&self) -> &SharedState {
        &self.shared_state
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports an event. Calls with the same `key` are repeats of one event, so `build_event` runs
    /// only for the first of them.
    pub(super) fn report(&self, key: impl Hash, build_event: impl FnOnce() -> Event) {
        let hash = self.hasher.hash_one((key, &self.component));
        let state = &mut *self.state();
        let event = match state.seen.get_mut(&hash) {
            Some(seen) => {
                let now = Instant::now();
                if state.rate_limit_clock >= now + REPEAT_INTERVAL * REPEAT_BURST {
                    seen.count += 1;
                    return self.shared_state.add_deferred();
                }
                state.rate_limit_clock = state.rate_limit_clock.max(now) + REPEAT_INTERVAL;
                self.shared_state.subtract_deferred(seen.count);
                Event { count: std::mem::take(&mut seen.count) + 1, ..seen.clone() }
            }
            None => {
                if state.remembered_bytes > MAX_REMEMBERED_BYTES {
                    self.flush_deferred(state);
                }
                let event = Event { component: self.component.clone(), ..build_event() };
                state.remembered_bytes += event.size();
                state.seen.insert(hash, Event { count: 0, ..event.clone() });
                event
            }
        };
        state.denial_logger.log(&event, |line| self.print(line));
        self.send(&event, &mut state.has_partial_line);
    }

    /// Reports an event that has already been built. The event is its own key.
    pub(super) fn report_event(&self, event: Event) {
        self.report(&event, || event.clone());
    }

    /// Sends the counts of all deferred repeats, and forgets the events seen so far.
    fn flush_deferred(&self, state: &mut State) {
        for (_, event) in state.seen.drain().filter(|(_, event)| event.count > 0) {
            self.shared_state.subtract_deferred(event.count);
            self.send(&event, &mut state.has_partial_line);
        }
        state.remembered_bytes = 0;
    }

    fn send(&self, event: &Event, has_partial_line: &mut bool) {
        let Some(mut recorder) = self.recorder.as_deref() else { return };
        let terminator = if *has_partial_line { "\n" } else { "" };
        let line = format!("{terminator}{}\n", serde_json::to_string(event).unwrap_or_default());
        match recorder.write(line.as_bytes()) {
            // The audit recorder counts a partial line as a dropped event.
            Ok(length) => *has_partial_line = length < line.len(),
            Err(_) => self.shared_state.count_dropped(event.count),
        }
    }

    /// Sends the remaining counts, and prints how many denials the rate limit kept off stderr. Call
    /// this when the guest has exited.
    pub(crate) fn finish(&self) {
        let state = &mut *self.state();
        self.flush_deferred(state);
        state.denial_logger.finish(|line| self.print(line));
        if let Some(queue) = self.stderr_queue.get() {
            queue.flush();
        }
    }

    /// Prints a trap. A trap is the guest's own failure and not a denial, so it goes to stderr
    /// whatever the `log` setting is.
    pub(crate) fn report_trap(&self, error: &wasmtime::Error) {
        self.write(describe_failure("the guest stopped", error));
    }

    /// Prints why an HTTP request failed. Clients control how often that happens, so these lines
    /// are rate-limited.
    pub(crate) fn report_failed_request(&self, error: &wasmtime::Error) {
        if self.state().denial_logger.try_reserve_line() {
            let summary = match self.component() {
                Some(name) => format!("a request to component `{}` failed", printable(name)),
                None => "a request failed".into(),
            };
            self.write(describe_failure(&summary, error));
        }
    }

    /// Prints why TLS failed for an outgoing request. That is not a denial, so it goes to stderr
    /// whatever the `log` setting is. These lines are rate-limited.
    pub(crate) fn report_tls_failure(&self, message: &str) {
        if self.state().tls_logger.try_reserve_line() {
            self.warn(message);
        }
    }

    /// Prints `line` if the policy logs to stderr.
    pub(super) fn print(&self, line: &str) {
        if self.to_stderr {
            self.warn(line);
        }
    }

    /// Prints `line` whatever the `log` setting is.
    pub(crate) fn warn(&self, line: &str) {
        self.write(format!("wasmlsm: {line}\n"));
    }

    /// Errors are ignored, because a closed stderr must not stop the guest.
    fn write(&self, text: String) {
        match self.stderr_queue.get() {
            Some(queue) => queue.write(text),
            None => drop(io::stderr().write_all(text.as_bytes())),
        }
    }
}

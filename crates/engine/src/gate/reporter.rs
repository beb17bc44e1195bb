//! Tells the user of each distinct denial, without letting a guest flood the logs.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use wasmlsm_policy::{LogMode, PREFIX, Policy, printable};

/// This many lines may come at once, and then one for each `PACE`.
const BURST: u32 = 100;
const PACE: Duration = Duration::from_millis(500);
/// After this many distinct denials the first may be told again.
const MEMORY: usize = 10_000;

/// Writes `wasmlsm: …` lines to the task's stderr and the node's log.
#[derive(Debug)]
pub struct Reporter {
    to_stderr: bool,
    node: Option<File>,
    hasher: RandomState,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    told: HashSet<u64>,
    /// When the lines told so far will have been paid for.
    paid_at: Instant,
    untold: u64,
    hint_due: bool,
}

impl State {
    fn may_speak(&mut self) -> bool {
        let now = Instant::now();
        let may = self.paid_at < now + PACE * BURST;
        if may {
            self.paid_at = self.paid_at.max(now) + PACE;
        }
        may
    }
}

fn tell_failure(what: &str, error: &wasmtime::Error) {
    let backtrace = error.downcast_ref::<wasmtime::WasmBacktrace>();
    let backtrace = backtrace.map(|frames| format!("{frames}\n")).unwrap_or_default();
    let _ = io::stderr()
        .write_all(format!("wasmlsm: {what}: {}\n{backtrace}", error.root_cause()).as_bytes());
}

impl Reporter {
    /// Reports as `policy` asks. `node` is a pipe to the shim that does not block.
    pub fn new(policy: &Policy, node: Option<File>) -> Self {
        let hint_due = !policy.annotated;
        let state = State { told: HashSet::new(), paid_at: Instant::now(), untold: 0, hint_due };
        let to_stderr = policy.log == LogMode::Stderr;
        Self { to_stderr, node, hasher: RandomState::new(), state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells of the denial of `what`, unless it has been told or too many have.
    pub(crate) fn denied(&self, what: &str, advice: &str) {
        let line = format!("denied {what}; {advice}");
        let hash = self.hasher.hash_one(&line);
        let mut state = self.state();
        if state.told.contains(&hash) {
            return;
        }
        if !state.may_speak() {
            state.untold += 1;
            return;
        }
        if state.told.len() == MEMORY {
            state.told.clear();
        }
        state.told.insert(hash);
        self.tell_untold(&mut state);
        self.write(&line);
        if std::mem::take(&mut state.hint_due) {
            self.write(&format!(
                "this task has no {PREFIX} annotation. If its pod has, containerd did not pass it on: \
                 add \"{PREFIX}*\" to `pod_annotations` of this runtime in containerd's configuration"
            ));
        }
    }

    /// Says how many denials were left out, if any were.
    pub(crate) fn finish(&self) {
        self.tell_untold(&mut self.state());
    }

    fn tell_untold(&self, state: &mut State) {
        match std::mem::take(&mut state.untold) {
            0 => {}
            count => self.write(&format!("{count} more denials came too fast to be shown")),
        }
    }

    /// Tells of a trap. That is the guest's own failure, so it goes to stderr whatever `log` says.
    pub(crate) fn trap(&self, error: &wasmtime::Error) {
        tell_failure("the guest stopped", error);
    }

    /// The same for one request. Clients decide how often that happens, so it is paced too.
    pub(crate) fn request_failed(&self, error: &wasmtime::Error) {
        if self.state().may_speak() {
            tell_failure("a request failed", error);
        }
    }

    /// A reader that has gone away or fallen behind is no reason to stop the guest.
    fn write(&self, line: &str) {
        let line = format!("wasmlsm: {}\n", printable(line));
        if self.to_stderr {
            let _ = io::stderr().write_all(line.as_bytes());
        }
        if let Some(mut node) = self.node.as_ref() {
            let _ = node.write_all(line.as_bytes());
        }
    }
}

//! Keeps instances for later requests under `http-reuse`, and stops doing so for a component whose
//! instances cannot handle a second request.
//!
//! Nothing in a component says whether it can be reused, so reuse is on trial until a used instance
//! has handled a request.

use std::sync::{Mutex, MutexGuard, PoisonError};

use wasmtime::component::Component;

/// The most instances that are kept for a later request. The components of an application divide
/// them among themselves, but each may keep `MIN_IDLE_INSTANCES`.
const MAX_IDLE_INSTANCES: usize = 32;
const MIN_IDLE_INSTANCES: usize = 2;
/// Reuse ends if this many requests that cannot be repeated fail during the trial.
const MAX_TRIAL_FAILURES: u32 = 3;
/// Text in the data of StarlingMonkey, the JavaScript engine that jco embeds.
const FETCH_EVENT_MARKER: &[u8] = b"FetchEvent#respondWith";

/// Which instance a request may get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt {
    /// The request can be repeated if a used instance fails it.
    Repeatable,
    /// The request has a body or may have effects, so it gets only this attempt.
    Only,
    /// A used instance has failed the request, which now needs a new one.
    Second,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    OnTrial { failures: u32 },
    Works,
    Fails,
}

/// An instance, and the number of requests that it has handled.
pub(super) struct Idle<T> {
    pub instance: T,
    pub served: u32,
}

pub(super) struct Reuse<T> {
    /// The number of requests that one instance handles before it is dropped.
    max_requests: u32,
    max_idle: usize,
    /// Whether reuse is expected to fail, so that only repeatable requests may try it.
    is_doubtful: bool,
    state: Mutex<State<T>>,
}

struct State<T> {
    verdict: Verdict,
    idle: Vec<Idle<T>>,
}

/// Whether `component` contains StarlingMonkey, which has a single `FetchEvent` for the life of an
/// instance. A handler that listens for `fetch` fails its second request, and one that exports
/// the WASI interface itself does not.
pub(super) fn has_fetch_event(component: &Component) -> bool {
    let (image, marker) = (component.image_range(), FETCH_EVENT_MARKER);
    let length = image.end.addr() - image.start.addr();
    // SAFETY: the image is mapped and readable for as long as `component` exists.
    !unsafe { libc::memmem(image.start.cast(), length, marker.as_ptr().cast(), marker.len()) }
        .is_null()
}

/// The most idle instances that each of a server's `components` keeps.
pub(super) fn max_idle(components: usize) -> usize {
    (MAX_IDLE_INSTANCES / components.max(1)).max(MIN_IDLE_INSTANCES)
}

impl<T> Reuse<T> {
    pub fn new(max_requests: u32, max_idle: usize, is_doubtful: bool) -> Self {
        let state = State { verdict: Verdict::OnTrial { failures: 0 }, idle: Vec::new() };
        Self { max_requests, max_idle, is_doubtful, state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_on_trial(&self) -> bool {
        self.max_requests > 1 && matches!(self.state().verdict, Verdict::OnTrial { .. })
    }

    /// Takes an instance for `attempt`, and says whether using it is a trial.
    pub fn take(&self, attempt: Attempt) -> Option<(Idle<T>, bool)> {
        let mut state = self.state();
        let works = state.verdict == Verdict::Works;
        let accepts_used = match attempt {
            Attempt::Repeatable => true,
            Attempt::Only => works || !self.is_doubtful,
            Attempt::Second => false,
        };
        let idle = state.idle.pop_if(|idle| idle.served == 0 || accepts_used)?;
        let is_trial = idle.served > 0 && !works;
        Some((idle, is_trial))
    }

    /// Takes the instance that has been idle for the longest time.
    pub fn take_oldest(&self) -> Option<Idle<T>> {
        let mut state = self.state();
        (!state.idle.is_empty()).then(|| state.idle.remove(0))
    }

    /// Keeps an instance that is new or has handled its last request, if it can be used again.
    pub fn put(&self, idle: Idle<T>) {
        let mut state = self.state();
        if idle.served > 1 && state.verdict != Verdict::Fails {
            state.verdict = Verdict::Works;
        }
        let max_idle = match state.verdict {
            Verdict::Fails => 0,
            Verdict::OnTrial { .. } if self.is_doubtful => 1,
            Verdict::OnTrial { .. } | Verdict::Works => self.max_idle,
        };
        if idle.served < self.max_requests && state.idle.len() < max_idle {
            state.idle.push(idle);
        }
    }

    /// Records that a used instance has failed during the trial. `new_instance_succeeded` says that
    /// the same request then worked in a new one. Returns whether this has ended reuse.
    pub fn record_failure(&self, new_instance_succeeded: bool) -> bool {
        let mut state = self.state();
        let Verdict::OnTrial { failures } = &mut state.verdict else { return false };
        *failures += 1;
        if !new_instance_succeeded && *failures < MAX_TRIAL_FAILURES {
            return false;
        }
        state.verdict = Verdict::Fails;
        state.idle.clear();
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_used_instance(is_doubtful: bool) -> Reuse<()> {
        let reuse = Reuse::new(9, max_idle(1), is_doubtful);
        reuse.put(Idle { instance: (), served: 1 });
        reuse
    }

    #[test]
    fn a_request_that_cannot_be_repeated_gets_a_doubtful_instance_only_after_the_trial() {
        assert!(with_used_instance(false).take(Attempt::Only).is_some());
        let reuse = with_used_instance(true);
        assert!(reuse.take(Attempt::Only).is_none() && reuse.take(Attempt::Second).is_none());
        assert!(matches!(reuse.take(Attempt::Repeatable), Some((_, true))));
        reuse.put(Idle { instance: (), served: 2 });
        assert!(matches!(reuse.take(Attempt::Only), Some((_, false))));
        assert!(!reuse.record_failure(true));
    }

    #[test]
    fn reuse_ends_at_once_if_a_new_instance_succeeds_and_otherwise_at_the_third_failure() {
        assert!(with_used_instance(false).record_failure(true));
        let reuse = with_used_instance(false);
        assert_eq!([(); 4].map(|()| reuse.record_failure(false)), [false, false, true, false]);
        reuse.put(Idle { instance: (), served: 1 });
        assert!(reuse.take(Attempt::Repeatable).is_none());
    }
}

//! Spares a loop the walk of its stack, which costs more than a file call.
//!
//! It is only for the function that a record names. A rule is always judged by the stack itself.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Mutex, PoisonError};

/// After this many calls alike, only one in `SAMPLE` is looked at.
const SETTLED: u32 = 256;
const SAMPLE: u32 = 16;
const MOST: usize = 4096;

type Caller = Option<Arc<str>>;

/// Who has made each call, and how often in a row. Once another has, every call is looked at.
#[derive(Debug, Default)]
pub(crate) struct Habits {
    hasher: RandomState,
    seen: Mutex<HashMap<u64, (Caller, Option<u32>)>>,
}

impl Habits {
    /// The caller of `call`, as `find` gives it or has long given it at this depth of the stack.
    pub fn caller(&self, call: impl Hash, find: impl FnOnce() -> Caller) -> Caller {
        // The host runs on the guest's stack.
        let depth = (&raw const call).addr();
        let key = self.hasher.hash_one((&call, depth));
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        if seen.len() == MOST {
            seen.clear();
        }
        let Some((caller, streak)) = seen.get_mut(&key) else {
            return seen.entry(key).or_insert((find(), Some(1))).0.clone();
        };
        *streak = streak.map(|count| count.wrapping_add(1));
        if streak.is_none_or(|count| count < SETTLED || count % SAMPLE == 0) {
            let found = find();
            streak.take_if(|_| found != *caller);
            *caller = found;
        }
        caller.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often the stack is walked for 2,000 calls, and how many get the wrong caller.
    fn tally(caller_of: impl Fn(u32) -> &'static str) -> (u32, u32) {
        let (habits, mut walks, mut wrong) = (Habits::default(), 0, 0);
        for index in 0..2000 {
            let named = habits.caller("open", || {
                walks += 1;
                Some(caller_of(index).into())
            });
            wrong += u32::from(named.as_deref() != Some(caller_of(index)));
        }
        (walks, wrong)
    }

    #[test]
    fn only_a_long_habit_of_one_caller_is_trusted() {
        assert_eq!(tally(|_| "a"), (365, 0));
        assert_eq!(tally(|index| if index % 200 == 199 { "b" } else { "a" }), (2000, 0));
        assert!(tally(|index| if index < 1000 { "a" } else { "b" }).1 < SAMPLE);
    }
}

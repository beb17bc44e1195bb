//! Caches which function makes a repeated call, because walking the guest's stack costs more than
//! the file call itself.
//!
//! The cache affects only the function name in an audit event. A function rule is always checked
//! against the real stack.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Mutex, PoisonError};

/// Once the same function has made a call this many times in a row, the stack is walked for only
/// one call in every `SAMPLE_INTERVAL`.
const STABLE_STREAK: u32 = 256;
const SAMPLE_INTERVAL: u32 = 16;
const MAX_ENTRIES: usize = 4096;

type Caller = Option<Arc<str>>;

/// The last caller of each distinct call, with the number of times that it has made the call in a
/// row. The count becomes `None` once a second function makes the same call, and the stack is then
/// walked every time.
#[derive(Debug, Default)]
pub(crate) struct CallerCache {
    hasher: RandomState,
    seen: Mutex<HashMap<u64, (Caller, Option<u32>)>>,
}

impl CallerCache {
    /// Returns the function that is making `call`. This uses `walk_stack`, unless one function has
    /// consistently made the same call at this stack depth.
    pub fn caller(&self, call: impl Hash, walk_stack: impl FnOnce() -> Caller) -> Caller {
        // Host functions run on the guest's stack, so the address of a local variable measures the
        // depth of the call.
        let depth = (&raw const call).addr();
        let key = self.hasher.hash_one((&call, depth));
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        if seen.len() == MAX_ENTRIES {
            seen.clear();
        }
        let Some((caller, streak)) = seen.get_mut(&key) else {
            return seen.entry(key).or_insert((walk_stack(), Some(1))).0.clone();
        };
        *streak = streak.map(|count| count.wrapping_add(1));
        if streak.is_none_or(|count| count < STABLE_STREAK || count % SAMPLE_INTERVAL == 0) {
            let found = walk_stack();
            streak.take_if(|_| found != *caller);
            *caller = found;
        }
        caller.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes 2,000 calls, and returns the number of stack walks and the number of wrong answers.
    fn count_walks_and_errors(caller_of: impl Fn(u32) -> &'static str) -> (u32, u32) {
        let (cache, mut walks, mut wrong) = (CallerCache::default(), 0, 0);
        for index in 0..2000 {
            let named = cache.caller("open", || {
                walks += 1;
                Some(caller_of(index).into())
            });
            wrong += u32::from(named.as_deref() != Some(caller_of(index)));
        }
        (walks, wrong)
    }

    #[test]
    fn the_stack_walk_is_skipped_only_after_many_calls_from_one_function() {
        assert_eq!(count_walks_and_errors(|_| "a"), (365, 0));
        assert_eq!(
            count_walks_and_errors(|index| if index % 200 == 199 { "b" } else { "a" }),
            (2000, 0)
        );
        assert!(
            count_walks_and_errors(|index| if index < 1000 { "a" } else { "b" }).1
                < SAMPLE_INTERVAL
        );
    }
}

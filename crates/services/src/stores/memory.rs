//! The stores in the memory of the guest's process.

use std::collections::{BTreeMap, HashMap};

use crate::protocol::{Failure, MAX_VALUES_SIZE, Operation, Outcome, Reply, digest};

/// The most bytes in all stores of one process together.
pub const MAX_SIZE: usize = 64 << 20;
/// What an entry costs besides its key and its value: its place in the tree, and two allocations.
const ENTRY_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Memory {
    /// The entries of each store, by the store's number.
    stores: HashMap<usize, BTreeMap<String, Vec<u8>>>,
    size: usize,
}

pub fn entry_size(key: &str, value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD
}

impl Memory {
    pub fn execute(&mut self, store: usize, operation: Operation) -> Outcome {
        let entries = self.stores.entry(store).or_default();
        match operation {
            Operation::Get(keys) => {
                let values = Vec::from_iter(keys.iter().map(|key| entries.get(key)));
                if values.iter().flatten().map(|value| value.len()).sum::<usize>() > MAX_VALUES_SIZE
                {
                    return Err(Failure::TooLarge);
                }
                Ok(Reply::Values(values.into_iter().map(Option::<&_>::cloned).collect()))
            }
            Operation::Exists(key) => Ok(Reply::Bool(entries.contains_key(&key))),
            Operation::Set(new) => self.set(store, new).map(|()| Reply::Done),
            Operation::Delete(keys) => {
                for key in keys {
                    self.size -= entries.remove(&key).map_or(0, |old| entry_size(&key, &old));
                }
                Ok(Reply::Done)
            }
            Operation::Keys(0) => Ok(Reply::Keys(entries.keys().cloned().collect(), None)),
            Operation::Keys(_) => Err(Failure::InvalidCursor),
            Operation::Increment(key, delta) => {
                // A counter is decimal text, as it is in Redis.
                let parse = |value: &Vec<u8>| str::from_utf8(value).ok()?.parse::<i64>().ok();
                let old = entries.get(&key).map_or(Some(0), parse);
                let sum = old.and_then(|old| old.checked_add(delta)).ok_or(Failure::NotANumber)?;
                self.set(store, vec![(key, sum.to_string().into())]).map(|()| Reply::Number(sum))
            }
            Operation::Swap { key, expected, value } => {
                if entries.get(&key).map(|value| digest(value)) != expected {
                    return Ok(Reply::Bool(false));
                }
                self.set(store, vec![(key, value)]).map(|()| Reply::Bool(true))
            }
        }
    }

    /// Sets all of `new`, or none of it if it does not fit.
    fn set(&mut self, store: usize, new: Vec<(String, Vec<u8>)>) -> Result<(), Failure> {
        let (entries, new) = (self.stores.entry(store).or_default(), BTreeMap::from_iter(new));
        let mut size = self.size;
        for (key, value) in &new {
            size += entry_size(key, value);
            size -= entries.get(key).map_or(0, |old| entry_size(key, old));
        }
        if size > MAX_SIZE {
            return Err(Failure::Full);
        }
        entries.extend(new);
        self.size = size;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(entries: &[(&str, usize)]) -> Operation {
        Operation::Set(entries.iter().map(|(key, size)| ((*key).into(), vec![0; *size])).collect())
    }

    #[test]
    fn the_stores_share_one_limit_and_a_batch_that_does_not_fit_changes_nothing() {
        let (mut memory, half) = (Memory::default(), MAX_SIZE / 2 - entry_size("a", &[]));
        assert_eq!(memory.execute(0, set(&[("a", half)])), Ok(Reply::Done));
        assert_eq!(memory.execute(1, set(&[("a", half), ("b", 0)])), Err(Failure::Full));
        assert_eq!(memory.execute(1, Operation::Keys(0)), Ok(Reply::Keys(Vec::new(), None)));
        assert_eq!(memory.execute(1, set(&[("a", half), ("a", half)])), Ok(Reply::Done));
        assert_eq!(memory.execute(1, set(&[("a", half)])), Ok(Reply::Done));
        assert_eq!(memory.execute(1, Operation::Increment("n".into(), 1)), Err(Failure::Full));

        assert_eq!(memory.execute(0, Operation::Delete(vec!["a".into(); 2])), Ok(Reply::Done));
        assert_eq!(memory.execute(1, set(&[("b", half)])), Ok(Reply::Done));
        assert_eq!(memory.size, MAX_SIZE);
    }

    #[test]
    fn one_key_asked_for_many_times_counts_each_time() {
        let mut memory = Memory::default();
        memory.execute(0, set(&[("a", MAX_VALUES_SIZE / 2)])).unwrap();
        assert!(memory.execute(0, Operation::Get(vec!["a".into(); 2])).is_ok());
        assert_eq!(memory.execute(0, Operation::Get(vec!["a".into(); 3])), Err(Failure::TooLarge));
    }

    #[test]
    fn a_counter_does_not_overflow() {
        let mut memory = Memory::default();
        let mut add = |delta| memory.execute(0, Operation::Increment("n".into(), delta));
        assert_eq!(add(i64::MAX), Ok(Reply::Number(i64::MAX)));
        assert_eq!(add(1), Err(Failure::NotANumber));
        assert_eq!(add(-1), Ok(Reply::Number(i64::MAX - 1)));
    }
}

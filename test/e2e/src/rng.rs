//! Reproducible random choices, for tests whose next step depends on the result of the last one.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// A random number generator that makes the same choices for the same seed. `WASMLSM_TEST_SEED` is
/// mixed into every seed, to explore other sequences.
pub struct SeededRng(TestRng);

impl SeededRng {
    /// Creates the generator for `seed`.
    pub fn new(seed: u64) -> Self {
        let seed_offset =
            std::env::var("WASMLSM_TEST_SEED").map_or(0, |value| value.parse().expect("a number"));
        Self(TestRng::from_seed(
            RngAlgorithm::ChaCha,
            &[seed, seed_offset, 0, 0].map(u64::to_le_bytes).concat(),
        ))
    }

    /// Returns a number in `0..limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    /// Returns a random element of `items`.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }
}

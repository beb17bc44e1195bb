//! Seeded choices, for tests whose next step depends on what the last one did.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// The same seed gives the same choices. `WASMLSM_TEST_SEED` shifts every seed.
pub struct Dice(TestRng);

impl Dice {
    /// The choices of `seed`.
    pub fn new(seed: u64) -> Self {
        let shift =
            std::env::var("WASMLSM_TEST_SEED").map_or(0, |own| own.parse().expect("a number"));
        Self(TestRng::from_seed(
            RngAlgorithm::ChaCha,
            &[seed, shift, 0, 0].map(u64::to_le_bytes).concat(),
        ))
    }

    /// A number from 0 to one less than `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    /// One of `items`.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }
}

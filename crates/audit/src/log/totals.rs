//! The contents of `totals.json`, from which `wasmlsm metrics` reads a run's counts.

use serde::{Deserialize, Serialize};

use crate::{Identity, Layer, Op, Verdict};

/// The counts of all events of one run, including those whose records rotation has removed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    /// The task that the counts belong to.
    pub identity: Identity,
    /// The number of operations for each combination of operation, verdict and enforcement layer.
    pub counts: Vec<(Op, Verdict, Layer, u64)>,
    /// The number of events that were lost.
    pub dropped: u64,
}

//! The logs of a node, or of a user of `wasmlsm run`:
//!
//! ```text
//! DIR/v1/NANOSECONDS-TASK/0.jsonl       the first records of one run, which are always kept
//! DIR/v1/NANOSECONDS-TASK/N.jsonl       the latest
//! DIR/v1/NANOSECONDS-TASK/totals.json   the counts of all of them, kept or not
//! ```
//!
//! A run has no folder until it has an event, and its writer holds a lock on that folder.

mod prune;
mod reader;
mod writer;

use std::path::{Path, PathBuf};

pub use reader::{Cursor, Entry, Run, runs};
use serde::{Deserialize, Serialize};
pub use writer::Writer;

use crate::{Identity, Layer, Op, Verdict};

const LAYOUT: &str = "v1";
const TOTALS: &str = "totals.json";

/// How often each thing has happened in one run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    /// Whose they are.
    pub identity: Identity,
    /// The operations that have a verdict.
    pub counts: Vec<(Op, Verdict, Layer, u64)>,
    /// The events that were lost.
    pub dropped: u64,
}

fn file(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number}.jsonl"))
}

/// The numbers of the files in `folder`, in order.
fn numbers(folder: &Path) -> Vec<u64> {
    let names = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut numbers: Vec<_> =
        names.filter_map(|name| name.to_str()?.strip_suffix(".jsonl")?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

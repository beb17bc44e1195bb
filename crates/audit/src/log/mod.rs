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

use std::fs::DirEntry;
use std::io;
use std::path::{Path, PathBuf};

pub use reader::{Cursor, Entry, Run, runs};
use serde::{Deserialize, Serialize};
pub use writer::Writer;

use crate::{Identity, Layer, Op, Verdict};

const LAYOUT: &str = "v1";
/// How many digits the time in the name of a run has.
const TIME_DIGITS: usize = 20;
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

/// The entries of `directory`. There are none if it has not been made yet, or has been pruned.
fn entries(directory: &Path) -> io::Result<Vec<DirEntry>> {
    unless_missing(directory.read_dir())?.into_iter().flatten().collect()
}

/// `None` if the file does not exist. Any other failure stays an error.
fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The numbers of the files in `folder`, in order.
fn numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let number = |entry: &DirEntry| {
        let number = entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok()?;
        // A name such as `01.jsonl` is not ours, and a reader would look for `1.jsonl` for ever.
        (file(folder, number) == entry.path()).then_some(number)
    };
    let mut numbers: Vec<_> = entries(folder)?.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

//! Writes, reads and prunes the audit logs of a node, or of a user of `wasmlsm run`.
//!
//! A run is one execution of a task. Each run has a directory of its own:
//!
//! ```text
//! DIR/v1/NANOSECONDS-TASK/0.jsonl       the run's first records, which rotation always keeps
//! DIR/v1/NANOSECONDS-TASK/N.jsonl       its latest records
//! DIR/v1/NANOSECONDS-TASK/totals.json   the counts of all its records, including removed ones
//! ```
//!
//! The directory is created at the run's first event. The writer keeps it locked, which is how
//! other processes know that the run has not ended.

mod layout;
mod prune;
mod reader;
mod totals;
mod writer;

pub use reader::{Cursor, Entry, Position, Run, runs};
pub use totals::Totals;
pub use writer::Writer;

//! The subcommands for file changes that are held for review: `wasmlsm reviews` (in [`list`]),
//! `diff`, `commit` and `discard`.
//!
//! A task in review mode writes to copy-on-write layers. The original directories change only when
//! the user commits.

mod cleanup;
pub mod commit;
pub mod diff;
pub mod discard;
pub mod list;
mod selection;

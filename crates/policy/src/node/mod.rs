//! The node's configuration: the defaults and limits that its operator sets for every task.

mod config;
mod parse;

pub use config::{CompileBudget, Config, Storage};
pub use parse::parse_size;

#[allow(deprecated)]
pub use crate::deprecated::{Compile, bytes};

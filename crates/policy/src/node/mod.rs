//! The node's configuration: the defaults and limits that its operator sets for every task.

mod config;
mod parse;

pub use config::{CompileBudget, Config, Storage};

#[allow(deprecated)]
pub use crate::deprecated::{Compile, bytes};
pub use crate::quantity::parse_size;

//! The node's configuration: the defaults and limits that its operator sets for every task.

mod config;
mod constraints;
mod origins;
mod parse;

pub use config::{CompileBudget, Config, Storage};
pub use constraints::NamespaceConstraints;

#[allow(deprecated)]
pub use crate::deprecated::{Compile, bytes};
pub use crate::quantity::parse_size;

//! The rule grammar: file, network, device and IPC rules.
//!
//! Every rule prints as text that parses back to the same rule.

mod dev;
mod file;
mod host;
mod ipc;
mod net;
mod syntax;

pub use dev::{DevAccess, DevKind, DevNumbers, DevRule, DevTarget};
pub use file::{FileRule, Flag, RulePath};
pub use host::HostName;
pub use ipc::{IpcKind, IpcRule};
pub use net::{Action, Address, NetRule, Protocol};
pub(crate) use syntax::is_policy_name;
pub use syntax::{Rule, SpannedText, parse_list};

#[allow(deprecated)]
pub use crate::deprecated::{Fault, Text};
pub use crate::diagnostic::ParseError;

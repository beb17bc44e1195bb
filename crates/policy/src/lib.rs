//! What a workload may do: the rule grammar, policy documents, the verdict for an operation, and
//! the [`Plan`] that says how one node enforces a policy.
//!
//! Nothing here touches the kernel, so the shim and every `wasmlsm` command share it.

#![forbid(unsafe_code)]

mod annotations;
mod capability;
mod ceiling;
pub mod convert;
mod deny_pattern;
mod diagnostic;
pub mod document;
pub mod edit;
pub mod evaluator;
mod files;
mod library;
pub mod limits;
mod narrowing;
mod network;
pub mod node;
mod operation;
pub mod path;
mod plan;
mod policy;
mod rights;
pub mod rule;
mod trial;
mod watched;

pub use annotations::{CONTAINER_NAME, POD_NAMESPACE, PREFIX, Request};
pub use capability::Capabilities;
pub use ceiling::Ceiling;
pub use deny_pattern::DenyPattern;
pub use diagnostic::{Diagnostic, Diagnostics, printable, quoted, suggest};
pub use files::{FileAccess, FileVerdict, Holds, Preopen, When};
pub use library::{BuiltIn, Library};
pub use network::{NetAccess, NetOp, NetVerdict, PortSet};
pub use operation::{FileKind, FileOp};
pub use plan::{Assignment, Layer, Plan, Refusal, Support, Workload};
pub use policy::{BpfMode, LogMode, Mode, Policy, Rules};
pub use rights::Rights;
pub use watched::Watched;

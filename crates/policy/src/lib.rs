//! What a workload may do: the rule grammar, policy documents, the verdict for an operation, and
//! the [`Plan`] that says how one node enforces a policy.
//!
//! Nothing here touches the kernel, so the shim and every `wasmlsm` command share it.

#![forbid(unsafe_code)]

mod annotations;
mod capability;
mod ceiling;
mod diagnostic;
pub mod document;
mod files;
mod library;
mod narrowing;
mod network;
pub mod node;
pub mod path;
mod plan;
mod policy;
mod rights;
pub mod rule;

pub use annotations::{CONTAINER_NAME, POD_NAMESPACE, PREFIX, Request};
pub use capability::Capabilities;
pub use ceiling::Ceiling;
pub use diagnostic::{Diagnostic, Diagnostics, printable};
pub use files::{FileAccess, FileKind, FileOp, FileVerdict, Preopen};
pub use library::{BuiltIn, Library};
pub use network::{NetAccess, NetOp, NetVerdict, PortSet};
pub use plan::{Assignment, Layer, Plan, Refusal, Support, Workload};
pub use policy::{BpfMode, LogMode, Policy, Rules};
pub use rights::Rights;

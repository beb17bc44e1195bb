//! The policy language: the rule grammar, policy documents and annotations, the verdict for a file
//! or network operation, and the [`Plan`] that says how one node enforces a policy.
//!
//! A task's policy passes through these stages:
//! - [`Request::parse`] reads the task's annotations.
//! - [`node::Config::admit`] adds the node's default policy and checks the node's ceilings. The
//!   result is a [`Policy`].
//! - [`Plan::new`] assigns each rule to the layers that enforce it on this kernel, or refuses the
//!   task.
//! - [`evaluator::Evaluator`] gives the verdict for one operation.
//!
//! This crate makes no system calls, so the shim and every `wasmlsm` command can share it.

#![forbid(unsafe_code)]

mod acceptance;
mod annotations;
mod audit_context;
mod audit_mode;
mod capability;
mod ceiling;
pub mod cluster;
pub mod convert;
mod deny_pattern;
mod deprecated;
mod diagnostic;
pub mod document;
pub mod edit;
mod ephemeral;
pub mod evaluator;
mod files;
mod hint_context;
pub mod image;
mod library;
pub mod limits;
mod misleading_allows;
mod narrowing;
mod network;
mod network_index;
pub mod node;
mod operation;
pub mod origins;
pub mod path;
mod plan;
mod policy;
mod quantity;
mod refusal;
mod resources;
mod rights;
pub mod rule;
pub mod secrets;

pub use acceptance::{Acceptance, CeilingFiles};
pub use annotations::{
    CONTAINER_NAME, KEYS as ANNOTATION_KEYS, POD_NAMESPACE, POD_UID, PREFIX, Request,
};
pub use audit_context::AuditContext;
pub use capability::Capabilities;
pub use deny_pattern::DenyPattern;
#[allow(deprecated)]
pub use deprecated::{Holds, Support, Watched};
pub use diagnostic::{Diagnostic, Diagnostics, printable, quoted, suggest};
pub use ephemeral::DEBUGGER;
pub use files::{FileAccess, FileVerdict, IsActive, Preopen, When};
pub use hint_context::{HintContext, RuleDestination};
pub use library::{BuiltIn, Library};
pub use network::{NetAccess, NetOp, NetVerdict, PortSet};
pub use operation::{FileKind, FileOp};
pub use plan::{Assignment, CgroupPrograms, KernelSupport, Layer, NodeSupport, Plan, Workload};
pub use policy::{BpfMode, Ceiling, LogMode, Mode, Policy, Rules};
pub use refusal::Refusal;
pub use resources::{Bounds, DEFAULT_WASM_STACK, HttpLimits};
pub use rights::Rights;

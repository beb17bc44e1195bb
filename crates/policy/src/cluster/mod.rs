//! The Kubernetes resources that hold policies and constraints, as plain JSON.
//!
//! The agent, the shim and `wasmlsm check` all give the resources their meaning through this module,
//! which needs no Kubernetes client.

mod constraint;
mod kind;
mod policy;
mod scope;
mod selector;
pub mod state;

pub use constraint::{Constraint, Constraints};
pub use kind::{API_VERSION, Kind};
pub use policy::{check_policy_name, parse_policy, policy_text};
pub use scope::{Resources, Scope};
pub use selector::Labels;

//! The Kubernetes resources of wasmlsm, and the agent that brings them to each node.

mod object;
pub mod query;
pub mod reporting;
pub mod resources;
pub mod sync;
#[cfg(test)]
mod test_support;

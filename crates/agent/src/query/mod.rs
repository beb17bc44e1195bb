//! Lets `kubectl wasmlsm` ask one node's agent about the pods of one namespace.
//!
//! The question is a [`SandboxQuery`] in that namespace, and the answer is its status. The API
//! server therefore authenticates and authorises whoever asks, the agent never sees a user's
//! credentials, and no port of the agent serves a tenant's data. The agent's part is to answer only
//! from the tasks of the query's own namespace.

mod answer;
mod resource;
mod serve;
#[cfg(test)]
mod tests;

pub use answer::NodeFiles;
pub use resource::{
    Answer, LogItem, NODE_LABEL, PodNames, Question, SandboxQuery, SandboxQuerySpec, node_label,
};
pub use serve::serve;

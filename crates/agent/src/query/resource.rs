//! The `SandboxQuery` resource, and the items of its answers.

use k8s_openapi::ByteString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wasmlsm_audit::Record;

/// The label by which an agent watches only the queries for its node. See [`node_label`].
pub const NODE_LABEL: &str = "wasmlsm.io/node";
const MAX_LABEL_BYTES: usize = 63;
/// The number of random characters that the API server appends to a `generateName`.
const GENERATED_SUFFIX_LENGTH: usize = 5;

/// A question to one node's agent about the pods of this namespace. `kubectl wasmlsm` creates it,
/// reads the answer from its status, and deletes it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "wasmlsm.io", version = "v1alpha1", kind = "SandboxQuery", namespaced)]
#[kube(status = "Answer", doc = "A question from `kubectl wasmlsm` to one node's agent.")]
#[kube(printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".spec.node"}"#)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct SandboxQuerySpec {
    /// The node whose agent is to answer.
    pub node: String,
    /// What is asked.
    pub question: Question,
    /// The `continue` of the previous answer to the same question, to get the next part.
    #[serde(rename = "continue", skip_serializing_if = "Option::is_none")]
    pub continue_from: Option<String>,
}

/// What a query asks for.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Question {
    /// The rules with which a running task started, and their origins.
    Policy {
        /// The container's id in containerd.
        task: String,
    },
    /// What pods did in audit mode.
    AuditRecords(PodNames),
    /// The names of the nodes that have the runtime, on which a deleted pod may have left a log.
    Nodes {},
}

/// Selects pods, and optionally one of their containers.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodNames {
    /// The pods with these names are selected.
    #[serde(default)]
    pub names: Vec<String>,
    /// The pods whose names were made from one of these `generateName` prefixes are selected.
    #[serde(default)]
    pub generate_names: Vec<String>,
    /// Only the containers of this name are selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
}

/// An agent's answer.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Answer {
    /// One JSON value on each line. They are in base64, so that a guest's text cannot inflate the
    /// object beyond what etcd stores.
    #[serde(default)]
    #[schemars(with = "String")]
    pub items: ByteString,
    /// Set if there are more items than one answer holds.
    #[serde(rename = "continue", skip_serializing_if = "Option::is_none")]
    pub continue_from: Option<String>,
    /// Why the agent has no answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// An item of the answer to [`Question::AuditRecords`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LogItem {
    /// A record. Repetitions of an operation may be left out.
    Record(Box<Record>),
    /// Records in the log of this pod are damaged or have been rotated out.
    Incomplete(String),
}

impl PodNames {
    /// Whether the container `container` of the pod `pod` is selected.
    pub fn contains(&self, pod: &str, container: &str) -> bool {
        let is_generated_from = |prefix: &String| {
            let suffix = pod.strip_prefix(prefix.as_str());
            suffix.is_some_and(|suffix| suffix.len() == GENERATED_SUFFIX_LENGTH)
        };
        self.container.as_ref().is_none_or(|wanted| wanted == container)
            && (self.names.iter().any(|name| name == pod)
                || self.generate_names.iter().any(is_generated_from))
    }
}

/// The value of [`NODE_LABEL`] for `node`, whose name may be longer than a label can be. Nodes can
/// therefore share a value, and only `spec.node` says which of them is asked.
pub fn node_label(node: &str) -> &str {
    node[..node.floor_char_boundary(MAX_LABEL_BYTES)].trim_end_matches(['-', '.'])
}

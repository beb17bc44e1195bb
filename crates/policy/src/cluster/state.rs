//! The files in which the agent gives the cluster's resources to the shim.
//!
//! Every path here is relative to the state directory. The agent replaces each file with a rename,
//! so a reader sees either the old or the new content.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::constraint::Constraints;
use super::selector::Labels;

/// The default state directory. An agent manages the node if it exists.
pub const DIRECTORY: &str = "/var/lib/wasmlsm/cluster";
/// Has `NAMESPACE.json`, a [`Namespace`].
pub const NAMESPACES: &str = "namespaces";
/// Has `NAMESPACE/NAME.json`, the document of a SandboxPolicy.
pub const POLICIES: &str = "policies";
/// Has `NAME.json`, the document of a ClusterSandboxPolicy.
pub const CLUSTER_POLICIES: &str = "cluster-policies";
/// Has `NAMESPACE/UID.json`, a [`Pod`].
pub const PODS: &str = "pods";
/// All [`Constraints`] of the cluster. Only `wasmlsm check` reads this file.
pub const CONSTRAINTS: &str = "constraints.json";

/// A namespace that the agent has seen.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Namespace {
    /// The namespace's labels.
    pub labels: Labels,
    /// The constraints that select those labels.
    pub constraints: Constraints,
    /// Whether a pod may start only once it has a [`Pod`] file.
    pub confirm_pods: bool,
}

/// A pod of this node. The agent writes it after the API server has confirmed that the file of the
/// pod's namespace is current.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    /// The names of the pod's ephemeral containers, which the CRI does not tell from the others.
    pub ephemeral_containers: Vec<String>,
}

/// Whether `name` can be that of a namespace, or a pod's UID, and so is safe to use in a path.
pub fn is_valid_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&name.len()) && name.chars().all(is_allowed)
}

/// The file of `namespace`.
pub fn namespace_path(namespace: &str) -> PathBuf {
    Path::new(NAMESPACES).join(format!("{namespace}.json"))
}

/// The directory of the policies of `namespace`, or of the cluster.
pub fn policy_directory(namespace: Option<&str>) -> PathBuf {
    namespace.map_or(CLUSTER_POLICIES.into(), |namespace| Path::new(POLICIES).join(namespace))
}

/// The file of the policy `name` of `namespace`, or of the cluster.
pub fn policy_path(namespace: Option<&str>, name: &str) -> PathBuf {
    policy_directory(namespace).join(format!("{name}.json"))
}

/// The file of the pod `uid` of `namespace`.
pub fn pod_path(namespace: &str, uid: &str) -> PathBuf {
    Path::new(PODS).join(namespace).join(format!("{uid}.json"))
}

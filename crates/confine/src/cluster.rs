//! Reads the cluster's resources from the files that the agent keeps on the node.
//!
//! The start of a task opens the files of its own namespace and of the policies that it needs. Its
//! cost therefore does not grow with the cluster, and it needs neither the agent nor the API server.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use wasmlsm_policy::cluster::state::{self, Namespace, Pod};
use wasmlsm_policy::cluster::{Constraints, Resources};
use wasmlsm_policy::{Diagnostics, Library, printable};

use crate::node::{self, PolicyDirectory};

/// How long a start waits for the agent, which learns of a new pod at the same time as the kubelet.
/// The kubelet would try again only after ten seconds or more.
const AGENT_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The agent's state directory.
#[derive(Debug, Clone)]
pub struct StateDirectory(pub PathBuf);

/// What the cluster adds to the annotations of a pod.
#[derive(Debug, Default)]
pub struct PodState {
    /// The constraints of the pod's namespace.
    pub constraints: Constraints,
    /// The names of the pod's ephemeral containers, as far as the agent has seen them.
    pub ephemeral_containers: Vec<String>,
}

/// The reason why a pod cannot start on a node that an agent manages.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    /// The agent has not written the namespace, or has not confirmed the pod.
    #[error(
        "wasmlsm-agent has not seen {0} yet, so its constraints are unknown; try again, check that \
         the agent runs on this node and reaches the API server, or remove {1} if the node no longer \
         has an agent"
    )]
    NotSeen(String, PathBuf),
    /// A name that Kubernetes would not have given.
    #[error("`{}` is not the name of a namespace or the UID of a pod; correct the annotation", printable(.0))]
    InvalidName(String),
    /// A file cannot be read.
    #[error(transparent)]
    Unreadable(#[from] Diagnostics),
}

impl Default for StateDirectory {
    fn default() -> Self {
        Self(state::DIRECTORY.into())
    }
}

impl StateDirectory {
    /// Whether an agent manages the node. That is assumed unless the directory is certainly missing.
    pub fn exists(&self) -> bool {
        !node::is_absent(&self.0)
    }

    /// Returns the state of the pod `uid` of `namespace`, which is empty if no agent manages the node.
    pub fn wait_for_pod(&self, namespace: &str, uid: Option<&str>) -> Result<PodState, StateError> {
        if !self.exists() {
            return Ok(PodState::default());
        }
        let deadline = Instant::now() + AGENT_TIMEOUT;
        loop {
            match self.pod(namespace, uid) {
                Err(StateError::NotSeen(..)) if Instant::now() < deadline => {
                    std::thread::sleep(POLL_INTERVAL)
                }
                result => return result,
            }
        }
    }

    fn pod(&self, name: &str, uid: Option<&str>) -> Result<PodState, StateError> {
        if let Some(invalid) =
            uid.into_iter().chain([name]).find(|text| !state::is_valid_name(text))
        {
            return Err(StateError::InvalidName(invalid.into()));
        }
        // The pod is read first. The namespace's file is then at least as new as the one that the
        // agent confirmed for it.
        let pod: Option<Pod> =
            uid.map_or(Ok(None), |uid| self.read(&state::pod_path(name, uid)))?;
        let not_seen = |what| StateError::NotSeen(what, self.0.clone());
        let namespace =
            self.namespace(name)?.ok_or_else(|| not_seen(format!("the namespace `{name}`")))?;
        if namespace.confirm_pods && uid.is_some() && pod.is_none() {
            return Err(not_seen("this pod".into()));
        }
        let ephemeral_containers = pod.unwrap_or_default().ephemeral_containers;
        Ok(PodState { constraints: namespace.constraints, ephemeral_containers })
    }

    /// Returns the namespace `name`, if the agent has seen it.
    pub fn namespace(&self, name: &str) -> Result<Option<Namespace>, Diagnostics> {
        self.read(&state::namespace_path(name))
    }

    /// Returns all constraints of the cluster.
    pub fn constraints(&self) -> Result<Constraints, Diagnostics> {
        Ok(self.read(state::CONSTRAINTS.as_ref())?.unwrap_or_default())
    }

    fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>, Diagnostics> {
        let path = self.0.join(path);
        let parsed = node::read(&path)?.map(|text| serde_json::from_str(&text)).transpose();
        parsed.map_err(|error| {
            let help =
                "see the log of wasmlsm-agent, and restart it to have the file written again";
            Diagnostics::about_file(&path, format!("the file is damaged ({error})"), help)
        })
    }
}

impl Resources for StateDirectory {
    fn document(&self, namespace: Option<&str>, name: &str) -> Result<Option<String>, Diagnostics> {
        node::read(&self.0.join(state::policy_path(namespace, name)))
    }

    fn names(&self, namespace: Option<&str>) -> Vec<String> {
        PolicyDirectory(self.0.join(state::policy_directory(namespace))).names()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_directory_means_that_no_agent_manages_the_node() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("empty")).unwrap();
        std::os::unix::fs::symlink("unmounted", root.path().join("symlink")).unwrap();
        let exists = |name| StateDirectory(root.path().join(name)).exists();
        assert_eq!(["missing", "empty", "symlink"].map(exists), [false, true, true]);
    }

    #[test]
    fn a_damaged_namespace_file_and_a_name_with_a_slash_are_errors() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join(state::NAMESPACES)).unwrap();
        let whole = serde_json::to_string(&Namespace::default()).unwrap();
        let directory = StateDirectory(root.path().into());
        let read = |text: &str, name| {
            std::fs::write(root.path().join(state::namespace_path("a")), text).unwrap();
            directory.pod(name, None).map(drop).map_err(|error| error.to_string())
        };
        assert_eq!(read(&whole, "a"), Ok(()));
        for damaged in ["", "{}", "null", &whole[..20]] {
            assert!(read(damaged, "a").unwrap_err().contains("the file is damaged"));
        }
        assert!(read(&whole, "../namespaces/a").unwrap_err().contains("is not the name"));
    }
}

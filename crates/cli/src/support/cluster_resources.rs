//! The namespaces, policies and constraints of a cluster, as far as a command can know them without
//! a Kubernetes client: from manifests, and from the files that the agent keeps on a node.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use wasmlsm_confine::cluster::StateDirectory;
use wasmlsm_policy::cluster::{self, API_VERSION, Constraints, Kind, Labels, Resources};
use wasmlsm_policy::{Diagnostics, printable, suggest};

/// The label that the API server gives every namespace.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// The kind with which `kubectl wasmlsm` asks an agent a question. It has no effect on any task.
const QUERY_KIND: &str = "SandboxQuery";

/// An object that is added later replaces an earlier one of the same name, as in `kubectl apply`.
#[derive(Default)]
pub struct ClusterResources {
    state: Option<StateDirectory>,
    namespaces: BTreeMap<String, Labels>,
    constraints: Constraints,
    /// The document of each policy, by its namespace and name.
    policies: BTreeMap<(Option<String>, String), String>,
}

/// Parses the manifest `text`, and returns its objects with those of any `List` among them.
pub fn parse_manifest(name: &str, text: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text)
        .map_err(|error| anyhow!("{name} is not valid YAML: {error}"))?;
    let items = |mut document: Value| match document.get_mut("items") {
        Some(Value::Array(items)) => std::mem::take(items),
        _ => vec![document],
    };
    let objects = Vec::from_iter(documents.into_iter().flat_map(items));
    // Objects of other kinds are passed over, which must not happen to a misspelt constraint.
    for object in &objects {
        let kind = object["kind"].as_str().unwrap_or_default();
        ensure!(
            object["apiVersion"] != API_VERSION || kind_of(object).is_some() || kind == QUERY_KIND,
            "{name} has the unknown kind `{}`; {}",
            printable(kind),
            suggest(kind, Kind::ALL.map(Kind::as_str))
        );
    }
    Ok(objects)
}

/// The kind of `object`, if it is one of ours. The API group is not compared, so that a mistake in
/// it can be reported.
pub fn kind_of(object: &Value) -> Option<Kind> {
    Kind::ALL.into_iter().find(|kind| object["kind"] == kind.as_str())
}

impl ClusterResources {
    /// The resources that the agent has written to `state`.
    pub fn of_node(state: StateDirectory) -> Result<Self, Diagnostics> {
        Ok(Self { constraints: state.constraints()?, state: Some(state), ..Self::default() })
    }

    /// Adds `object` if it is of a kind that matters. `namespace` is for an object that names none.
    pub fn add(&mut self, object: &Value, namespace: &str) {
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let name = metadata["name"].as_str().unwrap_or_default().to_owned();
        match kind_of(object) {
            Some(Kind::SandboxConstraint) => drop(self.constraints.0.insert(name, spec.clone())),
            Some(kind) => {
                let namespace = metadata["namespace"].as_str().unwrap_or(namespace);
                let namespace = (kind == Kind::SandboxPolicy).then(|| namespace.into());
                self.policies.insert((namespace, name), cluster::policy_text(spec));
            }
            None if object["kind"] == "Namespace" => {
                let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
                let labels = metadata["labels"].as_object().into_iter().flatten();
                let labels = labels.map(|(key, value)| (key.clone(), text(value)));
                self.namespaces.entry(name).or_default().extend(labels);
            }
            None => {}
        }
    }

    pub fn has_namespace(&self, name: &str) -> Result<bool, Diagnostics> {
        Ok(self.namespaces.contains_key(name) || self.stored_labels(name)?.is_some())
    }

    fn stored_labels(&self, namespace: &str) -> Result<Option<Labels>, Diagnostics> {
        let Some(state) = &self.state else { return Ok(None) };
        Ok(state.namespace(namespace)?.map(|namespace| namespace.labels))
    }

    /// The labels of `namespace`. They include those that it has in the cluster, because applying a
    /// manifest keeps them.
    pub fn labels(&self, namespace: &str) -> Result<Labels, Diagnostics> {
        let mut labels = self.stored_labels(namespace)?.unwrap_or_default();
        labels.extend(self.namespaces.get(namespace).cloned().unwrap_or_default());
        labels.insert(NAME_LABEL.into(), namespace.into());
        Ok(labels)
    }

    pub fn constraints_of(&self, namespace: &str) -> Result<Constraints, Diagnostics> {
        Ok(self.constraints.matching(&self.labels(namespace)?))
    }
}

impl Resources for ClusterResources {
    fn document(&self, namespace: Option<&str>, name: &str) -> Result<Option<String>, Diagnostics> {
        match (self.policies.get(&(namespace.map(String::from), name.into())), &self.state) {
            (None, Some(state)) => state.document(namespace, name),
            (found, _) => Ok(found.cloned()),
        }
    }

    fn names(&self, namespace: Option<&str>) -> Vec<String> {
        let added = self.policies.keys().filter(|(scope, _)| scope.as_deref() == namespace);
        let stored = self.state.iter().flat_map(|state| state.names(namespace));
        added.map(|(_, name)| name.clone()).chain(stored).collect()
    }
}

//! Checks a SandboxPolicy, a ClusterSandboxPolicy or a SandboxConstraint in a manifest.

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use wasmlsm_policy::cluster::{self, API_VERSION, Constraint, Constraints, Kind};
use wasmlsm_policy::node::NamespaceConstraints;
use wasmlsm_policy::{Library, Policy, printable, suggest};

use crate::support::node_settings::NodeSettings;

const FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

/// Checks `object`, which is of `kind` and would be created in `namespace`.
pub fn check(kind: Kind, object: &Value, namespace: &str, node: &NodeSettings) -> Result<()> {
    ensure!(object["apiVersion"] == API_VERSION, "its `apiVersion` must be `{API_VERSION}`");
    for field in object.as_object().into_iter().flat_map(|fields| fields.keys()) {
        ensure!(
            FIELDS.contains(&&**field),
            "unknown field `{}`; put it under `spec`, or {}",
            printable(field),
            suggest("", FIELDS)
        );
    }
    let (name, spec) = (object["metadata"]["name"].as_str().unwrap_or_default(), &object["spec"]);
    ensure!(
        is_object_name(name),
        "`{}` is not a valid `metadata.name`; use lower-case letters, digits, `-` and `.`",
        printable(name)
    );
    match kind {
        Kind::SandboxPolicy => {
            let policy = cluster::parse_policy(Some(namespace), name, spec)?;
            if policy.grants_anything() {
                node.admit_document(&policy, namespace)?;
            }
        }
        Kind::ClusterSandboxPolicy => drop(cluster::parse_policy(None, name, spec)?),
        Kind::SandboxConstraint => check_constraint(name, spec, node)?,
    }
    Ok(())
}

/// Whether Kubernetes accepts `name` for a custom resource.
fn is_object_name(name: &str) -> bool {
    let is_label = |label: &str| {
        label.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
            && !label.is_empty()
            && label.trim_matches('-') == label
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

fn check_constraint(name: &str, spec: &Value, node: &NodeSettings) -> Result<()> {
    // These errors have no line to underline.
    let constraint =
        Constraint::parse(name, spec).map_err(|errors| anyhow!(errors.0[0].with_quoted_line()))?;
    let scope = node.scope(None);
    let is_missing = |name: &&str| Policy::built_in(name).is_none() && scope.find(name) == Ok(None);
    if let Some(policy) = constraint.references().find(is_missing).filter(|_| !node.knows_cluster) {
        anstream::eprintln!(
            "note: SandboxConstraint/{name} names the policy `{policy}`, which is not here to be \
             checked; give it with --resources"
        );
        return Ok(());
    }
    let alone = Constraints([(name.into(), spec.clone())].into());
    NamespaceConstraints::resolve(&alone, scope)?.default_policy()?;
    Ok(())
}

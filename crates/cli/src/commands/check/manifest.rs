//! Checks the objects of a Kubernetes manifest, as if all of them had been applied together.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use wasmlsm_policy::printable;

use super::report::Report;
use super::{kubernetes, resource};
use crate::support::cluster_resources::{kind_of, parse_manifest};
use crate::support::node_settings::NodeSettings;
use crate::support::output;

/// Returns whether `text` is a Kubernetes manifest. A policy never has an `apiVersion` key.
pub fn is_manifest(text: &str) -> bool {
    let is_key =
        |line: &str| line.trim_start_matches([' ', '\t', '{', '"']).starts_with("apiVersion");
    text.lines().any(is_key)
        || serde_json::from_str::<Value>(text).is_ok_and(|top| top.get("apiVersion").is_some())
}

/// Prints the result for each pod, pod template and wasmlsm resource in `text`, and returns whether
/// all are valid.
pub fn check(
    name: &str,
    text: &str,
    mut node: NodeSettings,
    runtime_class: &str,
    json: bool,
) -> Result<bool> {
    let (objects, default_namespace) =
        (parse_manifest(name, text)?, node.default_namespace().to_owned());
    objects.iter().for_each(|object| node.cluster.add(object, &default_namespace));
    node.check_namespace()?;
    let (mut pods, mut resources, mut all_valid) = (Vec::new(), Vec::new(), true);
    for object in &objects {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or(&default_namespace);
        let mut report = Report::default();
        match (kind_of(object), kubernetes::pod_of(object)) {
            (Some(kind), _) => {
                report.errors.extend(resource::check(kind, object, namespace, &node).err())
            }
            (None, Some(pod)) => {
                report.uses_wasmlsm = Some(pod["spec"]["runtimeClassName"] == runtime_class);
                let warnings = &mut report.warnings;
                report.errors =
                    kubernetes::pod_errors(object, pod, namespace, &node, runtime_class, warnings);
            }
            (None, None) => continue,
        }
        if node.namespace.is_some() && namespace != default_namespace {
            report.errors.push(anyhow::anyhow!(
                "its namespace is `{}`, and not `{default_namespace}`; leave out one of the two",
                printable(namespace)
            ));
        }
        let [kind, object_name] = [&object["kind"], &object["metadata"]["name"]]
            .map(|value| printable(value.as_str().unwrap_or_default()));
        let title = format!("{kind}/{object_name}");
        all_valid &= report.errors.is_empty();
        if !json {
            report.print(name, &title);
        }
        let list = if report.uses_wasmlsm.is_some() { &mut pods } else { &mut resources };
        list.push(report.json(&title));
    }
    ensure!(
        !pods.is_empty() || !resources.is_empty(),
        "{name} has no pod and no pod template, and no policy or constraint of wasmlsm"
    );
    if json {
        output::print_json(&json!({ "ok": all_valid, "pods": pods, "resources": resources }));
    }
    Ok(all_valid)
}

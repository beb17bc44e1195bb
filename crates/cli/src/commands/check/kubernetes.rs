//! Checks the wasmlsm annotations of each pod and pod template in a Kubernetes manifest.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::Value;
use wasmlsm_policy::{CONTAINER_NAME, POD_NAMESPACE, PREFIX, Request, printable};

use crate::support::output;
use crate::support::policy_input::NodeSettings;

/// JSON pointers to a pod's `metadata` and `spec` in a CronJob, in other workloads, and in a Pod.
const POD_POINTERS: [&str; 3] = ["/spec/jobTemplate/spec/template", "/spec/template", ""];
const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

/// Returns whether `text` is a Kubernetes manifest. A policy never has an `apiVersion` key.
pub fn is_manifest(text: &str) -> bool {
    let is_key =
        |line: &str| line.trim_start_matches([' ', '\t', '{', '"']).starts_with("apiVersion");
    text.lines().any(is_key)
        || serde_json::from_str::<Value>(text).is_ok_and(|top| top.get("apiVersion").is_some())
}

/// Prints the result for each pod in `text`, and returns whether all pods are valid.
pub fn check(
    name: &str,
    text: &str,
    node: &NodeSettings,
    runtime_class: &str,
    json: bool,
) -> Result<bool> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text)
        .map_err(|error| anyhow!("{name} is not valid YAML: {error}"))?;
    let list_items = |document: &Value| {
        document["items"].as_array().cloned().unwrap_or_else(|| vec![document.clone()])
    };
    let (mut pods, mut all_valid) = (Vec::new(), true);
    for object in documents.iter().flat_map(list_items) {
        let Some(pod) = POD_POINTERS
            .iter()
            .filter_map(|pointer| object.pointer(pointer))
            .find(|pod| pod["spec"]["containers"].is_array())
        else {
            continue;
        };
        let title = printable(&format!(
            "{}/{}",
            str_or_empty(&object["kind"]),
            str_or_empty(&object["metadata"]["name"])
        ));
        let errors = pod_errors(&object, pod, node, runtime_class);
        let uses_wasmlsm = pod["spec"]["runtimeClassName"] == runtime_class;
        for error in errors.iter().filter(|_| !json) {
            anstream::eprintln!("{name}: {title}: {error}\n");
        }
        if errors.is_empty() && !json {
            outln!("ok: {title}{}", if uses_wasmlsm { "" } else { " does not use wasmlsm" });
        }
        let plain = Vec::from_iter(
            errors.iter().map(|error| anstream::adapter::strip_str(error).to_string()),
        );
        pods.push(
            serde_json::json!({ "name": title, "uses_wasmlsm": uses_wasmlsm, "errors": plain }),
        );
        all_valid &= errors.is_empty();
    }
    anyhow::ensure!(!pods.is_empty(), "{name} has no pod and no pod template");
    if json {
        output::print_json(&serde_json::json!({ "ok": all_valid, "pods": pods }));
    }
    Ok(all_valid)
}

fn str_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the annotations of `object` that start with the wasmlsm prefix, in any letter case.
fn wasmlsm_annotations(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let all = object["metadata"]["annotations"].as_object().into_iter().flatten();
    all.map(|(key, value)| (&**key, value))
        .filter(|(key, _)| key.to_ascii_lowercase().starts_with(PREFIX))
}

/// Returns the errors in `pod`, which is either `object` itself or its pod template.
fn pod_errors(
    object: &Value,
    pod: &Value,
    node: &NodeSettings,
    runtime_class: &str,
) -> Vec<String> {
    let mut errors = Vec::new();
    let mut error = |text: String| errors.push(format!("error: {}", printable(&text)));
    for (key, _) in wasmlsm_annotations(object).filter(|_| !std::ptr::eq(object, pod)) {
        error(format!(
            "`{key}` does not reach the pods from here; move it to the template's `metadata`"
        ));
    }
    let mut annotations = Vec::new();
    for (key, value) in wasmlsm_annotations(pod) {
        match value.as_str() {
            _ if !key.starts_with(PREFIX) => error(format!(
                "containerd does not pass `{key}` on; write `{PREFIX}` in lower case"
            )),
            Some(value) => annotations.push((key, value)),
            None => error(format!("`{key}` is not text; put it in quotes, or after `|`")),
        }
    }
    if pod["spec"]["runtimeClassName"] != runtime_class {
        if !annotations.is_empty() {
            error(format!(
                "another runtime would ignore these rules; add `runtimeClassName: {runtime_class}`"
            ));
        } else {
            return errors;
        }
    }

    let containers: Vec<_> =
        CONTAINER_LISTS.iter().filter_map(|list| pod["spec"][list].as_array()).flatten().collect();
    let names: Vec<_> =
        containers.iter().map(|container| str_or_empty(&container["name"])).collect();
    for (name, key) in Request::containers_named(annotations.iter().map(|(key, _)| *key)) {
        if !names.contains(&&*name) {
            error(format!(
                "`{key}` names no container of this pod; use one of: {}",
                names.join(", ")
            ));
        }
    }
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
    for container in containers {
        let cri_annotations =
            [(CONTAINER_NAME, str_or_empty(&container["name"])), (POD_NAMESPACE, namespace)];
        let cwd = container["workingDir"].as_str().map(Path::new);
        let found = match Request::parse(
            annotations.iter().copied().chain(cri_annotations),
            cwd,
            &node.policies,
        ) {
            Err(diagnostics) => {
                diagnostics.0.iter().map(|diagnostic| diagnostic.underlined()).collect()
            }
            Ok(request) => {
                let digest =
                    str_or_empty(&container["image"]).split_once('@').map(|(_, digest)| digest);
                Vec::from_iter(
                    node.config
                        .admit(request, digest)
                        .err()
                        .map(|refusal| format!("error: {refusal}")),
                )
            }
        };
        // An error in a pod-wide annotation is found once for each container, but reported only
        // once.
        for message in found {
            if !errors.contains(&message) {
                errors.push(message);
            }
        }
    }
    errors
}

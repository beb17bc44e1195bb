//! Checks the wasmlsm annotations of a pod or a pod template in a Kubernetes manifest.

use std::path::Path;

use anyhow::{Error, anyhow};
use serde_json::Value;
use wasmlsm_policy::{CONTAINER_NAME, DEBUGGER, PREFIX, Request};

use super::secrets;
use crate::support::node_settings::NodeSettings;

/// JSON pointers to a pod's `metadata` and `spec` in a CronJob, in other workloads, and in a Pod.
const POD_POINTERS: [&str; 3] = ["/spec/jobTemplate/spec/template", "/spec/template", ""];
const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];
/// The label of a namespace whose pods must have the RuntimeClass.
const ENFORCE_LABEL: &str = "wasmlsm.io/enforce";
/// The most characters that Kubernetes allows after the prefix of an annotation's key.
const MAX_KEY_LENGTH: usize = 63;
/// The most bytes that Kubernetes allows in the keys and values of one object's annotations.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// Returns `object` if it is a pod, or else its pod template if it has one.
pub fn pod_of(object: &Value) -> Option<&Value> {
    let mut candidates = POD_POINTERS.iter().filter_map(|pointer| object.pointer(pointer));
    candidates.find(|pod| pod["spec"]["containers"].is_array())
}

fn str_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn all_annotations(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let all = object["metadata"]["annotations"].as_object().into_iter().flatten();
    all.map(|(key, value)| (&**key, value))
}

/// Returns the annotations of `object` that start with the wasmlsm prefix, in any letter case.
fn wasmlsm_annotations(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    all_annotations(object).filter(|(key, _)| key.to_ascii_lowercase().starts_with(PREFIX))
}

/// Returns the annotations that would reach the shim, and adds an error for each that would not.
fn read_annotations<'a>(
    object: &Value,
    pod: &'a Value,
    errors: &mut Vec<Error>,
) -> Vec<(&'a str, &'a str)> {
    for (key, _) in wasmlsm_annotations(object).filter(|_| !std::ptr::eq(object, pod)) {
        errors.push(anyhow!(
            "`{key}` does not reach the pods from here; move it to the template's `metadata`"
        ));
    }
    let mut annotations = Vec::new();
    for (key, value) in wasmlsm_annotations(pod) {
        let length = key.len() - PREFIX.len();
        match value.as_str() {
            _ if !key.starts_with(PREFIX) => errors.push(anyhow!(
                "containerd does not pass `{key}` on; write `{PREFIX}` in lower case"
            )),
            _ if length > MAX_KEY_LENGTH => errors.push(anyhow!(
                "`{key}` has {length} characters after `{PREFIX}`, and Kubernetes allows \
                 {MAX_KEY_LENGTH}; give the container a shorter name"
            )),
            _ if key.contains(char::is_whitespace) => {
                errors.push(anyhow!("Kubernetes allows no space in the key `{key}`; remove it"))
            }
            Some(value) => annotations.push((key, value)),
            None => errors.push(anyhow!("`{key}` is not text; put it in quotes, or after `|`")),
        }
    }
    let size: usize =
        all_annotations(pod).map(|(key, value)| key.len() + str_or_empty(value).len()).sum();
    if size > MAX_ANNOTATION_BYTES {
        errors.push(anyhow!(
            "the annotations have {size} bytes, and Kubernetes allows {MAX_ANNOTATION_BYTES}; move \
             the rules to a SandboxPolicy"
        ));
    }
    annotations
}

/// Returns the errors in `pod`, which is either `object` itself or its pod template, and adds
/// to `warnings`.
pub fn pod_errors(
    object: &Value,
    pod: &Value,
    namespace: &str,
    node: &NodeSettings,
    runtime_class: &str,
    warnings: &mut Vec<String>,
) -> Vec<Error> {
    let mut errors = Vec::new();
    let annotations = read_annotations(object, pod, &mut errors);
    if pod["spec"]["runtimeClassName"] != runtime_class {
        let remedy = format!("add `runtimeClassName: {runtime_class}`");
        if annotations.is_empty() {
            match node.cluster.labels(namespace) {
                Ok(labels) if labels.get(ENFORCE_LABEL).is_some_and(|value| value == "true") => {
                    errors.push(anyhow!("`{namespace}` is labelled {ENFORCE_LABEL}=true; {remedy}"))
                }
                labels => errors.extend(labels.err().map(Error::from)),
            }
            return errors;
        }
        errors.push(anyhow!("another runtime would ignore these rules; {remedy}"));
    }

    let in_list = |list: &str| pod["spec"][list].as_array().into_iter().flatten();
    let name_of = |container: &Value| str_or_empty(&container["name"]).to_owned();
    let mut containers = Vec::from_iter(CONTAINER_LISTS.into_iter().flat_map(in_list).cloned());
    let names = Vec::from_iter(containers.iter().map(name_of));
    let mut ephemeral = Vec::from_iter(in_list("ephemeralContainers").map(name_of));
    for (name, key) in Request::containers_named(annotations.iter().map(|(key, _)| *key)) {
        if names.contains(&name) || ephemeral.contains(&name) {
            continue;
        } else if name == DEBUGGER {
            // The rules for ephemeral containers are checked on one that stands in for them.
            containers.push(serde_json::json!({ "name": name }));
            ephemeral.push(name);
        } else {
            let names = names.join(", ");
            errors.push(anyhow!("`{key}` names no container of this pod; use one of: {names}"));
        }
    }
    let check_container = |container: &Value| {
        let name = (CONTAINER_NAME, str_or_empty(&container["name"]));
        let cwd = container["workingDir"].as_str().map(Path::new);
        let all = annotations.iter().copied().chain([name]);
        let request = node.request(all, Some(namespace), cwd, &ephemeral)?;
        let digest = str_or_empty(&container["image"]).split_once('@').map(|(_, digest)| digest);
        node.admit(request, Some(namespace), digest)
    };
    for container in &containers {
        match check_container(container) {
            Ok(policy) => warnings.extend(secrets::warnings(&policy, pod, container)),
            Err(error) => errors.push(error),
        }
    }
    errors
}

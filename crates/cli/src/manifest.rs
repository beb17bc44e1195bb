//! Checks the pods of a Kubernetes manifest.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::Value;
use wasmlsm_policy::{CONTAINER_NAME, POD_NAMESPACE, PREFIX, Request, printable};

use crate::input::Node;

/// Where a pod's `metadata` and `spec` are: in a CronJob, in another workload, or in a Pod.
const PODS: [&str; 3] = ["/spec/jobTemplate/spec/template", "/spec/template", ""];
const CONTAINERS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

/// Whether `text` is meant as a manifest. No policy has these keys.
pub fn is_one(text: &str) -> bool {
    let is_key =
        |line: &str| line.trim_start_matches([' ', '\t', '{', '"']).starts_with("apiVersion");
    text.lines().any(is_key)
        || serde_json::from_str::<Value>(text).is_ok_and(|top| top.get("apiVersion").is_some())
}

/// Reports on each pod in `text`, and returns whether all are good.
pub fn check(name: &str, text: &str, node: &Node, runtime_class: &str, json: bool) -> Result<bool> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text)
        .map_err(|error| anyhow!("{name} is not valid YAML: {error}"))?;
    let listed = |document: &Value| {
        document["items"].as_array().cloned().unwrap_or_else(|| vec![document.clone()])
    };
    let (mut pods, mut all_good) = (Vec::new(), true);
    for object in documents.iter().flat_map(listed) {
        let Some(pod) = PODS
            .iter()
            .filter_map(|at| object.pointer(at))
            .find(|pod| pod["spec"]["containers"].is_array())
        else {
            continue;
        };
        let title = printable(&format!(
            "{}/{}",
            text_of(&object["kind"]),
            text_of(&object["metadata"]["name"])
        ));
        let errors = errors_of(&object, pod, node, runtime_class);
        let ours = pod["spec"]["runtimeClassName"] == runtime_class;
        for error in errors.iter().filter(|_| !json) {
            anstream::eprintln!("{name}: {title}: {error}\n");
        }
        if errors.is_empty() && !json {
            outln!("ok: {title}{}", if ours { "" } else { " does not use wasmlsm" });
        }
        let plain = Vec::from_iter(
            errors.iter().map(|error| anstream::adapter::strip_str(error).to_string()),
        );
        pods.push(serde_json::json!({ "name": title, "uses_wasmlsm": ours, "errors": plain }));
        all_good &= errors.is_empty();
    }
    anyhow::ensure!(!pods.is_empty(), "{name} has no pod and no pod template");
    if json {
        crate::table::json(&serde_json::json!({ "ok": all_good, "pods": pods }));
    }
    Ok(all_good)
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn annotations_of(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let all = object["metadata"]["annotations"].as_object().into_iter().flatten();
    all.map(|(key, value)| (&**key, value))
        .filter(|(key, _)| key.to_ascii_lowercase().starts_with(PREFIX))
}

fn errors_of(object: &Value, pod: &Value, node: &Node, runtime_class: &str) -> Vec<String> {
    let mut errors = Vec::new();
    let mut error = |text: String| errors.push(format!("error: {}", printable(&text)));
    for (key, _) in annotations_of(object).filter(|_| !std::ptr::eq(object, pod)) {
        error(format!(
            "`{key}` does not reach the pods from here; move it to the template's `metadata`"
        ));
    }
    let mut annotations = Vec::new();
    for (key, value) in annotations_of(pod) {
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
        CONTAINERS.iter().filter_map(|list| pod["spec"][list].as_array()).flatten().collect();
    let names: Vec<_> = containers.iter().map(|container| text_of(&container["name"])).collect();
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
        let own = [(CONTAINER_NAME, text_of(&container["name"])), (POD_NAMESPACE, namespace)];
        let cwd = container["workingDir"].as_str().map(Path::new);
        let found =
            match Request::parse(annotations.iter().copied().chain(own), cwd, &node.policies) {
                Err(diagnostics) => diagnostics.0.iter().map(|one| one.underlined()).collect(),
                Ok(request) => {
                    let digest =
                        text_of(&container["image"]).split_once('@').map(|(_, digest)| digest);
                    Vec::from_iter(
                        node.config
                            .admit(request, digest)
                            .err()
                            .map(|refusal| format!("error: {refusal}")),
                    )
                }
            };
        // An error in a pod's key is one for each of its containers.
        for one in found {
            if !errors.contains(&one) {
                errors.push(one);
            }
        }
    }
    errors
}

//! Checks the wasmlsm annotations of each service in a Compose file.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use wasmlsm_policy::{PREFIX, printable};

use super::report::Report;
use super::secrets;
use crate::support::node_settings::NodeSettings;
use crate::support::output;
use crate::support::runtime_names::RUNTIME;

/// Returns whether `text` is a Compose file. A policy never has a `services` key.
pub fn is_compose_file(text: &str) -> bool {
    text.lines().any(|line| line.starts_with("services:"))
        || serde_json::from_str::<Value>(text).is_ok_and(|top| top.get("services").is_some())
}

/// Prints the result for each service in `text`, and returns whether all services are valid.
/// `runtime` is the name under which Docker knows wasmlsm.
pub fn check(
    name: &str,
    text: &str,
    node: &NodeSettings,
    runtime: &str,
    json: bool,
) -> Result<bool> {
    let file: Value = serde_saphyr::from_str(text)
        .map_err(|error| anyhow!("{name} is not valid YAML: {error}"))?;
    let services = file["services"].as_object().filter(|services| !services.is_empty());
    let (mut reports, mut all_valid) = (Vec::new(), true);
    for (title, service) in services.ok_or_else(|| anyhow!("{name} has no service"))? {
        let title = printable(title);
        let uses_wasmlsm = service["runtime"] == runtime || service["runtime"] == RUNTIME;
        let annotations = annotations_of(service);
        let mut report = Report { uses_wasmlsm: Some(uses_wasmlsm), ..Report::default() };
        if uses_wasmlsm {
            match warnings_for(service, &annotations, node) {
                Ok(warnings) => report.warnings = warnings,
                Err(error) => report.errors.push(error),
            }
        } else if !annotations.is_empty() {
            report.errors.push(anyhow!(
                "another runtime would ignore these rules; add `runtime: {runtime}`"
            ));
        }
        all_valid &= report.errors.is_empty();
        if !json {
            report.print(name, &title);
        }
        reports.push(report.json(&title));
    }
    if json {
        output::print_json(&json!({ "ok": all_valid, "services": reports }));
    }
    Ok(all_valid)
}

/// The service's wasmlsm annotations, which Compose takes as a map or as a list of `KEY=VALUE`.
fn annotations_of(service: &Value) -> Vec<(&str, String)> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let map = service["annotations"].as_object().into_iter().flatten();
    let list = service["annotations"].as_array().into_iter().flatten().filter_map(|item| {
        let (key, value) = item.as_str()?.split_once('=').unwrap_or((item.as_str()?, ""));
        Some((key, value.into()))
    });
    let all = map.map(|(key, value)| (&**key, text(value))).chain(list);
    all.filter(|(key, _)| key.to_ascii_lowercase().starts_with(PREFIX)).collect()
}

/// Returns the warnings for a service that the node would admit.
fn warnings_for(
    service: &Value,
    annotations: &[(&str, String)],
    node: &NodeSettings,
) -> Result<Vec<String>> {
    let cwd = service["working_dir"].as_str().map(Path::new);
    let annotations = annotations.iter().map(|(key, value)| (*key, &**value));
    let digest = service["image"].as_str().and_then(|image| Some(image.split_once('@')?.1));
    let policy = node.admit(node.request(annotations, None, cwd, &[])?, None, digest)?;
    Ok(wasmlsm_policy::secrets::warnings(policy.requested(), cwd, &secrets::of_service(service)))
}

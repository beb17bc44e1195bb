//! Docker. It finds the shim by its full name anyway; `daemon.json` gives it the short one.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::change::{self, Change};
use super::root::Root;
use super::target::{Layout, Target};
use super::{HANDLER, RUNTIME, containerd};

const CONFIG: &str = "/etc/docker/daemon.json";

pub fn locate() -> Layout {
    Layout {
        target: Target::Docker,
        config: CONFIG.into(),
        program: None,
        socket: containerd::SOCKET.into(),
        services: vec!["docker".into()],
    }
}

fn read(path: &Path) -> Result<Map<String, Value>> {
    let text = change::read(path)?.unwrap_or_default();
    let text = Some(text.trim_start_matches('\u{feff}').trim())
        .filter(|text| !text.is_empty())
        .unwrap_or("{}");
    serde_json::from_str(text)
        .with_context(|| format!("{} is not a JSON object; mend it first", path.display()))
}

pub fn add(root: &Root) -> Result<Vec<Change>> {
    let path = root.at(CONFIG);
    let mut config = read(&path)?;
    let runtimes = config.entry("runtimes").or_insert(json!({})).as_object_mut();
    let runtimes = runtimes.with_context(|| {
        format!("`runtimes` in {} is not an object; mend it first", path.display())
    })?;
    if let Some(own) = runtimes.get(HANDLER) {
        ensure!(
            own["runtimeType"] == RUNTIME,
            "{} has another runtime called `{HANDLER}`; remove it",
            path.display()
        );
        return Ok(Vec::new());
    }
    runtimes.insert(HANDLER.into(), json!({ "runtimeType": RUNTIME }));
    Ok(vec![Change::text(path, format!("{:#}\n", Value::from(config)))])
}

pub fn remove(root: &Root) -> Result<Vec<Change>> {
    let path = root.at(CONFIG);
    let mut config = read(&path)?;
    ensure!(
        config.get("default-runtime").is_none_or(|name| name != HANDLER),
        "`{HANDLER}` is the `default-runtime` in {}; change that first",
        path.display()
    );
    let Some(runtimes) = config.get_mut("runtimes").and_then(Value::as_object_mut) else {
        return Ok(Vec::new());
    };
    if runtimes.remove(HANDLER).is_none_or(|own| own["runtimeType"] != RUNTIME) {
        return Ok(Vec::new());
    }
    if runtimes.is_empty() {
        config.remove("runtimes");
    }
    Ok(vec![Change::text(path, format!("{:#}\n", Value::from(config)))])
}

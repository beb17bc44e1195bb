//! Configures Docker. Docker finds the shim by its full runtime type without any configuration, so
//! the entry in `daemon.json` only adds the short name `wasmlsm`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::containerd;
use crate::commands::install::change::{self, Change};
use crate::commands::install::layout::{Layout, Target};
use crate::commands::install::root::Root;
use crate::support::runtime_names::{HANDLER, RUNTIME};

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

fn read_config(path: &Path) -> Result<Map<String, Value>> {
    let text = change::read(path)?.unwrap_or_default();
    let text = Some(text.trim_start_matches('\u{feff}').trim())
        .filter(|text| !text.is_empty())
        .unwrap_or("{}");
    serde_json::from_str(text)
        .with_context(|| format!("{} is not a JSON object; fix it first", path.display()))
}

pub fn plan_install(root: &Root) -> Result<Vec<Change>> {
    let path = root.resolve(CONFIG);
    let mut config = read_config(&path)?;
    let runtimes = config.entry("runtimes").or_insert(json!({})).as_object_mut();
    let runtimes = runtimes.with_context(|| {
        format!("`runtimes` in {} is not an object; fix it first", path.display())
    })?;
    if let Some(runtime) = runtimes.get(HANDLER) {
        ensure!(
            runtime["runtimeType"] == RUNTIME,
            "{} has another runtime called `{HANDLER}`; remove it",
            path.display()
        );
        return Ok(Vec::new());
    }
    runtimes.insert(HANDLER.into(), json!({ "runtimeType": RUNTIME }));
    Ok(vec![Change::text(path, format!("{:#}\n", Value::from(config)))])
}

pub fn plan_uninstall(root: &Root) -> Result<Vec<Change>> {
    let path = root.resolve(CONFIG);
    let mut config = read_config(&path)?;
    ensure!(
        config.get("default-runtime").is_none_or(|name| name != HANDLER),
        "`{HANDLER}` is the `default-runtime` in {}; change that first",
        path.display()
    );
    let Some(runtimes) = config.get_mut("runtimes").and_then(Value::as_object_mut) else {
        return Ok(Vec::new());
    };
    if runtimes.remove(HANDLER).is_none_or(|runtime| runtime["runtimeType"] != RUNTIME) {
        return Ok(Vec::new());
    }
    if runtimes.is_empty() {
        config.remove("runtimes");
    }
    Ok(vec![Change::text(path, format!("{:#}\n", Value::from(config)))])
}

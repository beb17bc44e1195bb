//! Our part of a containerd configuration. It goes at the end of a file, between two marks, so that
//! all else in the file stays as it is, to the byte.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};
use wasmlsm_policy::PREFIX;

use super::change::{self, Change};
use super::{HANDLER, RUNTIME};

const BEGIN: &str = "\n# wasmlsm: begin. `wasmlsm uninstall` removes this part.\n";
const END: &str = "# wasmlsm: end\n";
const RUNC: &str = "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc]\n  runtime_type = \"io.containerd.runc.v2\"\n";
/// The first line of a file that we made.
pub const MADE: &str = "# Made by `wasmlsm install`.\n";
/// What our drop-in is called.
pub const DROP_IN: &str = "wasmlsm.toml";

/// The plugin that has the runtimes, in a configuration of `version`.
pub fn plugin(version: i64) -> &'static str {
    if version < 3 { "io.containerd.grpc.v1.cri" } else { "io.containerd.cri.v1.runtime" }
}

pub fn parse(path: &Path, text: &str) -> Result<Table> {
    text.parse().with_context(|| format!("{} is not valid TOML; mend it first", path.display()))
}

pub fn version_of(config: &Table) -> i64 {
    config.get("version").and_then(Value::as_integer).unwrap_or(1)
}

pub fn imports_of(config: &Table) -> impl Iterator<Item = &str> {
    config.get("imports").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

pub fn runtimes_of(config: &Table, version: i64) -> Option<&Table> {
    config.get("plugins")?.get(plugin(version))?.get("containerd")?.get("runtimes")?.as_table()
}

/// Whether the user has added the runtime by hand. If so, it must be whole.
pub fn is_configured(path: &Path, config: &Table, version: i64) -> Result<bool> {
    let Some(own) = runtimes_of(config, version).and_then(|runtimes| runtimes.get(HANDLER)) else {
        return Ok(false);
    };
    let passed = own.get("pod_annotations").and_then(Value::as_array).into_iter().flatten();
    let passes = passed.filter_map(Value::as_str).any(|pattern| pattern == format!("{PREFIX}*"));
    ensure!(
        passes && own.get("runtime_type").and_then(Value::as_str) == Some(RUNTIME),
        "{} has a runtime `{HANDLER}` of its own; remove it, or give it `runtime_type = \"{RUNTIME}\"` and `pod_annotations = [\"{PREFIX}*\"]`",
        path.display()
    );
    Ok(true)
}

/// Whether our part of `text` is what defines runc.
pub fn has_runc(text: &str) -> bool {
    text.contains(&format!("{BEGIN}{RUNC}"))
}

/// `text` without our part.
pub fn strip(text: &str) -> String {
    let around =
        text.split_once(BEGIN).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    around.map_or(text.into(), |(before, after)| {
        let joint = if before.ends_with('\n') || after.is_empty() { "" } else { "\n" };
        format!("{before}{joint}{after}")
    })
}

/// `text` with our part, which stays where it is if it is up to date.
pub fn add(text: &str, version: i64, with_runc: bool) -> String {
    let runtimes = format!("plugins.\"{}\".containerd.runtimes", plugin(version));
    let runc = if with_runc { RUNC } else { "" };
    let part = format!(
        "{BEGIN}{runc}[{runtimes}.{HANDLER}]\n  runtime_type = \"{RUNTIME}\"\n  pod_annotations = [\"{PREFIX}*\"]\n{END}"
    );
    if text.contains(&part) { text.into() } else { strip(text) + &part }
}

pub fn drop_in(path: PathBuf, version: i64) -> Result<Change> {
    let text = change::read(&path)?.unwrap_or_else(|| format!("{MADE}version = {version}\n"));
    Ok(Change::text(path, add(&text, version, false)))
}

/// Takes our part out of each of `files`, and removes one that then has only what we began it with.
pub fn remove_from(files: impl IntoIterator<Item = PathBuf>) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for path in files {
        let text = change::read(&path)?.unwrap_or_default();
        let is_default = |line: &str| {
            line.trim_start().starts_with("default_runtime_name") && line.contains(HANDLER)
        };
        ensure!(
            !text.lines().any(is_default),
            "`{HANDLER}` is the `default_runtime_name` in {}; change that first",
            path.display()
        );
        if !text.contains(BEGIN) {
            continue;
        }
        let mut rest = strip(&text);
        // The user has since added runtimes, or options for runc, that rest on it.
        if has_runc(&text) && rest.contains(".runtimes.") {
            rest = format!("{rest}\n{RUNC}");
        }
        let is_ours = rest.strip_prefix(MADE).is_some_and(|rest| rest.lines().count() == 1);
        changes.push(if is_ours { Change::removal(path) } else { Change::text(path, rest) });
    }
    Ok(changes)
}

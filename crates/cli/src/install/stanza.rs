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
    let path = path.display();
    let config: Table =
        text.parse().with_context(|| format!("{path} is not valid TOML; mend it first"))?;
    let is_number = config.get("version").is_none_or(Value::is_integer);
    ensure!(is_number, "`version` in {path} is not a whole number; write it without quotes");
    Ok(config)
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

pub fn disables_cri(config: &Table) -> bool {
    let disabled = config.get("disabled_plugins").and_then(Value::as_array).into_iter().flatten();
    disabled.filter_map(Value::as_str).any(|name| ["cri", plugin(2), plugin(3)].contains(&name))
}

/// Whether `config` has the runtime, and passes our annotations on to it.
pub fn has_runtime(config: &Table, version: i64) -> bool {
    runtimes_of(config, version).and_then(|runtimes| runtimes.get(HANDLER)).is_some_and(|runtime| {
        let passed = runtime.get("pod_annotations").and_then(Value::as_array).into_iter().flatten();
        passed.filter_map(Value::as_str).any(|pattern| pattern == format!("{PREFIX}*"))
            && runtime.get("runtime_type").and_then(Value::as_str) == Some(RUNTIME)
    })
}

/// Whether the user has added the runtime by hand. If so, it must be whole.
pub fn is_configured(path: &Path, config: &Table, version: i64) -> Result<bool> {
    if !runtimes_of(config, version).is_some_and(|runtimes| runtimes.contains_key(HANDLER)) {
        return Ok(false);
    }
    ensure!(
        has_runtime(config, version),
        "{} has a runtime `{HANDLER}` of its own; remove it, or give it `runtime_type = \"{RUNTIME}\"` and `pod_annotations = [\"{PREFIX}*\"]`",
        path.display()
    );
    Ok(true)
}

/// The text before our part, the part, and the text after it. An editor may have changed its line ends.
fn split(text: &str) -> Option<(&str, String, &str)> {
    ["\n", "\r\n"].into_iter().find_map(|line_end| {
        let (before, rest) = text.split_once(&BEGIN.replace('\n', line_end))?;
        let (part, after) = rest.split_once(END.trim_end())?;
        Some((before, part.replace(line_end, "\n"), after.strip_prefix(line_end).unwrap_or(after)))
    })
}

/// Whether `text` has our part.
pub fn is_in(text: &str) -> bool {
    split(text).is_some()
}

/// Whether our part of `text` is what defines runc.
pub fn has_runc(text: &str) -> bool {
    split(text).is_some_and(|(_, part, _)| part.starts_with(RUNC))
}

/// `text` without our part.
pub fn strip(text: &str) -> String {
    split(text).map_or(text.into(), |(before, _, after)| {
        let joint = if before.ends_with('\n') || after.is_empty() { "" } else { "\n" };
        format!("{before}{joint}{after}")
    })
}

/// Whether `text` has only what we began the file with.
fn is_ours(text: &str) -> bool {
    text.strip_prefix(MADE).is_some_and(|rest| rest.lines().count() == 1)
}

/// What our part says.
pub struct Stanza<'a> {
    pub version: i64,
    pub with_runc: bool,
    /// The shim, if containerd is not to look for it on its PATH.
    pub runtime_path: Option<&'a Path>,
}

impl Stanza<'_> {
    pub fn new(version: i64) -> Self {
        Self { version, with_runc: false, runtime_path: None }
    }

    /// `text` with our part, which stays where it is if it is up to date.
    pub fn add_to(&self, text: &str) -> String {
        let runtimes = format!("plugins.\"{}\".containerd.runtimes", plugin(self.version));
        let runc = if self.with_runc { RUNC } else { "" };
        let mut part = format!(
            "{runc}[{runtimes}.{HANDLER}]\n  runtime_type = \"{RUNTIME}\"\n  pod_annotations = [\"{PREFIX}*\"]\n"
        );
        if let Some(path) = self.runtime_path {
            part += &format!("  runtime_path = {}\n", Value::from(&*path.to_string_lossy()));
        }
        let is_current = split(text).is_some_and(|(_, present, _)| present == part);
        if is_current { text.into() } else { format!("{}{BEGIN}{part}{END}", strip(text)) }
    }

    pub fn drop_in(&self, path: PathBuf) -> Result<Change> {
        // A file of ours is begun anew, because an upgrade may have changed the version.
        let text = change::read(&path)?.filter(|text| !is_ours(&strip(text)));
        let text = text.unwrap_or_else(|| format!("{MADE}version = {}\n", self.version));
        Ok(Change::text(path, self.add_to(&text)))
    }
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
        if !is_in(&text) {
            continue;
        }
        let mut rest = strip(&text);
        // The user has since added runtimes, or options for runc, that rest on it.
        if has_runc(&text) && rest.contains(".runtimes.") {
            rest = format!("{rest}\n{RUNC}");
        }
        changes.push(if is_ours(&rest) { Change::removal(path) } else { Change::text(path, rest) });
    }
    Ok(changes)
}

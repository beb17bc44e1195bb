//! Reads containerd configuration files, and adds or removes the block that defines the runtime.
//!
//! The block is appended to a file between two marker comments, so that the rest of the file stays
//! the same byte for byte.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};
use wasmlsm_policy::PREFIX;

use super::change::{self, Change};
use crate::support::runtime_names::{HANDLER, RUNTIME};

const BEGIN_MARKER: &str = "\n# wasmlsm: begin. `wasmlsm uninstall` removes this part.\n";
const END_MARKER: &str = "# wasmlsm: end\n";
const RUNC_SECTION: &str = "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc]\n  runtime_type = \"io.containerd.runc.v2\"\n";
/// The first line of a file that the installer created.
pub const CREATED_HEADER: &str = "# Made by `wasmlsm install`.\n";
/// The file name of the installer's drop-in.
pub const DROP_IN: &str = "wasmlsm.toml";

/// Returns the name of the plugin that lists the runtimes in a configuration of `version`.
pub fn runtimes_plugin(version: i64) -> &'static str {
    if version < 3 { "io.containerd.grpc.v1.cri" } else { "io.containerd.cri.v1.runtime" }
}

pub fn parse(path: &Path, text: &str) -> Result<Table> {
    let path = path.display();
    let config: Table =
        text.parse().with_context(|| format!("{path} is not valid TOML; fix it first"))?;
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
    config
        .get("plugins")?
        .get(runtimes_plugin(version))?
        .get("containerd")?
        .get("runtimes")?
        .as_table()
}

pub fn disables_cri(config: &Table) -> bool {
    let disabled = config.get("disabled_plugins").and_then(Value::as_array).into_iter().flatten();
    disabled
        .filter_map(Value::as_str)
        .any(|name| ["cri", runtimes_plugin(2), runtimes_plugin(3)].contains(&name))
}

/// Returns whether `config` defines the runtime and passes the wasmlsm annotations to it.
pub fn has_runtime(config: &Table, version: i64) -> bool {
    runtimes_of(config, version).and_then(|runtimes| runtimes.get(HANDLER)).is_some_and(|runtime| {
        let passed = runtime.get("pod_annotations").and_then(Value::as_array).into_iter().flatten();
        passed.filter_map(Value::as_str).any(|pattern| pattern == format!("{PREFIX}*"))
            && runtime.get("runtime_type").and_then(Value::as_str) == Some(RUNTIME)
    })
}

/// Returns whether the user has added the runtime by hand, and fails if that entry is incomplete.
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

/// Splits `text` into the text before the block, the block, and the text after it. CRLF is accepted
/// too, because an editor may have converted the line endings.
fn split(text: &str) -> Option<(&str, String, &str)> {
    ["\n", "\r\n"].into_iter().find_map(|line_end| {
        let (before, rest) = text.split_once(&BEGIN_MARKER.replace('\n', line_end))?;
        let (block, after) = rest.split_once(END_MARKER.trim_end())?;
        Some((before, block.replace(line_end, "\n"), after.strip_prefix(line_end).unwrap_or(after)))
    })
}

/// Returns whether `text` contains the block.
pub fn is_present(text: &str) -> bool {
    split(text).is_some()
}

/// Returns whether the block in `text` also defines the runc runtime.
pub fn defines_runc(text: &str) -> bool {
    split(text).is_some_and(|(_, block, _)| block.starts_with(RUNC_SECTION))
}

/// Returns `text` without the block.
pub fn strip(text: &str) -> String {
    split(text).map_or(text.into(), |(before, _, after)| {
        let separator = if before.ends_with('\n') || after.is_empty() { "" } else { "\n" };
        format!("{before}{separator}{after}")
    })
}

/// Returns whether `text` has only the two lines with which the installer starts a new file.
fn has_only_header(text: &str) -> bool {
    text.strip_prefix(CREATED_HEADER).is_some_and(|rest| rest.lines().count() == 1)
}

/// The settings from which the block is written.
pub struct ConfigBlock<'a> {
    pub version: i64,
    /// Whether to define runc too, for a containerd that would otherwise drop its default runtime.
    pub with_runc: bool,
    /// The path of the shim, if containerd should not search its PATH for it.
    pub runtime_path: Option<&'a Path>,
}

impl ConfigBlock<'_> {
    pub fn new(version: i64) -> Self {
        Self { version, with_runc: false, runtime_path: None }
    }

    /// Returns `text` with the block at its end. A block that is already up to date is not moved.
    pub fn add_to(&self, text: &str) -> String {
        let runtimes = format!("plugins.\"{}\".containerd.runtimes", runtimes_plugin(self.version));
        let runc = if self.with_runc { RUNC_SECTION } else { "" };
        let mut block = format!(
            "{runc}[{runtimes}.{HANDLER}]\n  runtime_type = \"{RUNTIME}\"\n  pod_annotations = [\"{PREFIX}*\"]\n"
        );
        if let Some(path) = self.runtime_path {
            block += &format!("  runtime_path = {}\n", Value::from(&*path.to_string_lossy()));
        }
        let is_current = split(text).is_some_and(|(_, present, _)| present == block);
        if is_current {
            text.into()
        } else {
            format!("{}{BEGIN_MARKER}{block}{END_MARKER}", strip(text))
        }
    }

    /// Returns the change that writes the block to the drop-in at `path`.
    pub fn drop_in(&self, path: PathBuf) -> Result<Change> {
        // A file that has only the installer's lines is written afresh, because an upgrade of
        // containerd may have changed the configuration version.
        let text = change::read(&path)?.filter(|text| !has_only_header(&strip(text)));
        let text = text.unwrap_or_else(|| format!("{CREATED_HEADER}version = {}\n", self.version));
        Ok(Change::text(path, self.add_to(&text)))
    }
}

/// Returns the changes that remove the block from each of `files`. A file that the installer
/// created is deleted if the user has added nothing to it.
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
        if !is_present(&text) {
            continue;
        }
        let mut remaining = strip(&text);
        // Keep the definition of runc if the user has since added runtimes or runc options that
        // depend on it.
        if defines_runc(&text) && remaining.contains(".runtimes.") {
            remaining = format!("{remaining}\n{RUNC_SECTION}");
        }
        changes.push(if has_only_header(&remaining) {
            Change::removal(path)
        } else {
            Change::text(path, remaining)
        });
    }
    Ok(changes)
}

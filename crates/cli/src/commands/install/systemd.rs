//! Reads the flags and environment of the systemd units that start a target, and restarts them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::root::Root;

/// The directories that contain unit files, highest precedence first.
const UNIT_DIRECTORIES: [&str; 5] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

/// The settings of one service, with its drop-ins and environment files applied.
#[derive(Default)]
pub struct Unit {
    pub name: String,
    /// The program and arguments in `ExecStart`, with variables expanded.
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
}

/// Loads the node's services whose names match one of `patterns`.
pub fn units(root: &Root, patterns: &[&str]) -> Result<Vec<Unit>> {
    let files = patterns.iter().map(|pattern| unit_files(root, &format!("{pattern}.service")));
    let files = files.collect::<Result<Vec<_>>>()?;
    files.iter().flatten().map(|file| Unit::load(root, file)).collect()
}

/// Returns the names of `units`, or `defaults` if no unit was found on the node.
pub fn service_names(units: &[Unit], defaults: &[&str]) -> Vec<String> {
    let mut names = Vec::from_iter(units.iter().map(|unit| unit.name.clone()));
    if names.is_empty() {
        names.extend(defaults.iter().map(|name| (*name).into()));
    }
    names
}

/// Returns the value that `from_unit` finds in the units, and fails if the units disagree.
pub fn common_setting(
    units: &[Unit],
    from_unit: impl Fn(&Unit) -> Result<Option<String>>,
) -> Result<Option<String>> {
    let mut found: Option<(&str, String)> = None;
    for unit in units {
        let Some(value) = from_unit(unit)? else { continue };
        let (name, first) = found.get_or_insert((&unit.name, value.clone()));
        ensure!(*first == value, "{name} uses {first}, and {} uses {value}", unit.name);
    }
    Ok(found.map(|(_, value)| value))
}

/// A service, and the `systemctl` command that makes it reread its configuration.
pub struct Service {
    systemctl: PathBuf,
    verb: &'static str,
    name: String,
}

impl Service {
    /// Selects the service: the only one in `names`, or the active one if there are several.
    pub fn find(root: &Root, verb: &'static str, names: &[String]) -> Result<Self> {
        let systemctl = root.find_program("systemctl");
        let systemctl = systemctl.context("this node has no systemctl; leave out `--restart`")?;
        let is_selected = |name: &&String| {
            names.len() == 1 || root.run(&systemctl, &["--quiet", "is-active", name]).is_ok()
        };
        let name = names.iter().find(is_selected).cloned().with_context(|| {
            format!("none of {} is active; start one, or leave out `--restart`", names.join(", "))
        })?;
        Ok(Self { systemctl, verb, name })
    }

    pub fn restart(&self, root: &Root) -> Result<()> {
        root.run(&self.systemctl, &[self.verb, &self.name]).map(drop)
    }
}

/// Returns, for each file name that matches `pattern`, the unit file that takes precedence.
fn unit_files(root: &Root, pattern: &str) -> Result<Vec<PathBuf>> {
    let mut by_name = BTreeMap::new();
    for directory in UNIT_DIRECTORIES {
        for path in root.glob(&Path::new(directory).join(pattern))? {
            by_name.entry(path.file_name().map(ToOwned::to_owned)).or_insert(path);
        }
    }
    Ok(by_name.into_values().collect())
}

impl Unit {
    fn load(root: &Root, file: &Path) -> Result<Self> {
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let drop_ins = unit_files(root, &format!("{name}.service.d/*.conf"))?;
        let mut unit = Self { name, ..Self::default() };
        let mut environment_files = Vec::new();
        for path in [file.to_owned()].into_iter().chain(drop_ins) {
            for (key, value) in assignments(&root.read(&path)?.unwrap_or_default()) {
                let value = value.replace("%N", &unit.name);
                let words = || {
                    shlex::split(&value).with_context(|| {
                        format!("`{key}` in {} has an open quote; fix it first", path.display())
                    })
                };
                match key.as_str() {
                    "ExecStart" => unit.command = words()?,
                    "Environment" => unit.environment.extend(assignments(&words()?.join("\n"))),
                    "EnvironmentFile" => environment_files.push(value),
                    _ => {}
                }
            }
        }
        for path in environment_files.iter().filter(|path| !path.is_empty()) {
            let text = root.read(path.trim_start_matches('-'))?.unwrap_or_default();
            let unquoted =
                |(key, value): (_, String)| (key, value.trim_matches(['"', '\'']).into());
            unit.environment.extend(assignments(&text).into_iter().map(unquoted));
        }
        unit.command = unit.command.iter().flat_map(|word| unit.expand(word)).collect();
        Ok(unit)
    }

    /// Expands variables as systemd does: `$NAME` is split into words, and `${NAME}` stays one
    /// word.
    fn expand(&self, word: &str) -> Vec<String> {
        if let Some(value) = word.strip_prefix('$').and_then(|name| self.environment.get(name)) {
            return shlex::split(value).unwrap_or_default();
        }
        let replace = |word: String, (name, value): (_, &String)| {
            word.replace(&format!("${{{name}}}"), value)
        };
        vec![self.environment.iter().fold(word.into(), replace)]
    }

    /// Returns the last value given for a flag with one of `names`. Go programs accept one dash or
    /// two.
    pub fn flag(&self, names: &[&str]) -> Option<String> {
        self.command.iter().enumerate().rev().find_map(|(index, word)| {
            let flag = word.strip_prefix('-')?.trim_start_matches('-');
            match flag.split_once('=') {
                Some((name, value)) => names.contains(&name).then(|| value.into()),
                None => self.command.get(index + 1).filter(|_| names.contains(&flag)).cloned(),
            }
        })
    }
}

/// Parses each `KEY=VALUE` in a unit or environment file, after joining continued lines.
fn assignments(text: &str) -> Vec<(String, String)> {
    // systemd also treats a lone carriage return as the end of a line.
    let text = text.replace("\r\n", "\n");
    let lines =
        text.split(['\n', '\r']).map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    let joined = lines.map(|line| format!("{line}\n")).collect::<String>().replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect()
}

//! The systemd units that start a target: their flags and environment, and restarting them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::root::Root;

/// In systemd's order of precedence.
const UNIT_DIRECTORIES: [&str; 5] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

#[derive(Default)]
pub struct Unit {
    pub name: String,
    /// The words of `ExecStart`, with variables expanded.
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
}

/// The node's services whose names match one of `patterns`.
pub fn units(root: &Root, patterns: &[&str]) -> Result<Vec<Unit>> {
    let files = patterns.iter().map(|pattern| unit_files(root, &format!("{pattern}.service")));
    let files = files.collect::<Result<Vec<_>>>()?;
    files.iter().flatten().map(|file| Unit::load(root, file)).collect()
}

/// The value that the units give a setting. It is an error if they disagree.
pub fn setting(
    units: &[Unit],
    of_unit: impl Fn(&Unit) -> Result<Option<String>>,
) -> Result<Option<String>> {
    let mut found: Option<(&str, String)> = None;
    for unit in units {
        let Some(value) = of_unit(unit)? else { continue };
        let (name, first) = found.get_or_insert((&unit.name, value.clone()));
        ensure!(*first == value, "{name} uses {first}, and {} uses {value}", unit.name);
    }
    Ok(found.map(|(_, value)| value))
}

/// One service, and how it is made to read its configuration again.
pub struct Service {
    systemctl: PathBuf,
    verb: &'static str,
    name: String,
}

impl Service {
    /// The only one of `names`, or the one that is active.
    pub fn find(root: &Root, verb: &'static str, names: &[String]) -> Result<Self> {
        let systemctl = root.find_program("systemctl");
        let systemctl = systemctl.context("this node has no systemctl; leave out `--restart`")?;
        let is_meant = |name: &&String| {
            names.len() == 1 || root.run(&systemctl, &["--quiet", "is-active", name]).is_ok()
        };
        let name = names.iter().find(is_meant).cloned().with_context(|| {
            format!("none of {} is active; start one, or leave out `--restart`", names.join(", "))
        })?;
        Ok(Self { systemctl, verb, name })
    }

    pub fn restart(&self, root: &Root) -> Result<()> {
        root.run(&self.systemctl, &[self.verb, &self.name]).map(drop)
    }
}

/// For each file name that matches `pattern`, the file that takes precedence.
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
                        format!("`{key}` in {} has an open quote; mend it first", path.display())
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

    /// `$NAME` is split into words, and `${NAME}` stays within its word.
    fn expand(&self, word: &str) -> Vec<String> {
        if let Some(value) = word.strip_prefix('$').and_then(|name| self.environment.get(name)) {
            return shlex::split(value).unwrap_or_default();
        }
        let replace = |word: String, (name, value): (_, &String)| {
            word.replace(&format!("${{{name}}}"), value)
        };
        vec![self.environment.iter().fold(word.into(), replace)]
    }

    /// The last value of a flag with one of `names`. Go programs take one dash or two.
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

/// Each `KEY=VALUE` of a unit or an environment file, with continued lines joined.
fn assignments(text: &str) -> Vec<(String, String)> {
    // To systemd a carriage return alone ends a line too.
    let text = text.replace("\r\n", "\n");
    let lines =
        text.split(['\n', '\r']).map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    let joined = lines.map(|line| format!("{line}\n")).collect::<String>().replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect()
}

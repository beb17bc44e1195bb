//! Finds the data directory that k3s or RKE2 is configured to use.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_saphyr::options::DuplicateKeyPolicy;

use crate::commands::install::root::Root;
use crate::commands::install::systemd::{self, Unit};

/// The part of `config.yaml` that is used here. Its keys are the names of command-line flags.
#[derive(Deserialize)]
struct Settings {
    #[serde(rename = "data-dir", alias = "d")]
    data_dir: Option<String>,
}

/// Returns the configured data directory. A flag takes precedence over the configuration files,
/// which take precedence over the environment.
pub fn data_dir(root: &Root, name: &str, units: &[Unit]) -> Result<Option<PathBuf>> {
    let from_unit = |unit: &Unit| {
        let variable =
            |suffix| unit.environment.get(&format!("{}_{suffix}", name.to_uppercase())).cloned();
        if let Some(directory) = unit.flag(&["data-dir", "d"]) {
            return Ok(Some(directory));
        }
        let file = variable("CONFIG_FILE").or_else(|| unit.flag(&["config", "c"]));
        let file = file.unwrap_or_else(|| format!("/etc/rancher/{name}/config.yaml"));
        Ok(from_files(root, &file)?.or_else(|| variable("DATA_DIR")))
    };
    let found = match units {
        [] => from_unit(&Unit::default())?,
        units => systemd::common_setting(units, from_unit)?,
    };
    let found = found.filter(|directory| !directory.is_empty()).map(PathBuf::from);
    if let Some(directory) = &found {
        ensure!(directory.is_absolute(), "`{}` is not an absolute path", directory.display());
    }
    Ok(found)
}

/// Returns the last `data-dir` that is set in `file` or in the drop-ins in `file.d`.
fn from_files(root: &Root, file: &str) -> Result<Option<String>> {
    let is_yaml = |path: &PathBuf| {
        path.extension().is_some_and(|extension| {
            extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
        })
    };
    let drop_ins = root.glob(&Path::new(&format!("{file}.d")).join("*"))?;
    let mut found = None;
    for path in [file.into()].into_iter().chain(drop_ins.into_iter().filter(is_yaml)) {
        let text = root.read(&path)?.unwrap_or_default();
        // As in k3s, a key may be repeated, and only the first document counts.
        let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
        let documents: Vec<Settings> = serde_saphyr::from_multiple_with_options(&text, options)
            .with_context(|| format!("{} is not valid", root.resolve(&path).display()))?;
        found = documents.into_iter().next().and_then(|first| first.data_dir).or(found);
    }
    Ok(found)
}

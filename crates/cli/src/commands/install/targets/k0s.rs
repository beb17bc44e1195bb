//! Configures k0s, which rewrites containerd's configuration at each start unless the operator has
//! removed the line that marks the file as managed.
//!
//! With containerd 2, that configuration imports the drop-ins. With containerd 1, k0s merges their
//! CRI sections into one file, which the configuration imports.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::containerd;
use crate::commands::install::change::Change;
use crate::commands::install::config_block::{self, ConfigBlock};
use crate::commands::install::layout::{ExpectedConfig, InstallPlan, Layout, Target};
use crate::commands::install::root::Root;
use crate::commands::install::systemd::{self, service_names};

const DROP_IN_DIRECTORY: &str = "/etc/k0s/containerd.d";
const MERGED_CONFIG: &str = "/run/k0s/containerd-cri.toml";
/// The first line of a configuration that k0s will overwrite.
const MANAGED_HEADER: &str = "# k0s_managed=true";
const SERVICES: [&str; 2] = ["k0sworker", "k0scontroller"];

pub fn locate(root: &Root, data_dir: Option<&Path>) -> Result<Layout> {
    let units = systemd::units(root, &SERVICES)?;
    let data_dir = match data_dir {
        Some(given) => given.into(),
        None => systemd::common_setting(&units, |unit| Ok(unit.flag(&["data-dir"])))
            .context("cannot determine k0s's data directory, so give `--data-dir`")?
            .map_or("/var/lib/k0s".into(), PathBuf::from),
    };
    Ok(Layout {
        target: Target::K0s,
        config: "/etc/k0s/containerd.toml".into(),
        program: Some(data_dir.join("bin/containerd")).filter(|path| root.resolve(path).exists()),
        socket: "/run/k0s/containerd.sock".into(),
        services: service_names(&units, &SERVICES),
    })
}

pub fn plan_install(root: &Root, layout: &Layout) -> Result<InstallPlan> {
    let path = root.resolve(&layout.config);
    let text = root.read(&layout.config)?.with_context(|| {
        format!("{} does not exist; start k0s once first, as a worker", path.display())
    })?;
    if text.lines().next() != Some(MANAGED_HEADER) {
        return containerd::plan_install(root, &layout.config);
    }
    let version = config_block::version_of(&config_block::parse(&path, &text)?);
    let mut is_configured = false;
    for drop_in in root.glob(&Path::new(DROP_IN_DIRECTORY).join("*.toml"))? {
        let (path, text) = (root.resolve(&drop_in), root.read(&drop_in)?.unwrap_or_default());
        let config = config_block::parse(&path, &config_block::strip(&text))?;
        is_configured |= config_block::is_configured(&path, &config, version)?;
    }
    let block = ConfigBlock::new(version);
    let change = (!is_configured).then(|| block.drop_in(drop_in_path(root))).transpose()?;
    if version > 2 {
        return Ok(InstallPlan::new(change, ExpectedConfig::MainFile));
    }
    let expected_config = match root.read(MERGED_CONFIG)? {
        Some(merged) if !is_configured => {
            let has_runtime = config_block::has_runtime(
                &config_block::parse(&root.resolve(MERGED_CONFIG), &merged)?,
                2,
            );
            let text = if has_runtime { merged } else { block.add_to(&merged) };
            ExpectedConfig::Generated { path: MERGED_CONFIG.into(), text }
        }
        _ => ExpectedConfig::Unknown,
    };
    Ok(InstallPlan::new(change, expected_config))
}

pub fn plan_uninstall(root: &Root, layout: &Layout) -> Result<Vec<Change>> {
    let text = root.read(&layout.config)?.unwrap_or_default();
    let is_managed = text.lines().next() == Some(MANAGED_HEADER);
    let mut changes =
        if is_managed { Vec::new() } else { containerd::plan_uninstall(root, &layout.config)? };
    let drop_ins = root.glob(&Path::new(DROP_IN_DIRECTORY).join("*.toml"))?;
    let mut others = Vec::from_iter(drop_ins.iter().map(|path| root.resolve(path)));
    others.retain(|path| changes.iter().all(|change| change.path() != path));
    changes.extend(config_block::remove_from(others)?);
    Ok(changes)
}

fn drop_in_path(root: &Root) -> PathBuf {
    root.resolve(Path::new(DROP_IN_DIRECTORY).join(config_block::DROP_IN))
}

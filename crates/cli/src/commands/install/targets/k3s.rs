//! Configures k3s and RKE2, which is built on k3s. Both regenerate containerd's configuration at
//! each start.
//!
//! They render the first of `config-v3.toml.tmpl` and `config.toml.tmpl` that exists, or else a
//! built-in template. A release with containerd 1 reads only `config.toml.tmpl`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::k3s_settings;
use crate::commands::install::change::{self, Change};
use crate::commands::install::config_block::{self, ConfigBlock, DROP_IN};
use crate::commands::install::layout::{ExpectedConfig, InstallPlan, Layout, Target};
use crate::commands::install::root::Root;
use crate::commands::install::systemd::{self, service_names};
use crate::support::runtime_names::{HANDLER, SHIM};

const GENERATED_CONFIG: &str = "agent/etc/containerd/config.toml";
const DROP_IN_DIRECTORY: &str = "config-v3.toml.d";
const TEMPLATE_V3: &str = "config-v3.toml.tmpl";
const TEMPLATE_V2: &str = "config.toml.tmpl";

pub fn locate(root: &Root, target: Target, data_dir: Option<&Path>) -> Result<Layout> {
    let name = target.name();
    let (patterns, default_services): (&[&str], _) = match target {
        Target::Rke2 => (&["rke2-server", "rke2-agent"], ["rke2-server", "rke2-agent"]),
        // k3s's install script can be asked to name the service `k3s-NAME`.
        _ => (&["k3s", "k3s-*"], ["k3s", "k3s-agent"]),
    };
    let mut units = systemd::units(root, patterns)?;
    units.retain(|unit| unit.command.iter().any(|word| word == "server" || word == "agent"));
    let default = Path::new("/var/lib/rancher").join(&name);
    let data_dir = match data_dir {
        Some(given) => given.into(),
        None => k3s_settings::data_dir(root, &name, &units)
            .with_context(|| {
                format!("cannot determine {name}'s data directory, so give `--data-dir`")
            })?
            .unwrap_or(default.clone()),
    };
    // k3s does not unpack its binaries into a custom data directory if the default one has them.
    let programs = [&data_dir, &default].map(|base| base.join(bin_directory(target)));
    Ok(Layout {
        target,
        config: data_dir.join(GENERATED_CONFIG),
        program: programs
            .map(|bin| bin.join("containerd"))
            .into_iter()
            .find(|path| root.resolve(path).exists()),
        socket: "/run/k3s/containerd/containerd.sock".into(),
        services: service_names(&units, &default_services),
    })
}

/// Returns the directory, relative to the data directory, that comes first on containerd's PATH. It
/// is reached through a symlink that points to a different directory for each release.
fn bin_directory(target: Target) -> &'static str {
    if target == Target::Rke2 { "bin" } else { "data/current/bin" }
}

/// Returns the paths for a copy of the shim and for a symlink to it on containerd's PATH.
///
/// The `killall` scripts stop only the shims that run from `DATA_DIR/data/*/bin`. The copy gets a
/// separate directory there, so that it survives an upgrade, and pods reach it through
/// `runtime_path`. The symlink serves clients that give the runtime type themselves, such as `ctr`.
pub fn shim_copy(layout: &Layout) -> Option<(PathBuf, PathBuf)> {
    let program =
        layout.program.as_ref().filter(|_| matches!(layout.target, Target::K3s | Target::Rke2))?;
    let depth = Path::new(bin_directory(layout.target)).components().count();
    let data_dir = program.ancestors().nth(depth + 1)?;
    Some((data_dir.join("data/wasmlsm/bin").join(SHIM), program.with_file_name(SHIM)))
}

pub fn plan_install(root: &Root, layout: &Layout) -> Result<InstallPlan> {
    let shim_copy = shim_copy(layout);
    let runtime_path = shim_copy.as_ref().map(|(copy, _)| copy.as_path());
    let plan = configure(root, layout, runtime_path)?;
    Ok(InstallPlan { shim_copy, ..plan })
}

/// Plans a drop-in if the generated configuration imports drop-ins, and otherwise a change to the
/// template that the distribution reads.
fn configure(root: &Root, layout: &Layout, runtime_path: Option<&Path>) -> Result<InstallPlan> {
    let file = |name: &str| root.resolve(layout.config.with_file_name(name));
    let (path, distribution) = (root.resolve(&layout.config), layout.target.name());
    let generated_text = change::read(&path)?.with_context(|| {
        format!(
            "{} does not exist; start {distribution} once first, or give its `--data-dir`",
            path.display()
        )
    })?;
    let generated = config_block::parse(&path, &config_block::strip(&generated_text))?;
    let generated_version = config_block::version_of(&generated);
    if config_block::is_configured(&path, &generated, generated_version)? {
        return Ok(InstallPlan::default());
    }
    let block = |version| ConfigBlock { runtime_path, ..ConfigBlock::new(version) };

    let (template_v3, template_v2) =
        (change::read(&file(TEMPLATE_V3))?, change::read(&file(TEMPLATE_V2))?);
    let is_in_template =
        template_v3.iter().chain(&template_v2).any(|text| config_block::is_present(text));
    if !is_in_template
        && config_block::imports_of(&generated)
            .any(|pattern| pattern.ends_with(&format!("{DROP_IN_DIRECTORY}/*.toml")))
    {
        let drop_in =
            block(generated_version).drop_in(file(&format!("{DROP_IN_DIRECTORY}/{DROP_IN}")))?;
        return Ok(InstallPlan::new([drop_in], ExpectedConfig::MainFile));
    }
    ensure!(
        generated_version >= 2,
        "{} is of version 1; rewrite its template for version 2 or later",
        path.display()
    );
    let new_template = format!("{}{{{{ template \"base\" . }}}}\n", config_block::CREATED_HEADER);
    let (name, text, version) = match (template_v3, template_v2) {
        (Some(text), _) if generated_version > 2 => (TEMPLATE_V3, text, generated_version),
        // Edit the existing old template, because creating a v3 template would make k3s ignore it.
        (_, Some(text)) => (TEMPLATE_V2, text.clone(), template_version(&text).unwrap_or(2)),
        (unread, None) => {
            ensure!(
                unread.is_none(),
                "{distribution} has not read {TEMPLATE_V3}; restart it, or remove that file if {distribution} is too old to read it"
            );
            (
                if generated_version > 2 { TEMPLATE_V3 } else { TEMPLATE_V2 },
                new_template,
                generated_version,
            )
        }
    };
    // A second definition of the runtime would make the rendered file invalid, and k3s would not
    // start.
    let is_heading = |line: &str| {
        line.trim_start().starts_with('[')
            && line.replace(['"', '\''], "").contains(&format!("runtimes.{HANDLER}]"))
    };
    ensure!(
        !config_block::strip(&text).lines().any(is_heading),
        "{name} has a runtime `{HANDLER}` that {distribution} has not read yet; restart {distribution}"
    );
    // If the versions differ, the generated file was not rendered from this template.
    let expected_config = match version == generated_version {
        true => ExpectedConfig::Generated {
            path: layout.config.clone(),
            text: block(version).add_to(&generated_text),
        },
        false => ExpectedConfig::Unknown,
    };
    Ok(InstallPlan::new([Change::text(file(name), block(version).add_to(&text))], expected_config))
}

pub fn plan_uninstall(root: &Root, layout: &Layout) -> Result<Vec<Change>> {
    let file = |name: &str| layout.config.with_file_name(name);
    let drop_ins = root.glob(&file(DROP_IN_DIRECTORY).join("*.toml"))?;
    let files = drop_ins.into_iter().chain([file(TEMPLATE_V3), file(TEMPLATE_V2)]);
    config_block::remove_from(files.map(|path| root.resolve(path)))
}

/// Returns the `version` that a template sets. Each line is parsed alone, because a template as a
/// whole is not valid TOML.
fn template_version(template: &str) -> Option<i64> {
    template.lines().find_map(|line| line.parse::<toml::Table>().ok()?.get("version")?.as_integer())
}

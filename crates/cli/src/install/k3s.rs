//! k3s, and RKE2, which is built on it. They write containerd's configuration anew at each start.
//!
//! They render the first of `config-v3.toml.tmpl` and `config.toml.tmpl` that exists, or else a
//! template of their own. A release with containerd 1 knows only the second.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::change::{self, Change};
use super::root::Root;
use super::stanza::{self, DROP_IN, Stanza};
use super::target::{Edit, Layout, Outcome, Target, service_names};
use super::{HANDLER, k3s_settings, service};
use crate::doctor::SHIM;

const GENERATED: &str = "agent/etc/containerd/config.toml";
const DROP_INS: &str = "config-v3.toml.d";
const TEMPLATE_3: &str = "config-v3.toml.tmpl";
const TEMPLATE_2: &str = "config.toml.tmpl";

pub fn locate(root: &Root, target: Target, data_dir: Option<&Path>) -> Result<Layout> {
    let name = target.name();
    let (patterns, usual): (&[&str], _) = match target {
        Target::Rke2 => (&["rke2-server", "rke2-agent"], ["rke2-server", "rke2-agent"]),
        // Its installer names the service `k3s-NAME` on request.
        _ => (&["k3s", "k3s-*"], ["k3s", "k3s-agent"]),
    };
    let mut units = service::units(root, patterns)?;
    units.retain(|unit| unit.command.iter().any(|word| word == "server" || word == "agent"));
    let default = Path::new("/var/lib/rancher").join(&name);
    let data_dir = match data_dir {
        Some(given) => given.into(),
        None => k3s_settings::data_dir(root, &name, &units)
            .with_context(|| format!("cannot tell {name}'s data directory, so give `--data-dir`"))?
            .unwrap_or(default.clone()),
    };
    // k3s unpacks no programs into its data directory if the default one has them already.
    let programs = [&data_dir, &default].map(|base| base.join(programs_in_data_dir(target)));
    Ok(Layout {
        target,
        config: data_dir.join(GENERATED),
        program: programs
            .map(|bin| bin.join("containerd"))
            .into_iter()
            .find(|path| root.at(path).exists()),
        socket: "/run/k3s/containerd/containerd.sock".into(),
        services: service_names(&units, &usual),
    })
}

/// The directory that comes first on containerd's PATH. Each release has its own behind a symlink.
fn programs_in_data_dir(target: Target) -> &'static str {
    if target == Target::Rke2 { "bin" } else { "data/current/bin" }
}

/// The place for a copy of the shim, and for a symlink to it on containerd's PATH.
///
/// The `killall` scripts end the shims that run from `DATA_DIR/data/*/bin`. The copy has a
/// directory of its own there, so that it outlasts an upgrade, and `runtime_path` names it for
/// pods. The symlink is for clients that name the runtime themselves, such as `ctr`.
pub fn shim_copy(layout: &Layout) -> Option<(PathBuf, PathBuf)> {
    let program =
        layout.program.as_ref().filter(|_| matches!(layout.target, Target::K3s | Target::Rke2))?;
    let depth = Path::new(programs_in_data_dir(layout.target)).components().count();
    let data_dir = program.ancestors().nth(depth + 1)?;
    Some((data_dir.join("data/wasmlsm/bin").join(SHIM), program.with_file_name(SHIM)))
}

pub fn add(root: &Root, layout: &Layout) -> Result<Edit> {
    let shim_copy = shim_copy(layout);
    let runtime_path = shim_copy.as_ref().map(|(copy, _)| copy.as_path());
    let edit = configure(root, layout, runtime_path)?;
    Ok(Edit { shim_copy, ..edit })
}

fn configure(root: &Root, layout: &Layout, runtime_path: Option<&Path>) -> Result<Edit> {
    let file = |name: &str| root.at(layout.config.with_file_name(name));
    let (path, distribution) = (root.at(&layout.config), layout.target.name());
    let generated_text = change::read(&path)?.with_context(|| {
        format!(
            "{} does not exist; start {distribution} once first, or give its `--data-dir`",
            path.display()
        )
    })?;
    let generated = stanza::parse(&path, &stanza::strip(&generated_text))?;
    let generated_version = stanza::version_of(&generated);
    if stanza::is_configured(&path, &generated, generated_version)? {
        return Ok(Edit::default());
    }
    let stanza = |version| Stanza { runtime_path, ..Stanza::new(version) };

    let (new, old) = (change::read(&file(TEMPLATE_3))?, change::read(&file(TEMPLATE_2))?);
    let is_in_template = new.iter().chain(&old).any(|text| stanza::is_in(text));
    if !is_in_template
        && stanza::imports_of(&generated)
            .any(|pattern| pattern.ends_with(&format!("{DROP_INS}/*.toml")))
    {
        let drop_in = stanza(generated_version).drop_in(file(&format!("{DROP_INS}/{DROP_IN}")))?;
        return Ok(Edit::new([drop_in], Outcome::Config));
    }
    ensure!(
        generated_version >= 2,
        "{} is of version 1; rewrite its template for version 2 or later",
        path.display()
    );
    let fresh = format!("{}{{{{ template \"base\" . }}}}\n", stanza::MADE);
    let (name, text, version) = match (new, old) {
        (Some(text), _) if generated_version > 2 => (TEMPLATE_3, text, generated_version),
        // A newer template would make k3s ignore this one.
        (_, Some(text)) => (TEMPLATE_2, text.clone(), stated_version(&text).unwrap_or(2)),
        (unread, None) => {
            ensure!(
                unread.is_none(),
                "{distribution} has not read {TEMPLATE_3}; restart it, or remove that file if it is too old to"
            );
            (if generated_version > 2 { TEMPLATE_3 } else { TEMPLATE_2 }, fresh, generated_version)
        }
    };
    // Twice would be an error in the rendered file, which keeps k3s from starting.
    let is_heading = |line: &str| {
        line.trim_start().starts_with('[')
            && line.replace(['"', '\''], "").contains(&format!("runtimes.{HANDLER}]"))
    };
    ensure!(
        !stanza::strip(&text).lines().any(is_heading),
        "{name} has a runtime `{HANDLER}` that {distribution} has not read yet; restart {distribution}"
    );
    // If the versions differ, the generated file was not rendered from this template.
    let outcome = match version == generated_version {
        true => Outcome::Generated {
            path: layout.config.clone(),
            text: stanza(version).add_to(&generated_text),
        },
        false => Outcome::Unknown,
    };
    Ok(Edit::new([Change::text(file(name), stanza(version).add_to(&text))], outcome))
}

pub fn remove(root: &Root, layout: &Layout) -> Result<Vec<Change>> {
    let file = |name: &str| layout.config.with_file_name(name);
    let drop_ins = root.glob(&file(DROP_INS).join("*.toml"))?;
    let files = drop_ins.into_iter().chain([file(TEMPLATE_3), file(TEMPLATE_2)]);
    stanza::remove_from(files.map(|path| root.at(path)))
}

fn stated_version(template: &str) -> Option<i64> {
    template.lines().find_map(|line| line.parse::<toml::Table>().ok()?.get("version")?.as_integer())
}

//! k0s, which writes containerd's configuration at each start unless the operator has taken it over.
//!
//! With containerd 2 that configuration imports the drop-ins. With containerd 1, k0s itself merges
//! their CRI sections into one file and imports that.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::change::Change;
use super::root::Root;
use super::stanza::{self, Stanza};
use super::target::{Edit, Layout, Outcome, Target, service_names};
use super::{containerd, service};

const DROP_INS: &str = "/etc/k0s/containerd.d";
const MERGED: &str = "/run/k0s/containerd-cri.toml";
/// The first line of a configuration that k0s will overwrite.
const MANAGED: &str = "# k0s_managed=true";
const SERVICES: [&str; 2] = ["k0sworker", "k0scontroller"];

pub fn locate(root: &Root, data_dir: Option<&Path>) -> Result<Layout> {
    let units = service::units(root, &SERVICES)?;
    let data_dir = match data_dir {
        Some(given) => given.into(),
        None => service::setting(&units, |unit| Ok(unit.flag(&["data-dir"])))
            .context("cannot tell k0s's data directory, so give `--data-dir`")?
            .map_or("/var/lib/k0s".into(), PathBuf::from),
    };
    Ok(Layout {
        target: Target::K0s,
        config: "/etc/k0s/containerd.toml".into(),
        program: Some(data_dir.join("bin/containerd")).filter(|path| root.at(path).exists()),
        socket: "/run/k0s/containerd.sock".into(),
        services: service_names(&units, &SERVICES),
    })
}

pub fn add(root: &Root, layout: &Layout) -> Result<Edit> {
    let path = root.at(&layout.config);
    let text = root.read(&layout.config)?.with_context(|| {
        format!("{} does not exist; start k0s once first, as a worker", path.display())
    })?;
    if text.lines().next() != Some(MANAGED) {
        return containerd::add(root, &layout.config);
    }
    let version = stanza::version_of(&stanza::parse(&path, &text)?);
    let mut is_configured = false;
    for drop_in in root.glob(&Path::new(DROP_INS).join("*.toml"))? {
        let (path, text) = (root.at(&drop_in), root.read(&drop_in)?.unwrap_or_default());
        let config = stanza::parse(&path, &stanza::strip(&text))?;
        is_configured |= stanza::is_configured(&path, &config, version)?;
    }
    let stanza = Stanza::new(version);
    let change = (!is_configured).then(|| stanza.drop_in(drop_in(root))).transpose()?;
    if version > 2 {
        return Ok(Edit::new(change, Outcome::Config));
    }
    let outcome = match root.read(MERGED)? {
        Some(merged) if !is_configured => {
            let has_runtime = stanza::has_runtime(&stanza::parse(&root.at(MERGED), &merged)?, 2);
            let text = if has_runtime { merged } else { stanza.add_to(&merged) };
            Outcome::Generated { path: MERGED.into(), text }
        }
        _ => Outcome::Unknown,
    };
    Ok(Edit::new(change, outcome))
}

pub fn remove(root: &Root, layout: &Layout) -> Result<Vec<Change>> {
    let text = root.read(&layout.config)?.unwrap_or_default();
    let is_managed = text.lines().next() == Some(MANAGED);
    let mut changes =
        if is_managed { Vec::new() } else { containerd::remove(root, &layout.config)? };
    let drop_ins = root.glob(&Path::new(DROP_INS).join("*.toml"))?;
    let mut others = Vec::from_iter(drop_ins.iter().map(|path| root.at(path)));
    others.retain(|path| changes.iter().all(|change| change.path() != path));
    changes.extend(stanza::remove_from(others)?);
    Ok(changes)
}

fn drop_in(root: &Root) -> PathBuf {
    root.at(Path::new(DROP_INS).join(stanza::DROP_IN))
}

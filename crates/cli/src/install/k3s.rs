//! k3s, which writes containerd's configuration anew at each start.
//!
//! It renders the first of `config-v3.toml.tmpl` and `config.toml.tmpl` that exists, or else a
//! template of its own. A k3s with containerd 1 knows only the second.

use anyhow::{Context, Result, ensure};

use super::change::{self, Change};
use super::stanza::{self, DROP_IN};
use super::{HANDLER, Root};

const FOLDER: &str = "/var/lib/rancher/k3s/agent/etc/containerd";
const GENERATED: &str = "config.toml";
const DROP_INS: &str = "config-v3.toml.d";
const TEMPLATE_3: &str = "config-v3.toml.tmpl";
const TEMPLATE_2: &str = "config.toml.tmpl";

pub fn add(root: &Root) -> Result<Vec<Change>> {
    let file = |name: &str| root.at(format!("{FOLDER}/{name}"));
    let path = file(GENERATED);
    let generated = change::read(&path)?
        .with_context(|| format!("{} does not exist; start k3s once first", path.display()))?;
    let generated = stanza::parse(&path, &stanza::strip(&generated))?;
    let version = stanza::version_of(&generated);
    if stanza::is_configured(&path, &generated, version)? {
        return Ok(Vec::new());
    }

    let (new, old) = (change::read(&file(TEMPLATE_3))?, change::read(&file(TEMPLATE_2))?);
    let is_in_template = new.iter().chain(&old).any(|text| stanza::strip(text) != *text);
    if !is_in_template
        && stanza::imports_of(&generated)
            .any(|pattern| pattern.ends_with(&format!("{DROP_INS}/*.toml")))
    {
        return Ok(vec![stanza::drop_in(file(&format!("{DROP_INS}/{DROP_IN}")), version)?]);
    }
    let fresh = format!("{}{{{{ template \"base\" . }}}}\n", stanza::MADE);
    let (name, text, version) = match (new, old) {
        (Some(text), _) if version > 2 => (TEMPLATE_3, text, version),
        // A newer template would make k3s ignore this one.
        (_, Some(text)) => (TEMPLATE_2, text.clone(), stated_version(&text).unwrap_or(2)),
        (unread, None) => {
            ensure!(
                unread.is_none(),
                "k3s has not read {TEMPLATE_3}; restart it, or remove that file if it is too old to"
            );
            (if version > 2 { TEMPLATE_3 } else { TEMPLATE_2 }, fresh, version)
        }
    };
    // Twice would be an error in the rendered file, which keeps k3s from starting.
    let is_heading = |line: &str| {
        line.trim_start().starts_with('[')
            && line.replace(['"', '\''], "").contains(&format!("runtimes.{HANDLER}]"))
    };
    ensure!(
        !stanza::strip(&text).lines().any(is_heading),
        "{name} has a runtime `{HANDLER}` that k3s has not read yet; restart k3s"
    );
    Ok(vec![Change::text(file(name), stanza::add(&text, version, false))])
}

pub fn remove(root: &Root) -> Result<Vec<Change>> {
    let file = |name: &str| root.at(format!("{FOLDER}/{name}"));
    stanza::remove_from([
        file(&format!("{DROP_INS}/{DROP_IN}")),
        file(TEMPLATE_3),
        file(TEMPLATE_2),
    ])
}

fn stated_version(template: &str) -> Option<i64> {
    template.lines().find_map(|line| line.parse::<toml::Table>().ok()?.get("version")?.as_integer())
}

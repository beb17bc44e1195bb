//! MicroK8s, which makes containerd's configuration from a template at each start.
//!
//! The template is TOML with a few `${VARIABLES}` in its strings, and the operator's to edit.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::change::Change;
use super::containerd;
use super::root::Root;
use super::target::{Edit, Layout, Outcome, Target};

const SNAP: &str = "/snap/microk8s/current";
const SNAP_DATA: &str = "/var/snap/microk8s/current";

fn template() -> PathBuf {
    Path::new(SNAP_DATA).join("args/containerd-template.toml")
}

pub fn locate(root: &Root) -> Layout {
    Layout {
        target: Target::Microk8s,
        config: Path::new(SNAP_DATA).join("args/containerd.toml"),
        program: Some(Path::new(SNAP).join("bin/containerd")).filter(|path| root.at(path).exists()),
        socket: "/var/snap/microk8s/common/run/containerd.sock".into(),
        services: vec!["snap.microk8s.daemon-containerd".into()],
    }
}

pub fn add(root: &Root, layout: &Layout) -> Result<Edit> {
    let template = template();
    let Some(before) = root.read(&template)? else {
        anyhow::bail!("{} does not exist; install MicroK8s first", root.at(template).display());
    };
    let snap = root.read(format!("{SNAP}/meta/snap.yaml"))?.unwrap_or_default();
    ensure!(
        !snap.lines().any(|line| line.trim_end() == "confinement: strict"),
        "this MicroK8s is strictly confined, so it cannot run a shim from outside its snap; install it with `--classic`"
    );
    let mut edit = containerd::add(root, &template)?;
    if let Outcome::Config = edit.outcome {
        let after =
            edit.configuration.iter().find_map(|change| change.text_for(&root.at(&template)));
        let text = render(after.unwrap_or(&before));
        edit.outcome = Outcome::Generated { path: layout.config.clone(), text };
    }
    Ok(edit)
}

pub fn remove(root: &Root) -> Result<Vec<Change>> {
    containerd::remove(root, &template())
}

/// `text` with the variables that name directories filled in.
pub fn render(text: &str) -> String {
    text.replace("${SNAP}", SNAP).replace("${SNAP_DATA}", SNAP_DATA)
}

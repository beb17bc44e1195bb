//! Configures MicroK8s, which generates containerd's configuration from a template at each start.
//!
//! The template is TOML with a few `${VARIABLES}` in its strings, and the operator may edit it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::containerd;
use super::snap::{self, SNAP, SNAP_DATA};
use crate::commands::install::change::Change;
use crate::commands::install::layout::{ExpectedConfig, InstallPlan, Layout, Target};
use crate::commands::install::root::Root;

fn template() -> PathBuf {
    Path::new(SNAP_DATA).join("args/containerd-template.toml")
}

pub fn locate(root: &Root) -> Layout {
    Layout {
        target: Target::Microk8s,
        config: Path::new(SNAP_DATA).join("args/containerd.toml"),
        program: Some(Path::new(SNAP).join("bin/containerd"))
            .filter(|path| root.resolve(path).exists()),
        socket: "/var/snap/microk8s/common/run/containerd.sock".into(),
        services: vec!["snap.microk8s.daemon-containerd".into()],
    }
}

pub fn plan_install(root: &Root, layout: &Layout) -> Result<InstallPlan> {
    let template = template();
    let Some(before) = root.read(&template)? else {
        anyhow::bail!(
            "{} does not exist; install MicroK8s first",
            root.resolve(template).display()
        );
    };
    let metadata = root.read(format!("{SNAP}/meta/snap.yaml"))?.unwrap_or_default();
    ensure!(
        !metadata.lines().any(|line| line.trim_end() == "confinement: strict"),
        "this MicroK8s is strictly confined, so it cannot run a shim from outside its snap; install it with `--classic`"
    );
    let mut plan = containerd::plan_install(root, &template)?;
    if let ExpectedConfig::MainFile = plan.expected_config {
        let after =
            plan.configuration.iter().find_map(|change| change.text_for(&root.resolve(&template)));
        let text = snap::expand_variables(after.unwrap_or(&before));
        plan.expected_config = ExpectedConfig::Generated { path: layout.config.clone(), text };
    }
    Ok(plan)
}

pub fn plan_uninstall(root: &Root) -> Result<Vec<Change>> {
    containerd::plan_uninstall(root, &template())
}

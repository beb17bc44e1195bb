//! Locates and configures each kind of target. This file dispatches to the target's module.

mod containerd;
mod docker;
mod k0s;
pub mod k3s;
mod k3s_settings;
mod microk8s;
mod snap;

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::change::{self, Change};
use super::layout::{ExpectedConfig, InstallPlan, Layout, Target};
use super::root::Root;

impl Target {
    /// Finds the target's paths on the node. `data_dir` overrides the distribution's settings.
    pub fn locate(self, root: &Root, data_dir: Option<&Path>) -> Result<Layout> {
        ensure!(
            data_dir.is_none() || matches!(self, Self::K3s | Self::Rke2 | Self::K0s | Self::Auto),
            "`--data-dir` is for k3s, rke2 and k0s; leave it out for {}",
            self.name()
        );
        match self {
            Self::Containerd => containerd::locate(root),
            Self::K3s | Self::Rke2 => k3s::locate(root, self, data_dir),
            Self::K0s => k0s::locate(root, data_dir),
            Self::Microk8s => Ok(microk8s::locate(root)),
            Self::Docker => Ok(docker::locate()),
            Self::Auto => match &distributions(root)?[..] {
                [] if data_dir.is_some() => bail!("`--data-dir` needs the target k3s, rke2 or k0s"),
                [] => Self::Containerd.locate(root, None),
                [found] => found.target.locate(root, data_dir),
                [first, second, ..] => bail!(
                    "this node has both {} and {}; name one as the target",
                    first.target.name(),
                    second.target.name()
                ),
            },
        }
    }
}

/// Returns the Kubernetes distributions that have generated a containerd configuration on this node.
pub fn distributions(root: &Root) -> Result<Vec<Layout>> {
    let layouts = Target::DISTRIBUTIONS.map(|target| target.locate(root, None));
    let mut layouts = layouts.into_iter().collect::<Result<Vec<_>>>()?;
    layouts.retain(|layout| !change::is_absent(&root.resolve(&layout.config)));
    Ok(layouts)
}

impl Layout {
    /// Plans the changes that add the runtime to the target. Nothing is written yet.
    pub fn plan_install(&self, root: &Root) -> Result<InstallPlan> {
        match self.target {
            Target::Containerd | Target::Auto => containerd::plan_install(root, &self.config),
            Target::K3s | Target::Rke2 => k3s::plan_install(root, self),
            Target::K0s => k0s::plan_install(root, self),
            Target::Microk8s => microk8s::plan_install(root, self),
            Target::Docker => {
                Ok(InstallPlan::new(docker::plan_install(root)?, ExpectedConfig::WithoutCri))
            }
        }
    }

    /// Plans the changes that remove the runtime from the target. Nothing is written yet.
    pub fn plan_uninstall(&self, root: &Root) -> Result<Vec<Change>> {
        match self.target {
            Target::Containerd | Target::Auto => containerd::plan_uninstall(root, &self.config),
            Target::K3s | Target::Rke2 => k3s::plan_uninstall(root, self),
            Target::K0s => k0s::plan_uninstall(root, self),
            Target::Microk8s => microk8s::plan_uninstall(root),
            Target::Docker => docker::plan_uninstall(root),
        }
    }
}

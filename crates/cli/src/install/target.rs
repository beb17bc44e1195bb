//! The things that can be given the runtime, and where each keeps its files on a node.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use super::change::{self, Change};
use super::root::Root;
use super::service::{Service, Unit};
use super::{containerd, docker, k0s, k3s, microk8s};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Target {
    Containerd,
    K3s,
    Rke2,
    K0s,
    Microk8s,
    Docker,
    /// The Kubernetes distribution that is found, or else `containerd`
    Auto,
}

/// The paths of one target, as the node sees them.
pub struct Layout {
    pub target: Target,
    /// The file that the daemon is started with. A distribution generates it.
    pub config: PathBuf,
    /// The target's containerd, if the node has it.
    pub program: Option<PathBuf>,
    pub socket: PathBuf,
    /// The services that may run it.
    pub services: Vec<String>,
}

/// What gives a target the runtime.
#[derive(Default)]
pub struct Edit {
    pub configuration: Vec<Change>,
    /// Where a further copy of the shim goes, and a symlink to that copy.
    pub shim_copy: Option<(PathBuf, PathBuf)>,
    pub outcome: Outcome,
}

/// What containerd will load once the changes are made.
#[derive(Default)]
pub enum Outcome {
    /// The file [`Layout::config`].
    #[default]
    Config,
    /// `text`, which the distribution will write to `path` when it next starts.
    Generated { path: PathBuf, text: String },
    /// Only the distribution can tell.
    Unknown,
    /// No CRI is involved, so there is no list of runtimes to ask for.
    WithoutCri,
}

impl Edit {
    pub fn new(configuration: impl IntoIterator<Item = Change>, outcome: Outcome) -> Self {
        Self { configuration: Vec::from_iter(configuration), shim_copy: None, outcome }
    }
}

impl Target {
    /// Those that bring a containerd of their own.
    pub const DISTRIBUTIONS: [Self; 4] = [Self::K3s, Self::Rke2, Self::K0s, Self::Microk8s];

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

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

/// The distributions that have configured a containerd on this node.
pub fn distributions(root: &Root) -> Result<Vec<Layout>> {
    let layouts = Target::DISTRIBUTIONS.map(|target| target.locate(root, None));
    let mut layouts = layouts.into_iter().collect::<Result<Vec<_>>>()?;
    layouts.retain(|layout| !change::is_absent(&root.at(&layout.config)));
    Ok(layouts)
}

/// The names of `units`, or the `usual` ones on a node whose units are not found.
pub fn service_names(units: &[Unit], usual: &[&str]) -> Vec<String> {
    let mut names = Vec::from_iter(units.iter().map(|unit| unit.name.clone()));
    if names.is_empty() {
        names.extend(usual.iter().map(|name| (*name).into()));
    }
    names
}

impl Layout {
    pub fn add(&self, root: &Root) -> Result<Edit> {
        match self.target {
            Target::Containerd | Target::Auto => containerd::add(root, &self.config),
            Target::K3s | Target::Rke2 => k3s::add(root, self),
            Target::K0s => k0s::add(root, self),
            Target::Microk8s => microk8s::add(root, self),
            Target::Docker => Ok(Edit::new(docker::add(root)?, Outcome::WithoutCri)),
        }
    }

    pub fn remove(&self, root: &Root) -> Result<Vec<Change>> {
        match self.target {
            Target::Containerd | Target::Auto => containerd::remove(root, &self.config),
            Target::K3s | Target::Rke2 => k3s::remove(root, self),
            Target::K0s => k0s::remove(root, self),
            Target::Microk8s => microk8s::remove(root),
            Target::Docker => docker::remove(root),
        }
    }

    pub fn service(&self, root: &Root) -> Result<Service> {
        Service::find(root, self.restart_verb(), &self.services)
    }

    pub fn restart_command(&self) -> String {
        let mut command = format!("systemctl {} {}", self.restart_verb(), self.services[0]);
        if self.services.len() > 1 {
            command += &format!(" (or {}, whichever runs here)", self.services[1..].join(", "));
        }
        command
    }

    fn restart_verb(&self) -> &'static str {
        if self.target == Target::Docker { "reload" } else { "restart" }
    }
}

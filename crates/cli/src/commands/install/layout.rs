//! The types that describe an install target: its kind, its paths, and the changes that it needs.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

use super::change::Change;
use super::root::Root;
use super::systemd::Service;

/// A container engine or Kubernetes distribution that can be configured with the runtime.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Target {
    Containerd,
    K3s,
    Rke2,
    K0s,
    Microk8s,
    Docker,
    /// The Kubernetes distribution that is found on the node, or `containerd` if there is none
    Auto,
}

/// The paths of one target, as the node sees them.
pub struct Layout {
    pub target: Target,
    /// The configuration file that the daemon starts with. A distribution generates this file.
    pub config: PathBuf,
    /// The target's containerd binary, if the node has it.
    pub program: Option<PathBuf>,
    pub socket: PathBuf,
    /// The names of the systemd services that may run the target.
    pub services: Vec<String>,
}

/// The changes that add the runtime to a target.
#[derive(Default)]
pub struct InstallPlan {
    pub configuration: Vec<Change>,
    /// The paths of an extra copy of the shim and of a symlink to that copy, for k3s and RKE2.
    pub shim_copy: Option<(PathBuf, PathBuf)>,
    pub expected_config: ExpectedConfig,
}

/// The configuration that containerd will load once the changes are applied.
#[derive(Default)]
pub enum ExpectedConfig {
    /// The file [`Layout::config`].
    #[default]
    MainFile,
    /// `text`, which the distribution will write to `path` when it next starts.
    Generated { path: PathBuf, text: String },
    /// The configuration is not known until the distribution generates it.
    Unknown,
    /// The target does not use the CRI, so there is no list of runtimes to verify.
    WithoutCri,
}

impl InstallPlan {
    pub fn new(
        configuration: impl IntoIterator<Item = Change>,
        expected_config: ExpectedConfig,
    ) -> Self {
        Self { configuration: Vec::from_iter(configuration), shim_copy: None, expected_config }
    }
}

impl Target {
    /// The Kubernetes distributions, each of which bundles a containerd.
    pub const DISTRIBUTIONS: [Self; 4] = [Self::K3s, Self::Rke2, Self::K0s, Self::Microk8s];

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
}

impl Layout {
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

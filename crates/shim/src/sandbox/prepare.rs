//! Prepares the sandbox of a new container: step 2 of `task/lifecycle.rs`.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};
use wasmlsm_confine::files::{self, Confinement};
use wasmlsm_engine::TlsRoots;
use wasmlsm_policy::{Plan, printable};

use super::entrypoint::{ResolveEntrypoint, ResolvedEntrypoint};
use crate::runtime::RootFixups;
use crate::worker::Job;

const MAX_CA_FILE_SIZE: u64 = 4 << 20;

/// The job that finishes a new container's root, resolves its entrypoint and its rules, makes our
/// mounts in it, and builds its Landlock rulesets.
#[derive(Serialize, Deserialize)]
pub struct PrepareSandbox {
    pub root: RootFixups,
    pub entrypoint: ResolveEntrypoint,
}

/// The result of [`PrepareSandbox`].
#[derive(Serialize, Deserialize)]
pub struct PreparedSandbox {
    pub plan: Plan,
    pub entrypoint: ResolvedEntrypoint,
    pub confinement: Confinement,
    pub rulesets: Vec<WireFd<OwnedFd>>,
    /// The certificates in the policy's `ca-file`, in PEM.
    pub ca_certificates: String,
}

impl Job for PrepareSandbox {
    type Output = PreparedSandbox;

    fn execute(self) -> Result<PreparedSandbox> {
        // Each of our mounts needs a descriptor until all of them are ready to be attached.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let (tree, plan, entrypoint) = self.entrypoint.resolve(Some(&self.root))?;
        let (program, ca_certificates) = match (&entrypoint, &plan.policy().ca_file) {
            (ResolvedEntrypoint::Native(program), _) => (Some(program), String::new()),
            (ResolvedEntrypoint::Wasm(_), None) => (None, String::new()),
            (ResolvedEntrypoint::Wasm(_), Some(name)) => {
                let pem = tree.read_annotation_file("ca-file", name, MAX_CA_FILE_SIZE)?;
                let certificates = TlsRoots::certificates_in(&pem)
                    .with_context(|| format!("`ca-file={}`", printable(name)))?;
                (None, certificates)
            }
        };
        if files::can_create_image_policy(&tree, plan.policy()) {
            self.root.reserve_image_policy()?;
        }
        let (mut confinement, rulesets) = files::confine(&tree, &plan, program)?;
        self.root.make_cwd_in_volume(&confinement.access)?;
        confinement.warnings.extend(plan.warnings());
        let rulesets = rulesets.into_iter().map(WireFd::new).collect();
        Ok(PreparedSandbox { plan, entrypoint, confinement, rulesets, ca_certificates })
    }
}

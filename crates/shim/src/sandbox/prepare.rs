//! Prepares the sandbox of a new container: step 2 of `task/lifecycle.rs`.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};
use wasmlsm_confine::files::{self, Confinement};
use wasmlsm_engine::TlsRoots;
use wasmlsm_policy::{NetAccess, Plan, Rights, printable};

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
    /// The destinations of the mounts that configure the task's lookups.
    pub resolver_files: [PathBuf; 2],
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
    /// For each of the `resolver_files`, whether the task could change it, and so redirect a host
    /// name in its rules.
    pub can_change_resolver_files: [bool; 2],
}

impl Job for PrepareSandbox {
    type Output = PreparedSandbox;

    fn execute(self) -> Result<PreparedSandbox> {
        // Each of our mounts needs a descriptor until all of them are ready to be attached.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let has_stores = self.entrypoint.hidden_from_wasm.is_some();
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
        // These are found first, because our own mounts are not in the tree's mount table.
        let mut resolver_paths = [Vec::new(), Vec::new()];
        if has_stores || NetAccess::of(plan.policy()).names_hosts() {
            for (paths, file) in resolver_paths.iter_mut().zip(&self.resolver_files) {
                *paths = tree.writable_paths_of_volume(file)?;
            }
        }
        let (mut confinement, rulesets) = files::confine(&tree, &plan, program)?;
        self.root.make_cwd_in_volume(&confinement.access, &confinement.watched.hints.acceptance)?;
        confinement.warnings.extend(plan.warnings());
        let is_writable = |path: &PathBuf| confinement.access.allowed(path).intersects(Rights::W);
        let can_change_resolver_files = resolver_paths.map(|paths| paths.iter().any(is_writable));
        let rulesets = rulesets.into_iter().map(WireFd::new).collect();
        Ok(PreparedSandbox {
            plan,
            entrypoint,
            confinement,
            rulesets,
            ca_certificates,
            can_change_resolver_files,
        })
    }
}

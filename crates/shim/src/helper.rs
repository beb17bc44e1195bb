//! The privileged work in a container's mount namespace, and registration with the BPF LSM.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use oci_spec::runtime::Process;
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};
use wasmlsm_confine::bpf::{self, Keep, Registration};
use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_confine::files::{self, Confinement, Entrypoint, Layout, Program, Tree};
use wasmlsm_confine::landlock;
use wasmlsm_policy::{Plan, Policy, Rights, Support, Workload};

use crate::bundle::as_json;
use crate::cgroups::Cgroup;
use crate::inside::Invocation;
use crate::worker::Job;

/// What a process is to run.
#[derive(Serialize, Deserialize)]
pub enum Workpiece {
    /// A Wasm file of the container, or `None` for the image's Wasm layer.
    Wasm(Option<WireFd<File>>),
    Native(Program),
}

/// Finds the entrypoint of `process`, and plans `policy` around it.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub target: WireFd<OwnedFd>,
    pub layout: Layout,
    pub policy: Policy,
    #[serde(with = "as_json")]
    pub process: Process,
}

impl Survey {
    fn enter(self) -> Result<(Tree, Plan, Workpiece)> {
        let bpf = if self.policy.wants_bpf() {
            bpf::probe(Keep::Outcome)
        } else {
            Err("it is not in use".into())
        };
        let support = Support { landlock: landlock::abi(), bpf };
        let tree = Tree::enter(self.target.as_fd(), File::open("/proc")?.into(), self.layout)?;
        let invocation = Invocation::of(&self.process)?;
        let (workload, workpiece) =
            match tree.entrypoint(invocation.file(), invocation.search_path())? {
                Entrypoint::Wasm(file) => (Workload::Wasm, Workpiece::Wasm(Some(file.into()))),
                Entrypoint::Missing => (Workload::Wasm, Workpiece::Wasm(None)),
                Entrypoint::Native(program) => (Workload::Native, Workpiece::Native(program)),
            };
        Ok((tree, Plan::new(self.policy, workload, &support)?, workpiece))
    }
}

impl Job for Survey {
    type Output = (Plan, Workpiece);

    fn perform(self) -> Result<Self::Output> {
        self.enter().map(|(_, plan, workpiece)| (plan, workpiece))
    }
}

/// Surveys a new container, makes our mounts in it, and builds its Landlock ruleset.
#[derive(Serialize, Deserialize)]
pub struct Confine(pub Survey);

impl Job for Confine {
    type Output = (Plan, Workpiece, Confinement, WireFd<OwnedFd>);

    fn perform(self) -> Result<Self::Output> {
        // Each mount to be made is held open until all are ready.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let (tree, plan, workpiece) = self.0.enter()?;
        let program = match &workpiece {
            Workpiece::Native(program) => Some(program),
            Workpiece::Wasm(_) => None,
        };
        let (confinement, ruleset) = files::confine(&tree, &plan, program)?;
        Ok((plan, workpiece, confinement, ruleset.into()))
    }
}

/// Puts the cgroup of `init` under the BPF LSM.
#[derive(Serialize, Deserialize)]
pub struct Register {
    pub init: i32,
    pub cgroup: Cgroup,
    pub plan: Plan,
    pub mount_limits: Vec<(u64, Rights)>,
    pub scope: String,
}

impl Job for Register {
    type Output = ();

    fn perform(self) -> Result<()> {
        let Self { init, cgroup, plan, mount_limits, scope } = &self;
        let cgroup =
            Hierarchy::find().context("cgroup v2 is gone")?.isolate(*init, cgroup.path())?;
        Ok(bpf::register(Registration { cgroup, plan, mount_limits, scope })?)
    }
}

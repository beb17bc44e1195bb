//! The privileged work in a container's mount namespace, and registration with the BPF LSM.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use containerd_shimkit::zygote::WireFd;
use oci_spec::runtime::Process;
use rustix::process::{Pid, Resource, Rlimit};
use serde::{Deserialize, Serialize};
use wasmlsm_confine::bpf::{self, Keep, Registration};
use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_confine::files::{self, Confinement, Entrypoint, Layout, MountLimits, Program, Tree};
use wasmlsm_confine::landlock;
use wasmlsm_engine::Roots;
use wasmlsm_guest::Invocation;
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Plan, Policy, Support, Workload, printable};

use crate::bundle::{Bundle, as_json};
use crate::cgroups::Cgroup;
use crate::daemon::Containerd;
use crate::equip::Restraints;
use crate::inside;
use crate::process::Newborn;
use crate::spec_fixups::root::RootFixups;
use crate::worker::Job;

const LARGEST_CA_FILE: u64 = 4 << 20;
/// What `--init` puts before the command, with `--` after it, under Docker and under nerdctl.
const INITS: [&str; 2] = ["/sbin/docker-init", "/sbin/tini"];

/// The spec's volumes, and those folders of the node that no rule may lay open.
pub fn layout(bundle: &Bundle, config: &Config) -> Result<Layout> {
    let [cache, logs, reviews] = crate::node_directories::prepare(bundle, config)?;
    let (volumes, cwd) = (bundle.volumes()?, bundle.process()?.cwd().clone());
    let review_file_systems = wasmlsm_review::mounted_file_systems(&config.reviews.dir)?;
    Ok(Layout { volumes, cwd, init_pid: 0, cache, logs, reviews, review_file_systems })
}

/// What a process is to run.
#[derive(Serialize, Deserialize)]
pub enum Workpiece {
    /// A Wasm file of the container, or `None` for the image's Wasm layer.
    Wasm(Option<WireFd<File>>),
    Native(Program),
}

/// Finds the entrypoint of a process, and plans a policy around it.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    target: WireFd<OwnedFd>,
    layout: Layout,
    policy: Policy,
    #[serde(with = "as_json")]
    process: Process,
    landlock_is_optional: bool,
}

impl Survey {
    pub fn new(
        target: &Newborn,
        layout: Layout,
        policy: Policy,
        process: &Process,
        landlock_is_optional: bool,
    ) -> Result<Self> {
        Ok(Self {
            target: target.handle()?.into(),
            layout,
            policy,
            process: process.clone(),
            landlock_is_optional,
        })
    }

    fn enter(self, root: Option<&RootFixups>) -> Result<(Tree, Plan, Workpiece)> {
        let bpf = if self.policy.wants_bpf() {
            bpf::try_probe(Keep::Outcome)?
        } else {
            Err("it is not in use".into())
        };
        let support = Support { landlock: landlock::abi(), bpf }
            .with_optional_landlock(self.landlock_is_optional);
        let proc = File::open("/proc")?;
        root.map_or(Ok(()), |root| root.apply(self.target.as_fd()))?;
        let tree = Tree::enter(self.target.as_fd(), proc.into(), self.layout)?;
        let invocation = inside::invocation(&self.process)?;
        refuse_init_before_wasm(&tree, &invocation)?;
        let (workload, workpiece) =
            match tree.entrypoint(invocation.file(), invocation.search_path())? {
                Entrypoint::Wasm(file) => (Workload::Wasm, Workpiece::Wasm(Some(file.into()))),
                Entrypoint::Missing => (Workload::Wasm, Workpiece::Wasm(None)),
                Entrypoint::Native(program) => (Workload::Native, Workpiece::Native(program)),
            };
        Ok((tree, Plan::new(self.policy, workload, &support)?, workpiece))
    }
}

fn refuse_init_before_wasm(tree: &Tree, invocation: &Invocation) -> Result<()> {
    if let [init, dashes, command, ..] = &invocation.arguments[..]
        && INITS.contains(&&**init)
        && dashes == "--"
        && let Ok(Entrypoint::Wasm(_) | Entrypoint::Missing) =
            tree.entrypoint(command, invocation.search_path())
    {
        bail!(
            "{init} can start only a native program, which {} is not; leave `--init` out, as a Wasm task needs none",
            printable(command)
        );
    }
    Ok(())
}

impl Job for Survey {
    type Output = (Plan, Workpiece);

    fn perform(self) -> Result<Self::Output> {
        self.enter(None).map(|(_, plan, workpiece)| (plan, workpiece))
    }
}

/// Finishes a new container's root, surveys it, makes our mounts in it, and builds its Landlock rulesets.
#[derive(Serialize, Deserialize)]
pub struct Confine(pub RootFixups, pub Survey);

#[derive(Serialize, Deserialize)]
pub struct Confined {
    pub plan: Plan,
    pub workpiece: Workpiece,
    pub confinement: Confinement,
    pub rulesets: Vec<WireFd<OwnedFd>>,
    pub own_roots: String,
}

impl Job for Confine {
    type Output = Confined;

    fn perform(self) -> Result<Confined> {
        // Each mount to be made is held open until all are ready.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let (tree, plan, workpiece) = self.1.enter(Some(&self.0))?;
        let (program, own_roots) = match (&workpiece, &plan.policy().ca_file) {
            (Workpiece::Native(program), _) => (Some(program), String::new()),
            (Workpiece::Wasm(_), None) => (None, String::new()),
            (Workpiece::Wasm(_), Some(name)) => {
                let pem = tree.read_named("ca-file", name, LARGEST_CA_FILE)?;
                (
                    None,
                    Roots::certificates_in(&pem)
                        .with_context(|| format!("`ca-file={}`", printable(name)))?,
                )
            }
        };
        let (mut confinement, rulesets) = files::confine(&tree, &plan, program)?;
        self.0.make_cwd_in_volume(&confinement.access)?;
        confinement.warnings.extend(plan.warnings());
        let rulesets = rulesets.into_iter().map(WireFd::new).collect();
        Ok(Confined { plan, workpiece, confinement, rulesets, own_roots })
    }
}

/// Puts the cgroup of a task's init under the BPF LSM.
#[derive(Serialize, Deserialize)]
pub struct Register {
    init: i32,
    cgroup: Cgroup,
    plan: Plan,
    mount_limits: Vec<(u64, MountLimits)>,
    scope: String,
}

impl Register {
    pub fn new(
        containerd: &Containerd,
        bundle: &Bundle,
        init: Pid,
        restraints: &Restraints,
    ) -> Self {
        Self {
            init: init.as_raw_pid(),
            cgroup: bundle.cgroup.clone(),
            plan: restraints.plan.clone(),
            mount_limits: restraints.confinement.mount_limits.clone(),
            scope: [&containerd.address, &containerd.namespace, bundle.pod().unwrap_or_default()]
                .join("\0"),
        }
    }
}

impl Job for Register {
    type Output = ();

    fn perform(self) -> Result<()> {
        let Self { init, cgroup, plan, mount_limits, scope } = &self;
        let cgroup =
            Hierarchy::try_find()?.context("cgroup v2 is gone")?.isolate(*init, cgroup.path())?;
        Ok(bpf::register(Registration { cgroup, plan, mount_limits, scope })?)
    }
}

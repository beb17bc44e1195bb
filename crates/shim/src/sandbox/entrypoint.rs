//! Finds out what a process is going to run, and plans how this kernel enforces its policy.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Result, bail};
use containerd_shimkit::zygote::WireFd;
use oci_spec::runtime::Process;
use serde::{Deserialize, Serialize};
use wasmlsm_confine::bpf::{self, Keep};
use wasmlsm_confine::files::{Entrypoint, FileTree, Layout, Program};
use wasmlsm_confine::landlock;
use wasmlsm_guest::Invocation;
use wasmlsm_policy::{KernelSupport, Plan, Policy, Workload, printable};

use crate::oci;
use crate::runtime::RootFixups;
use crate::sys::json::as_json;
use crate::worker::Job;

/// The programs that `--init` puts before the command, followed by `--`, in Docker and in nerdctl.
const INIT_PROGRAMS: [&str; 2] = ["/sbin/docker-init", "/sbin/tini"];

/// What the command of a process refers to.
#[derive(Serialize, Deserialize)]
pub enum ResolvedEntrypoint {
    /// A Wasm file of the container, or `None` if the command can only mean the image's Wasm layer.
    Wasm(Option<WireFd<File>>),
    Native(Program),
}

/// The job that resolves the command of a process and plans the policy for it. The plan depends on
/// the entrypoint, because the gate can enforce rules for Wasm that the kernel alone cannot.
#[derive(Serialize, Deserialize)]
pub struct ResolveEntrypoint {
    /// The process whose mount namespace the worker enters.
    pub pidfd: WireFd<OwnedFd>,
    pub layout: Layout,
    pub policy: Policy,
    #[serde(with = "as_json")]
    pub process: Process,
    pub landlock_is_optional: bool,
}

impl ResolveEntrypoint {
    /// Enters the container's mount namespace, applies the `root` fixups if there are any, and
    /// resolves the command there.
    pub(super) fn resolve(
        self,
        root: Option<&RootFixups>,
    ) -> Result<(FileTree, Plan, ResolvedEntrypoint)> {
        let bpf = if self.policy.wants_bpf() {
            bpf::try_probe(Keep::Outcome)?
        } else {
            Err("it is not in use".into())
        };
        let support = KernelSupport { landlock: landlock::abi(), bpf }
            .with_optional_landlock(self.landlock_is_optional);
        let proc = File::open("/proc")?;
        root.map_or(Ok(()), |root| root.apply(self.pidfd.as_fd()))?;
        let tree = FileTree::enter(self.pidfd.as_fd(), proc.into(), self.layout)?;
        let invocation = oci::process::invocation(&self.process)?;
        refuse_init_before_wasm(&tree, &invocation)?;
        let (workload, entrypoint) = match tree
            .entrypoint(invocation.file(), invocation.search_path())?
        {
            Entrypoint::Wasm(file) => (Workload::Wasm, ResolvedEntrypoint::Wasm(Some(file.into()))),
            Entrypoint::Missing => (Workload::Wasm, ResolvedEntrypoint::Wasm(None)),
            Entrypoint::Native(program) => (Workload::Native, ResolvedEntrypoint::Native(program)),
        };
        Ok((tree, Plan::new(self.policy, workload, &support)?, entrypoint))
    }
}

fn refuse_init_before_wasm(tree: &FileTree, invocation: &Invocation) -> Result<()> {
    if let [init, dashes, command, ..] = &invocation.arguments[..]
        && INIT_PROGRAMS.contains(&&**init)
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

impl Job for ResolveEntrypoint {
    type Output = (Plan, ResolvedEntrypoint);

    fn execute(self) -> Result<Self::Output> {
        self.resolve(None).map(|(_, plan, entrypoint)| (plan, entrypoint))
    }
}

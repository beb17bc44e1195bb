//! Finds out what a process is going to run, and plans how this kernel enforces its policy.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Result, bail};
use containerd_shimkit::zygote::WireFd;
use oci_spec::runtime::Process;
use serde::{Deserialize, Serialize};
use wasmlsm_confine::bpf::{self, Keep};
use wasmlsm_confine::files::{Entrypoint, FileTree, Layout, Program};
use wasmlsm_guest::Invocation;
use wasmlsm_policy::path::INTERFACE_DIRECTORY;
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{Plan, Policy, Refusal, Rights, Workload, printable};

use crate::oci;
use crate::runtime::RootFixups;
use crate::sys::json::as_json;
use crate::worker::Job;

/// The programs that `--init` puts before the command, followed by `--`, in Docker and in nerdctl.
const INIT_PROGRAMS: [&str; 2] = ["/sbin/docker-init", "/sbin/tini"];

/// What the command of a process refers to.
#[derive(Serialize, Deserialize)]
pub enum ResolvedEntrypoint {
    /// A Wasm file of the container, or `None` if the command can only mean the image's Wasm layer
    /// or its Spin application.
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
    /// Whether the process runs a Spin application, whose command is only a placeholder.
    pub is_application: bool,
    pub landlock_is_optional: bool,
    /// An exception that is added to the policy if the entrypoint is Wasm.
    pub hidden_from_wasm: Option<FileRule>,
}

impl ResolveEntrypoint {
    /// Enters the container's mount namespace, applies the `root` fixups if there are any, and
    /// resolves the command there.
    pub(super) fn resolve(
        self,
        root: Option<&RootFixups>,
    ) -> Result<(FileTree, Plan, ResolvedEntrypoint)> {
        let mut support = bpf::node_support(&self.policy, Keep::Outcome)?;
        support.kernel = support.kernel.with_optional_landlock(self.landlock_is_optional);
        let proc = File::open("/proc")?;
        root.map_or(Ok(()), |root| root.apply(self.pidfd.as_fd()))?;
        let tree = FileTree::enter(self.pidfd.as_fd(), proc.into(), self.layout)?;
        let invocation = oci::process::invocation(&self.process)?;
        refuse_init_before_wasm(&tree, &invocation)?;
        let found = match self.is_application {
            true => Entrypoint::Missing,
            false => tree.entrypoint(invocation.file(), invocation.search_path())?,
        };
        let (workload, entrypoint) = match found {
            Entrypoint::Wasm(file) => (Workload::Wasm, ResolvedEntrypoint::Wasm(Some(file.into()))),
            Entrypoint::Missing => (Workload::Wasm, ResolvedEntrypoint::Wasm(None)),
            Entrypoint::Native(program) => (Workload::Native, ResolvedEntrypoint::Native(program)),
        };
        let mut policy = match workload {
            Workload::Wasm => self.policy,
            Workload::Native => self.policy.for_native_program(),
        };
        if let Some(rule) = self.hidden_from_wasm.filter(|_| workload == Workload::Wasm) {
            policy.trial.iter_mut().for_each(|trial| trial.deny.fs.push(rule.clone()));
            policy.deny.fs.push(rule);
        }
        let plan = Plan::new(policy, workload, &support)?;
        check_route_socket(&plan)?;
        Ok((tree, plan, entrypoint))
    }
}

/// Refuses the rule that allows the route socket if a ceiling does not cover it. The ceilings
/// otherwise see only the paths that exist, and an optional rule allows the socket even if a volume
/// hides its directory.
fn check_route_socket(plan: &Plan) -> Result<(), Refusal> {
    if !plan.needs_route_socket() {
        return Ok(());
    }
    let (mut requested, path) = (Policy::default(), RulePath::of(Path::new(INTERFACE_DIRECTORY)));
    requested.allow.fs.push(FileRule::new(path, Rights::LIST, false));
    plan.policy().ceilings.iter().try_for_each(|ceiling| ceiling.check_written_paths(&requested))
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
    /// The error says why the policy cannot be enforced on this kind of program.
    type Output = Result<(Plan, ResolvedEntrypoint), String>;

    fn execute(self) -> Result<Self::Output> {
        match self.resolve(None) {
            Ok((_, plan, entrypoint)) => Ok(Ok((plan, entrypoint))),
            Err(error) => Ok(Err(error.downcast::<Refusal>()?.to_string())),
        }
    }
}

//! The steps from Create to the first instruction of the workload. This file takes steps 1 to 5,
//! and `Task::start_init` begins step 6.
//!
//! | Step | Process | Does | Code |
//! |---|---|---|---|
//! | 1 | A worker | Builds the container | `runtime/build.rs` |
//! | 2 | A worker | Resolves the rules, makes our mounts, builds the rulesets | `sandbox/prepare.rs` |
//! | 3 | The server | Starts the audit thread, compiles, sends init its sandbox | `task/sandbox.rs` |
//! | 4 | Init | Confines itself, in the order of [`wasmlsm_guest::Sandbox`] | `init/workload.rs` |
//! | 5 | A worker | Registers the cgroup with the BPF LSM | `sandbox/bpf.rs` |
//! | 6 | Init, after Start | Runs the workload | `init/workload.rs` |
//!
//! No other order works. The paths in rules can be resolved only after `pivot_root`. By then init
//! has only the spec's capabilities, which need not allow mounting, so a worker must make the
//! mounts. Landlock restricts a single thread, so init must confine itself before it starts
//! another. libcontainer needs its descriptors until Start, so they can be closed only in step 6.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use oci_spec::runtime::LinuxNamespaceType;
use wasmlsm_confine::files::Layout;
use wasmlsm_policy::Policy;
use wasmlsm_policy::node::Config;

use super::pending_process::PendingProcess;
use super::sandbox::{ProcessSetup, TaskSandbox};
use crate::audit::AuditThread;
use crate::cgroups;
use crate::code::{CodeSource, CodeStore};
use crate::containerd::Containerd;
use crate::containerd::image::Image;
use crate::oci::bundle::Bundle;
use crate::oci::bundle_lock;
use crate::protocol::ServerEnd;
use crate::runtime::{BuildContainer, ChildFds, JoinContainer, RootFixups, loopback};
use crate::sandbox::{
    PrepareSandbox, PreparedSandbox, RegisterWithBpf, ResolveEntrypoint, ResolvedEntrypoint,
    node_directories,
};
use crate::worker::Job;

/// Takes steps 1 to 5. When this returns, init is confined and waits for Start.
pub fn create(
    containerd: &Containerd,
    bundle: &Bundle,
    image: Image,
    (config, policy): (Config, Policy),
    (channel, fds): (ServerEnd, ChildFds),
    cancelled: &Arc<AtomicBool>,
) -> Result<(PendingProcess, TaskSandbox)> {
    let (spec, store) = (bundle.process()?, CodeStore::open(&config)?);
    let layout = node_directories::layout(bundle, &config)?;

    // 1. A worker builds the container. Its init sends `Hello` and waits.
    let build = || BuildContainer { bundle: bundle.clone(), fds }.run_before_teardown(bundle);
    let abort = || bundle.kill_all();
    PendingProcess::launch(channel, build, abort, |init| {
        if bundle.has_new_namespace(LinuxNamespaceType::Network) {
            loopback::bring_up(init.pid)?;
        }

        // 2. A worker in init's mount namespace prepares the sandbox.
        let entrypoint = ResolveEntrypoint {
            pidfd: init.clone_pidfd()?.into(),
            layout: Layout { init_pid: init.pid_in_container, ..layout },
            policy,
            process: spec.clone(),
            landlock_is_optional: config.landlock_is_optional,
        };
        let root = RootFixups::of(bundle, init.terminal.as_ref().map(AsFd::as_fd))?;
        let PreparedSandbox { plan, entrypoint, confinement, rulesets, ca_certificates } =
            PrepareSandbox { root, entrypoint }.run_before_teardown(bundle)?;
        for warning in &confinement.warnings {
            log::warn!("task {}: {warning}", bundle.id);
        }

        // 3. The server starts the audit thread, gets the code, and sends init its sandbox.
        let audit = {
            let _before_teardown = bundle_lock::shared(bundle)?;
            AuditThread::start(bundle, init.pid, &config.logs, &plan, &confinement)?
        };
        let sandbox = TaskSandbox {
            plan: plan.clone(),
            confinement: confinement.clone(),
            rulesets: rulesets.into_iter().map(|ruleset| ruleset.into_inner()).collect(),
            ca_certificates,
            code: CodeSource::new(image, store),
            audit,
        };
        let setup = ProcessSetup { spec, plan, entrypoint, confinement, is_init: true, cancelled };
        // 4. Init confines itself while this call waits.
        sandbox.send_config(bundle, init, setup)?;

        // 5. A worker registers the cgroup with the BPF LSM. This comes after step 4, in which an
        //    HTTP component binds its listener, so that the listener needs no rule.
        if sandbox.plan.is_registered() {
            RegisterWithBpf::new(containerd, bundle, init.pid, &sandbox.plan, &sandbox.confinement)
                .run_before_teardown(bundle)?;
        }
        Ok(sandbox)
    })
}

/// Forks an exec'd process and takes steps 3 and 4 for it, with the mounts and rulesets of Create.
pub fn exec(
    sandbox: &TaskSandbox,
    channel: ServerEnd,
    join: JoinContainer,
    cancelled: &Arc<AtomicBool>,
) -> Result<PendingProcess> {
    let (bundle, spec, init_pid) = (join.bundle.clone(), join.process.clone(), join.init_pid);
    let (fork, abort) = (move || join.run_in_worker(), || ());
    let (process, ()) = PendingProcess::launch(channel, fork, abort, |process| {
        cgroups::join_cgroups_of(init_pid, process.pid)?;
        let (cwd, init_pid) = (spec.cwd().clone(), process.pid_in_container);
        let resolve = ResolveEntrypoint {
            pidfd: process.clone_pidfd()?.into(),
            layout: Layout { cwd, init_pid, ..Layout::default() },
            policy: sandbox.plan.policy().clone(),
            process: spec.clone(),
            landlock_is_optional: !sandbox.plan.has_landlock(),
        };
        let (plan, entrypoint) = resolve.run_in_worker()?;
        // Only Create registers a task with the BPF LSM. If the node has gained that LSM since,
        // the new plan would rely on rules that were never installed.
        ensure!(
            sandbox.plan.is_registered() || !plan.is_registered(),
            "this task started without the BPF LSM that its policy now gets; restart the task"
        );
        let mut confinement = sandbox.confinement.for_exec();
        if let ResolvedEntrypoint::Native(program) = &entrypoint {
            program.check_allowed(&sandbox.confinement.access)?;
            sandbox.audit.check_native(plan.policy())?;
            confinement.warnings = confinement.native_exec_warnings();
        }
        let setup =
            ProcessSetup { spec: &spec, plan, entrypoint, confinement, is_init: false, cancelled };
        sandbox.send_config(&bundle, process, setup)
    })?;
    Ok(process)
}

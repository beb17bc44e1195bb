//! The steps from Create to the first instruction of the workload. This file takes steps 1 to 5,
//! and `Task::start_init` begins step 6.
//!
//! | Step | Process | Does | Code |
//! |---|---|---|---|
//! | 1 | A worker | Builds the container | `runtime/build.rs` |
//! | 2 | A worker | Resolves the rules, makes our mounts, builds the rulesets | `sandbox/prepare.rs` |
//! | 3 | The server | Starts the audit thread, compiles, sends init its sandbox | `task/sandbox.rs` |
//! | 4 | Init | Confines itself, in the order of [`wasmlsm_guest::Sandbox`] | `init/workload.rs` |
//! | 5 | A worker | Gives the cgroup its BPF rules | `sandbox/bpf.rs` |
//! | 6 | Init, after Start | Runs the workload | `init/workload.rs` |
//!
//! No other order works. The paths in rules can be resolved only after `pivot_root`. By then init
//! has only the spec's capabilities, which need not allow mounting, so a worker must make the
//! mounts. Landlock restricts a single thread, so init must confine itself before it starts
//! another. libcontainer needs its descriptors until Start, so they can be closed only in step 6.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use oci_spec::runtime::LinuxNamespaceType;
use rustix::process::Pid;
use wasmlsm_confine::files::Layout;
use wasmlsm_policy::node::Config;
use wasmlsm_policy::origins::Origins;
use wasmlsm_policy::{Policy, Workload};

use super::pending_process::PendingProcess;
use super::sandbox::{ProcessSetup, TaskSandbox};
use crate::audit::{self, AuditThread, RunningTask};
use crate::cgroups;
use crate::code::{CodeSource, CodeStore};
use crate::containerd::Containerd;
use crate::containerd::image::Image;
use crate::dns::{self, Resolver};
use crate::oci::bundle::Bundle;
use crate::oci::{self, bundle_lock};
use crate::protocol::ServerEnd;
use crate::runtime::{BuildContainer, ChildFds, JoinContainer, RootFixups, loopback};
use crate::sandbox::{
    PrepareSandbox, PreparedSandbox, RegisterWithBpf, ResolveEntrypoint, ResolvedEntrypoint,
    node_directories,
};
use crate::spin::{self, SpinTask};
use crate::stores::ConfigFile;
use crate::worker::Job;

/// Takes steps 1 to 5. When this returns, init is confined and waits for Start.
pub fn create(
    containerd: &Containerd,
    bundle: &Bundle,
    (image, spin): (Image, Option<SpinTask>),
    (config, policy, origins): (Config, Policy, Origins),
    (channel, fds): (ServerEnd, ChildFds),
    cancelled: &Arc<AtomicBool>,
) -> Result<(PendingProcess, TaskSandbox)> {
    let (spec, store) = (bundle.process()?, CodeStore::open(&config)?);
    let runtime_config = ConfigFile::read(bundle, spin.as_ref().map(|spin| &spin.application))?;
    let application_files = spin.as_ref().map(|_| spin::FILES_DIRECTORY.into());
    let layout = Layout { application_files, ..node_directories::layout(bundle, &config)? };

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
            is_application: spin.is_some(),
            landlock_is_optional: config.landlock_is_optional,
            hidden_from_wasm: runtime_config.as_ref().map(ConfigFile::exception),
        };
        let root = RootFixups::of(bundle, init.terminal.as_ref().map(AsFd::as_fd))?;
        let PreparedSandbox {
            plan,
            entrypoint,
            confinement,
            rulesets,
            ca_certificates,
            can_change_resolver_files,
        } = PrepareSandbox { root, entrypoint, resolver_files: dns::FILES.map(Into::into) }
            .run_before_teardown(bundle)?;
        for warning in &confinement.warnings {
            log::warn!("task {}: {warning}", bundle.id);
        }

        // 3. The server starts the audit thread, gets the code, and sends init its sandbox.
        let audit = {
            let _before_teardown = bundle_lock::shared(bundle)?;
            let thread = AuditThread::start(bundle, init.pid, &config.logs, &plan, &confinement)?;
            if plan.policy().in_pod {
                audit::save_policy(bundle, &origins.list(plan.policy()))
                    .context("cannot record the task's rules")?;
            }
            thread
        };
        // A native program that is given a runtime configuration reads it by itself.
        let stores = runtime_config.filter(|_| plan.workload() == Workload::Wasm).map(|file| {
            file.start(
                bundle,
                init.pid,
                (plan.policy(), &ca_certificates),
                can_change_resolver_files,
            )
        });
        let sandbox = TaskSandbox {
            stores: stores.transpose()?,
            plan: plan.clone(),
            confinement: confinement.clone(),
            rulesets: rulesets.into_iter().map(|ruleset| ruleset.into_inner()).collect(),
            ca_certificates,
            code: CodeSource::new(image, store),
            audit,
            resolver: Resolver::new(bundle, &plan, can_change_resolver_files)?,
        };
        let spin = spin.as_ref();
        let setup =
            ProcessSetup { spec, plan, entrypoint, spin, confinement, is_init: true, cancelled };
        // 4. Init confines itself while this call waits.
        sandbox.send_config(bundle, init, setup)?;

        // 5. A worker gives the cgroup its BPF rules. This comes after step 4, in which an HTTP
        //    component binds its listener, so that the listener needs no rule.
        let TaskSandbox { plan, confinement, resolver, .. } = &sandbox;
        if plan.uses_bpf() {
            let cgroup = RegisterWithBpf::new(containerd, bundle, init.pid, plan, confinement)
                .run_before_teardown(bundle)?;
            if let Some(resolver) = resolver.as_ref().filter(|_| plan.bpf_checks_addresses()) {
                resolver.allow_answers_in_kernel(cgroup, plan);
            }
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
    let (audit, init) = (&sandbox.audit, Pid::from_raw(init_pid).context("the task has no init")?);
    let (fork, abort) = (move || join.run_in_worker(), || ());
    let (process, ()) = PendingProcess::launch(channel, fork, abort, |process| {
        cgroups::join_cgroups_of(init_pid, process.pid)?;
        let (cwd, init_pid) = (spec.cwd().clone(), process.pid_in_container);
        let resolve = ResolveEntrypoint {
            pidfd: process.clone_pidfd()?.into(),
            layout: Layout { cwd, init_pid, ..Layout::default() },
            policy: sandbox.plan.policy().clone(),
            process: spec.clone(),
            is_application: false,
            landlock_is_optional: !sandbox.plan.has_landlock(),
            hidden_from_wasm: None,
        };
        let invocation = oci::process::invocation(&spec)?;
        let refuse = |reason: &anyhow::Error| audit.record_refused_exec(&invocation, reason);
        let (plan, entrypoint) =
            resolve.run_in_worker()?.map_err(anyhow::Error::msg).inspect_err(refuse)?;
        let plan = plan.within(&sandbox.plan)?;
        sandbox.freeze_resolver_files()?;
        let task = RunningTask {
            bundle: &bundle,
            init,
            plan: &sandbox.plan,
            confinement: &sandbox.confinement,
        };
        let mut confinement = sandbox.confinement.for_exec();
        match &entrypoint {
            ResolvedEntrypoint::Native(program) => {
                let acceptance = &confinement.watched.hints.acceptance;
                let allowed = program.check_allowed_on(&sandbox.confinement.access, acceptance);
                allowed.inspect_err(|_| audit.record_refused_program(task, program))?;
                audit.watch_native(task).inspect_err(refuse)?;
                // On a hybrid node, that may have given init its cgroup v2 group.
                cgroups::join_cgroups_of(init.as_raw_pid(), process.pid)?;
                confinement.warnings = confinement.native_exec_warnings();
            }
            ResolvedEntrypoint::Wasm(None) => audit.record_covered_program(task, &invocation),
            ResolvedEntrypoint::Wasm(Some(_)) => {}
        }
        let setup = ProcessSetup {
            spec: &spec,
            plan,
            entrypoint,
            spin: None,
            confinement,
            is_init: false,
            cancelled,
        };
        sandbox.send_config(&bundle, process, setup)
    })?;
    Ok(process)
}

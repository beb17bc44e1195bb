//! The whole order, from Create to the first instruction of the workload.
//!
//! It is forced. Paths mean something only after the pivot; init has lost its capabilities by then,
//! so a helper makes the mounts; Landlock binds one thread, so init must have no other; and
//! libcontainer needs its descriptors until Start.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxNamespaceType, Process};
use wasmlsm_confine::files::Layout;
use wasmlsm_confine::{capabilities, landlock, seccomp};
use wasmlsm_guest::{Guest, signals};
use wasmlsm_policy::Policy;
use wasmlsm_policy::node::Config;

use crate::bundle::Bundle;
use crate::channel::Channel;
use crate::container::{Build, Ends};
use crate::daemon::Containerd;
use crate::equip::{Recruit, Restraints};
use crate::helper::{Confine, Confined, Register, Survey, Workpiece};
use crate::image::Image;
use crate::inside::{self, Payload, Ready, Setup, Workload};
use crate::join::Join;
use crate::process::Newborn;
use crate::recording::Recording;
use crate::spec_fixups::root::RootFixups;
use crate::worker::Job;
use crate::{code, spec_fixups};

/// Create, in the shim. When it returns, init is confined and waits for Start.
pub fn create(
    containerd: &Containerd,
    bundle: &Bundle,
    image: Image,
    (config, policy): (Config, Policy),
    (channel, ends): (Channel, Ends),
    cancelled: &Arc<AtomicBool>,
) -> Result<(Newborn, Restraints)> {
    let (process, store) = (bundle.process()?, code::Store::open(&config)?);
    let mut layout = crate::helper::layout(bundle, &config)?;

    // 1. libcontainer builds the container, and its init calls `confine_self`.
    let build = || Build(bundle.clone(), ends).run_before_teardown(bundle);
    let abort = || bundle.kill_all();
    Newborn::during(channel, (build, abort), |init| {
        if bundle.has_own(LinuxNamespaceType::Network) {
            crate::loopback::bring_up(init.pid)?;
        }

        // 2. A helper in init's mount namespace finishes its root, finds the entrypoint, plans the
        //    policy for it and this kernel, resolves the rules, makes our mounts and builds the
        //    Landlock rulesets.
        layout.init_pid = init.inner_pid;
        let survey = Survey::new(init, layout, policy, process, config.landlock_is_optional)?;
        let root = RootFixups::of(bundle, init.terminal.as_ref().map(AsFd::as_fd))?;
        let Confined { plan, workpiece, confinement, rulesets, own_roots } =
            Confine(root, survey).run_before_teardown(bundle)?;
        for warning in &confinement.warnings {
            log::warn!("task {}: {warning}", bundle.id);
        }
        let rulesets = rulesets.into_iter().map(|ruleset| ruleset.into_inner()).collect();
        let recording = {
            let _before_teardown = crate::bundle_lock::shared(bundle)?;
            Recording::start(bundle, init.pid, &config.logs, &plan, &confinement)?
        };
        let restraints = Restraints {
            plan: plan.clone(),
            confinement: confinement.clone(),
            rulesets,
            own_roots,
            source: code::Source::new(image, store),
            recording,
        };

        // 3. The code is found or compiled, and goes to init with the rest.
        restraints.equip(
            bundle,
            Recruit {
                newborn: init,
                process,
                plan,
                workpiece,
                confinement,
                is_init: true,
                cancelled,
            },
        )?;

        // 5. The cgroup is registered with the BPF LSM, now that an HTTP component has its listener.
        if restraints.plan.is_registered() {
            Register::new(containerd, bundle, init.pid, &restraints).run_before_teardown(bundle)?;
        }
        Ok(restraints)
    })
}

/// 4. In the new process, which has the spec's user, capabilities and seccomp profile.
pub fn confine_self(channel: &Channel, bundle: &Bundle, process: &Process) -> Result<Ready> {
    signals::exit_on_any()?;
    let mut invocation = inside::invocation(process)?;
    inside::report_in(channel, inside::terminal::open_if_asked(process)?)?;

    let mut received = channel.receive::<Setup>()?.context("the shim has called it off")?;
    let Setup { plan, confinement, rulesets, payload } = received.message;
    let mut rulesets: Vec<_> = received.descriptors.by_ref().take(rulesets).collect();
    let taint_ruleset = rulesets.pop_if(|_| confinement.has_taint_ruleset);
    // Only now, since a directory that was entered earlier could lie beneath one of our mounts.
    inside::enter(process.cwd())?;
    inside::privileges::drop_initial_capability(process)?;
    capabilities::limit(&plan)?;
    let workload = match payload {
        Payload::Native(program) => {
            invocation.default_to("HOME", &inside::home_of(process));
            Workload::Native(program)
        }
        Payload::Wasm(provisions) => {
            let lines = inside::lines(received.descriptors, taint_ruleset)?;
            // SAFETY: the shim has sent a read-only mount of one entry of the node's cache, and
            // has refused any rule that reaches that.
            let guest = unsafe { Guest::map(&plan, &confinement, provisions, lines, &invocation) }?;
            // That has entered the cache. WASI keeps the guest's working directory itself.
            inside::enter("/".as_ref())?;
            Workload::Wasm(Box::new(guest))
        }
    };

    for ruleset in rulesets {
        landlock::restrict(ruleset.as_fd())?;
    }
    bundle.linux()?.seccomp().as_ref().map_or(Ok(()), spec_fixups::seccomp::hide_newer_calls)?;
    seccomp::install(&plan, confinement.guard_truncation)?;
    Ok(Ready { workload, invocation, warnings: inside::warnings_for_stderr(&plan, confinement) })
}

/// 6. After Start. Only now does any of the workload run, a Wasm start function included.
pub fn run(Ready { workload, invocation, warnings }: Ready) -> Result<Infallible> {
    for warning in warnings {
        eprintln!("wasmlsm: {warning}");
    }
    match workload {
        Workload::Native(program) => inside::execute(&program, &invocation),
        Workload::Wasm(guest) => guest.close_all_else_and_run(&invocation),
    }
}

/// Exec, in the shim: the same for a further process, with the mounts and rulesets of Create.
pub fn exec(
    restraints: &Restraints,
    channel: Channel,
    join: Join,
    cancelled: &Arc<AtomicBool>,
) -> Result<Newborn> {
    let (bundle, process, init) = (join.bundle.clone(), join.process.clone(), join.init.0);
    let (tenant, ()) = Newborn::during(channel, (move || join.run(), || ()), |tenant| {
        crate::cgroups::follow(init, tenant.pid)?;
        let layout =
            Layout { cwd: process.cwd().clone(), init_pid: tenant.inner_pid, ..Layout::default() };
        let policy = restraints.plan.policy().clone();
        let (plan, workpiece) =
            Survey::new(tenant, layout, policy, &process, !restraints.plan.has_landlock())?
                .run()?;
        // The node may have gained the BPF LSM since Create, which alone registers a task.
        anyhow::ensure!(
            restraints.plan.is_registered() || !plan.is_registered(),
            "this task started without the BPF LSM that its policy now gets; restart the task"
        );
        if let Workpiece::Native(program) = &workpiece {
            program.check_allowed(&restraints.confinement.access)?;
            restraints.recording.check_native(plan.policy())?;
        }
        let mut confinement = restraints.confinement.for_exec();
        if matches!(workpiece, Workpiece::Native(_)) {
            confinement.warnings = confinement.native_exec_warnings();
        }
        restraints.equip(
            &bundle,
            Recruit {
                newborn: tenant,
                process: &process,
                plan,
                workpiece,
                confinement,
                is_init: false,
                cancelled,
            },
        )
    })?;
    Ok(tenant)
}

//! The whole order, from Create to the first instruction of the workload.
//!
//! It is forced. Paths mean something only after the pivot; init has lost its capabilities by then,
//! so a helper makes the mounts; Landlock binds one thread, so init must have no other; and
//! libcontainer needs its descriptors until Start.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Process;
use wasmlsm_confine::files::{Confinement, Layout};
use wasmlsm_confine::{capabilities, landlock, seccomp};
use wasmlsm_policy::{Plan, Policy};

use crate::bundle::Bundle;
use crate::channel::Channel;
use crate::container::{Build, Ends};
use crate::daemon::Containerd;
use crate::helper::{Confine, Register, Survey, Workpiece};
use crate::inside::{self, Confined, Invocation, Setup, Workload};
use crate::join::Join;
use crate::process::Newborn;
use crate::worker::Job;
use crate::{cgroups, code, node_log};

/// What confines a task, kept for the processes that join it.
pub struct Restraints {
    policy: Policy,
    confinement: Confinement,
    ruleset: OwnedFd,
}

/// Create, in the shim. When it returns, init is confined and waits for Start.
pub fn create(
    containerd: &Containerd,
    bundle: &Bundle,
    policy: Policy,
    channel: Channel,
    ends: Ends,
) -> Result<(Newborn, Restraints)> {
    let process = bundle.process()?;
    let cache = code::Store::open()?;
    // 1. libcontainer builds the container, and its init calls `confine_self`.
    Newborn::during(
        channel,
        || Build(bundle.clone(), ends).run(),
        |init| {
            // 2. A helper in init's mount namespace finds the entrypoint, plans the policy for it and
            //    this kernel, resolves the rules, makes our mounts and builds the Landlock ruleset.
            let (volumes, cwd) = (bundle.volumes()?, process.cwd().clone());
            let layout =
                Layout { volumes, cwd, init_pid: init.inner_pid, cache: Some(cache.location()?) };
            let survey = Survey {
                target: init.handle()?.into(),
                layout,
                policy: policy.clone(),
                process: process.clone(),
            };
            let (plan, workpiece, confinement, ruleset) = Confine(survey).run()?;
            for warning in &confinement.warnings {
                log::warn!("task {}: {warning}", bundle.id);
            }
            let restraints = Restraints { policy, confinement, ruleset: ruleset.into_inner() };

            // 3. The cgroup is registered with the BPF LSM.
            if plan.is_registered() {
                let Containerd { address, namespace } = containerd;
                let scope = [address, namespace, bundle.pod().unwrap_or_default()].join("\0");
                let mount_limits = restraints.confinement.mount_limits.clone();
                let (init, cgroup) = (init.pid.as_raw_pid(), bundle.cgroup.clone());
                Register { init, cgroup, plan: plan.clone(), mount_limits, scope }.run()?;
            }

            // 4. Init gets its code and its ruleset.
            let source = code::Source { containerd, container: &bundle.id, store: &cache };
            equip(
                init,
                &source,
                process,
                plan,
                workpiece,
                &restraints.confinement,
                &restraints.ruleset,
            )?;
            Ok(restraints)
        },
    )
}

/// Exec, in the shim: the same for a further process, in a container that is confined already.
pub fn exec(
    containerd: &Containerd,
    restraints: &Restraints,
    channel: Channel,
    join: Join,
) -> Result<Newborn> {
    let (id, process, init) = (join.bundle.id.clone(), join.process.clone(), join.init.0);
    let joined = Newborn::during(
        channel,
        || join.run(),
        |tenant| {
            cgroups::follow(init, tenant.pid)?;
            let layout = Layout {
                volumes: Vec::new(),
                cwd: process.cwd().clone(),
                init_pid: tenant.inner_pid,
                cache: None,
            };
            let policy = restraints.policy.clone();
            let (plan, workpiece) = Survey {
                target: tenant.handle()?.into(),
                layout,
                policy,
                process: process.clone(),
            }
            .run()?;
            if let Workpiece::Native(program) = &workpiece {
                program.check_allowed(&restraints.confinement.access)?;
            }
            let source = code::Source { containerd, container: &id, store: &code::Store::open()? };
            let confinement = restraints.confinement.for_exec();
            equip(tenant, &source, &process, plan, workpiece, &confinement, &restraints.ruleset)
        },
    );
    Ok(joined?.0)
}

/// Finds the compiled code, or has it compiled, and sends it with the rest to `confine_self`.
fn equip(
    newborn: &Newborn,
    source: &code::Source<'_>,
    process: &Process,
    plan: Plan,
    workpiece: Workpiece,
    confinement: &Confinement,
    ruleset: &OwnedFd,
) -> Result<()> {
    let mut setup = Setup { plan, confinement: confinement.clone(), program: None };
    match workpiece {
        Workpiece::Native(program) => {
            setup.program = Some(program);
            newborn.channel.send(&setup, &[ruleset.as_fd()])?;
        }
        Workpiece::Wasm(file) => {
            let code =
                source.code(Invocation::of(process)?.file(), file.map(|file| file.into_inner()))?;
            let log = node_log::open(source.container)?;
            newborn.channel.send(&setup, &[ruleset.as_fd(), code.as_fd(), log.as_fd()])?;
        }
    }
    newborn.channel.outcome::<()>()?.context(Newborn::DIED)?;
    ensure!(newborn.threads()? == 1, "the task's process has a thread that Landlock does not hold");
    Ok(())
}

/// 5. In the new process, which has the spec's user, capabilities and seccomp profile.
pub fn confine_self(channel: &Channel, process: &Process) -> Result<Confined> {
    inside::privileges::empty_omitted_sets(process)?;
    inside::signals::exit_on_any()?;
    let invocation = Invocation::of(process)?.with_home(process.user().uid());
    let terminal = inside::terminal::open_if_asked(process)?;
    channel.report(
        Ok(rustix::process::getpid().as_raw_pid()),
        &Vec::from_iter(terminal.as_ref().map(AsFd::as_fd)),
    )?;
    drop(terminal);

    let mut received = channel.receive::<Setup>()?.context("the shim has called it off")?;
    let ruleset = received.descriptors.next().context("no ruleset has come")?;
    let Setup { plan, confinement, program } = received.message;
    let workload =
        Workload::prepare(&plan, &confinement, program, received.descriptors, &invocation)?;
    // The old working directory may lie beneath one of our mounts now.
    std::env::set_current_dir(process.cwd())
        .with_context(|| format!("cannot enter {}", process.cwd().display()))?;

    capabilities::limit(&plan)?;
    landlock::restrict(ruleset.as_fd())?;
    seccomp::install(&plan, confinement.guard_truncation)?;
    Ok(Confined { workload, invocation, warnings: inside::warnings_for_stderr(&plan, confinement) })
}

/// 6. After Start. Only now does any of the workload run, a Wasm start function included.
pub fn run(channel: &Channel, confined: Confined) -> Result<Infallible> {
    let Confined { workload, invocation, warnings } = confined;
    for warning in warnings {
        eprintln!("wasmlsm: {warning}");
    }
    match workload {
        Workload::Native(program) => inside::execute(&program, &invocation),
        Workload::Wasm(guest) => guest.close_all_else_and_run(channel, &invocation),
    }
}

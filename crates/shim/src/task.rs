//! One container: its processes, and the events that their changes give rise to.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim::api::CreateTaskRequest;
use containerd_shim::protos::events::task as event;
use oci_spec::runtime::{LinuxNamespaceType, Process as ProcessSpec};
use rustix::process::{Pid, Signal};

use crate::bundle::Bundle;
use crate::cgroups::oom::OomWatch;
use crate::channel::Channel;
use crate::container::{Ends, Start};
use crate::daemon::Containerd;
use crate::equip::Restraints;
use crate::events::Events;
use crate::image::Image;
use crate::join::Join;
use crate::process::{Exit, Phase, Process, lock};
use crate::reaper::Exits;
use crate::service::Refusal;
use crate::stdio::Addresses;
use crate::teardown::Teardown;
use crate::worker::Job;
use crate::{admission, lifecycle, review};

/// How long a new process has for each answer. An image can make init block, and a task's processes
/// can stop one that joins them.
const PATIENCE: Duration = Duration::from_secs(240);
/// The status of a process that is deleted without ever having existed.
const NEVER_STARTED: u32 = 255;

pub struct Task {
    pub bundle: Bundle,
    pub init: Arc<Process>,
    execs: Mutex<HashMap<String, (Arc<Process>, ProcessSpec)>>,
    restraints: Restraints,
    /// Until init has ended.
    held: Mutex<Option<review::Held>>,
    paused: AtomicBool,
    containerd: Containerd,
    events: Events,
}

impl Task {
    /// If this fails, nothing is left of the task. Setting `cancelled` ends its compile.
    pub fn create(
        containerd: &Containerd,
        events: &Events,
        request: CreateTaskRequest,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<Arc<Self>> {
        ensure!(request.checkpoint.is_empty(), "wasmlsm cannot restore a checkpoint");
        let bundle = Bundle::load(&request.id, &containerd.namespace, Path::new(&request.bundle))?;
        let image = Image::of(containerd, &bundle.id);
        let admitted = admission::admit(&image, &bundle, request.options.as_ref())?;
        let CreateTaskRequest { stdin, stdout, stderr, terminal, rootfs, .. } = request;
        let addresses = Addresses { stdin, stdout, stderr, terminal };
        let init = Arc::new(Process::new(addresses.clone()));

        let exits = Exits::from_now()?;
        let created = bundle.claim(&rootfs).and_then(|()| {
            let lines = connect(containerd, &bundle, &init, bundle.process()?)?;
            let (reviewed, held) = review::hold(&bundle, &admitted.0.reviews, &admitted.1)?;
            let (newborn, restraints) =
                lifecycle::create(containerd, &reviewed, image, admitted, lines, cancelled)?;
            Ok((init.adopt(newborn)?, restraints, held))
        });
        let (pid, restraints, held) = created.inspect_err(|_| {
            if let Err(error) = tear_down(&bundle) {
                log::error!("task {}: {error:#}", bundle.id);
            }
            init.streams.close();
        })?;

        let Addresses { stdin, stdout, stderr, terminal } = addresses;
        events.publish(event::TaskCreate {
            container_id: bundle.id.clone(),
            bundle: bundle.path.to_string_lossy().into(),
            rootfs,
            io: Some(event::TaskIO { stdin, stdout, stderr, terminal, ..Default::default() })
                .into(),
            pid: init.pid(),
            ..Default::default()
        });
        let (containerd, events) = (containerd.clone(), events.clone());
        let (execs, paused) = Default::default();
        let task = Arc::new(Self {
            bundle,
            init,
            execs,
            restraints,
            held: Mutex::new(held),
            paused,
            containerd,
            events,
        });
        let (watched, oom) = (task.clone(), OomWatch::of(pid));
        std::thread::spawn(move || watched.watch_init(pid, exits, oom));
        Ok(task)
    }

    fn id(&self) -> String {
        self.bundle.id.clone()
    }

    fn watch_init(&self, pid: Pid, exits: Exits, oom: Result<OomWatch>) {
        let publish = || {
            self.events.publish(event::TaskOOM { container_id: self.id(), ..Default::default() })
        };
        match (oom, self.init.handle()) {
            (Ok(oom), Some(init)) => oom.report_until_exit(init, publish),
            (oom, _) => log::warn!("task {}: no OOM events: {:?}", self.id(), oom.err()),
        }
        let status = exits.wait(pid);
        // In a pid namespace of its own, the kernel has done this.
        if !self.bundle.has_own(LinuxNamespaceType::Pid) {
            self.bundle.kill_all();
        }
        lock(&self.execs).values().for_each(|(process, _)| process.cancel_start());
        // Whoever hears of the exit may read the log and the review at once.
        self.restraints.recording.finish();
        lock(&self.held).take();
        self.exited(&self.id(), &self.init, status);
    }

    fn exited(&self, id: &str, process: &Process, status: i32) {
        let _turn = process.take_turn();
        let exit = Exit { status: status.cast_unsigned(), at: SystemTime::now() };
        // First, since Docker asks for the state as soon as it hears.
        process.enter(Phase::Exited(exit));
        self.events.publish(event::TaskExit {
            container_id: self.id(),
            id: id.into(),
            pid: process.pid(),
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        });
    }

    /// Init, if `exec_id` is empty.
    pub fn process(&self, exec_id: &str) -> Result<Arc<Process>> {
        if exec_id.is_empty() { Ok(self.init.clone()) } else { Ok(self.exec(exec_id)?.0) }
    }

    fn exec(&self, exec_id: &str) -> Result<(Arc<Process>, ProcessSpec)> {
        lock(&self.execs)
            .get(exec_id)
            .cloned()
            .context(Refusal::Missing(format!("no process {exec_id}")))
    }

    pub fn exec_id_of(&self, pid: u32) -> Option<String> {
        lock(&self.execs)
            .iter()
            .find(|(_, (process, _))| process.pid() == pid)
            .map(|(id, _)| id.clone())
    }

    pub fn start_init(&self) -> Result<()> {
        let _turn = self.init.take_turn();
        ensure!(
            self.init.phase() == Phase::Created,
            Refusal::State("the task has been started, or has ended")
        );
        let channel = self.init.take_channel()?;
        // Init closes the channel as the workload starts, or says on it why that failed.
        let started = Start(self.bundle.clone()).dispatch().and_then(|()| channel.outcome::<()>());
        started.inspect_err(|_| drop(self.init.signal(Signal::KILL)))?;
        self.init.enter(Phase::Running);
        self.events.publish(event::TaskStart {
            container_id: self.id(),
            pid: self.init.pid(),
            ..Default::default()
        });
        Ok(())
    }

    pub fn add_exec(&self, exec_id: &str, addresses: Addresses, spec: ProcessSpec) -> Result<()> {
        let mut execs = lock(&self.execs);
        ensure!(
            !exec_id.is_empty() && !execs.contains_key(exec_id),
            Refusal::Exists(format!("process {exec_id}"))
        );
        execs.insert(exec_id.into(), (Arc::new(Process::new(addresses)), spec));
        self.events.publish(event::TaskExecAdded {
            container_id: self.id(),
            exec_id: exec_id.into(),
            ..Default::default()
        });
        Ok(())
    }

    pub fn start_exec(self: &Arc<Self>, exec_id: &str) -> Result<()> {
        let (process, spec) = self.exec(exec_id)?;
        let _turn = process.take_turn();
        ensure!(
            process.phase() == Phase::Created,
            Refusal::State("the process has been started already")
        );
        ensure!(
            self.init.phase() == Phase::Running,
            Refusal::State("cannot exec in a task that is not running")
        );
        ensure!(!self.is_paused(), Refusal::State("cannot exec in a paused task"));

        let exits = Exits::from_now()?;
        let pid = self.launch(&process, spec).inspect_err(|_| {
            let _ = process.signal(Signal::KILL);
            process.streams.close();
            process.enter(Phase::Exited(Exit { status: NEVER_STARTED, at: SystemTime::now() }));
        })?;
        process.enter(Phase::Running);
        let exec_id = exec_id.to_owned();
        let started = event::TaskExecStarted {
            container_id: self.id(),
            exec_id: exec_id.clone(),
            pid: process.pid(),
            ..Default::default()
        };
        self.events.publish(started);
        let (task, watched) = (self.clone(), process.clone());
        std::thread::spawn(move || task.exited(&exec_id, &watched, exits.wait(pid)));
        Ok(())
    }

    fn launch(&self, process: &Process, spec: ProcessSpec) -> Result<Pid> {
        let (channel, ends) = connect(&self.containerd, &self.bundle, process, &spec)?;

        let handle = self.init.handle().context("the task has no init")?.try_clone_to_owned()?;
        let init = (self.init.pid().cast_signed(), handle.into());
        let join = Join { bundle: self.bundle.clone(), process: spec, init, ends };
        let pid =
            process.adopt(lifecycle::exec(&self.restraints, channel, join, &process.cancelled)?)?;
        let channel = process.take_channel()?;
        channel.send(&(), &[])?;
        channel.outcome::<()>()?;
        Ok(pid)
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(Ordering::SeqCst)
    }

    pub fn set_paused(&self, paused: bool) -> Result<()> {
        let _turn = self.init.take_turn();
        let wrong =
            if paused { "only a running task can be paused" } else { "the task is not paused" };
        ensure!(
            self.init.phase() == Phase::Running && self.is_paused() != paused,
            Refusal::State(wrong)
        );
        self.bundle.cgroup.freeze(paused)?;
        self.paused.store(paused, Ordering::SeqCst);
        if paused {
            self.events
                .publish(event::TaskPaused { container_id: self.id(), ..Default::default() });
        } else {
            self.events
                .publish(event::TaskResumed { container_id: self.id(), ..Default::default() });
        }
        Ok(())
    }

    pub fn kill(&self, exec_id: &str, signal: Signal, all: bool) -> Result<()> {
        if all && exec_id.is_empty() {
            self.bundle.cgroup.signal_all(signal)?;
        } else {
            self.process(exec_id)?.signal(signal)?;
        }
        // Under cgroup v1, a frozen process does not even die.
        if signal == Signal::KILL && exec_id.is_empty() && self.paused.swap(false, Ordering::SeqCst)
        {
            self.bundle.cgroup.freeze(false)?;
        }
        Ok(())
    }

    /// Deletes a process that has ended or never started. With init goes the whole task.
    pub fn delete(&self, exec_id: &str) -> Result<(u32, Exit)> {
        let process = self.process(exec_id)?;
        // A start holds the turn while it compiles.
        process.cancel_start();
        let turn = process.take_turn();
        match process.phase() {
            Phase::Running => {
                bail!(Refusal::State("a running process cannot be deleted; kill it first"))
            }
            Phase::Created if process.handle().is_some() => drop(process.signal(Signal::KILL)),
            Phase::Created => {
                process.enter(Phase::Exited(Exit { status: NEVER_STARTED, at: SystemTime::now() }))
            }
            Phase::Exited(_) => {}
        }
        drop(turn);
        let exit = process.wait();
        if !exec_id.is_empty() {
            process.streams.close();
            lock(&self.execs).remove(exec_id);
            return Ok((process.pid(), exit));
        }

        tear_down(&self.bundle)?;
        let execs: Vec<_> = lock(&self.execs).keys().cloned().collect();
        for exec_id in execs {
            if let Some(running) =
                self.process(&exec_id).ok().filter(|own| own.phase() == Phase::Running)
            {
                running.wait();
            }
            if let Err(error) = self.delete(&exec_id) {
                log::warn!("task {}: cannot delete the process {exec_id}: {error:#}", self.id());
            }
        }
        process.streams.close();
        self.events.publish(event::TaskDelete {
            container_id: self.id(),
            pid: process.pid(),
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        });
        Ok((process.pid(), exit))
    }
}

/// Opens the streams and the channel of a process that is about to be made.
fn connect(
    containerd: &Containerd,
    bundle: &Bundle,
    process: &Process,
    spec: &ProcessSpec,
) -> Result<(Channel, Ends)> {
    let owner = bundle.node_uid(spec.user().uid());
    let stdio =
        process.streams.open(&process.addresses, &containerd.namespace, &bundle.id, owner)?;
    let (channel, far) = Channel::pair()?;
    channel.give_up_after(PATIENCE)?;
    Ok((channel, Ends { channel: far.into(), stdio: stdio.map(Into::into) }))
}

pub fn tear_down(bundle: &Bundle) -> Result<()> {
    // Only hooks need a worker, which can wait for them.
    let has_hooks = bundle.hooks().poststop().iter().flatten().next().is_some();
    let teardown = Teardown(bundle.clone());
    if let Some(warning) = if has_hooks { teardown.run() } else { teardown.perform() }? {
        log::warn!("task {}: {warning}", bundle.id);
    }
    Ok(())
}

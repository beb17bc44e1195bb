//! containerd's ttrpc `Task` service: it turns requests into calls on a [`Task`].

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim::api::*;
use containerd_shim::protos::shim::oci::ProcessDetails;
use containerd_shim::protos::ttrpc::{self, Code};
use containerd_shim::protos::types::task::ProcessInfo;
use containerd_shim::{ExitSignal, TtrpcContext, TtrpcResult, util};
use rustix::process::Signal;

use crate::bundle::Bundle;
use crate::daemon::Containerd;
use crate::events::Events;
use crate::process::{Phase, lock};
use crate::stdio::Addresses;
use crate::task::{self, Task};

/// An error that clients tell from others by its code.
#[derive(Debug)]
pub enum Refusal {
    Missing(String),
    Exists(String),
    State(&'static str),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(what) | Self::Exists(what) => f.write_str(what),
            Self::State(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for Refusal {}

fn answer<T>(work: impl FnOnce() -> Result<T>) -> TtrpcResult<T> {
    work().map_err(|error| {
        let code = match error.downcast_ref() {
            Some(Refusal::Missing(_)) => Code::NOT_FOUND,
            Some(Refusal::Exists(_)) => Code::ALREADY_EXISTS,
            Some(Refusal::State(_)) => Code::FAILED_PRECONDITION,
            None => Code::UNKNOWN,
        };
        ttrpc::Error::RpcStatus(ttrpc::get_status(code, format!("{error:#}")))
    })
}

/// How long the server stays for a Create that `start` has announced.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(10);
/// containerd's clock for a request starts before ours does.
const DEADLINE_MARGIN: Duration = Duration::from_secs(1);
const SHUT_DOWN: Refusal = Refusal::State("the shim is shutting down");

/// A task, from the arrival of its Create on.
struct Slot {
    /// Empty during Create; then the task, or `None` if Create failed.
    task: OnceLock<Option<Arc<Task>>>,
    bundle: PathBuf,
    cancelled: Arc<AtomicBool>,
    /// From when on containerd may have given up on Create because its time has run out.
    deadline: Option<Instant>,
}

impl Slot {
    fn new(context: &TtrpcContext, bundle: &str) -> Self {
        let timeout = u64::try_from(context.timeout_nano).ok().filter(|nanos| *nanos > 0);
        let timeout =
            timeout.map(|nanos| Duration::from_nanos(nanos).saturating_sub(DEADLINE_MARGIN));
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        Self { task: OnceLock::new(), bundle: bundle.into(), cancelled: Arc::default(), deadline }
    }

    /// Waits for Create, and cancels it if the client has. After a timeout the compile goes on, or
    /// else a module that takes longer than the kubelet waits would never reach the cache.
    fn abandon(&self, id: &str, namespace: &str) {
        if self.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            self.cancelled.store(true, Ordering::SeqCst);
        } else {
            // containerd will not wait, and without the bundle that it removes there is no teardown.
            let bundle = Bundle::load(id, namespace, &self.bundle);
            if let Err(error) = bundle.and_then(|bundle| task::tear_down(&bundle)) {
                log::error!("task {id}: {error:#}");
            }
        }
        self.task.wait();
    }
}

#[derive(Default)]
struct State {
    tasks: HashMap<String, Arc<Slot>>,
    /// The tasks that `start` has sent here and whose Create has not come, each with its expiry.
    reservations: HashMap<String, Instant>,
    /// A containerd that tires of a Create sends Delete and Shutdown, and waits for neither. So
    /// Delete waits for that Create, and Shutdown, by this count, for that Delete.
    deleting: usize,
    is_shut_down: bool,
}

pub struct Service {
    containerd: Containerd,
    events: Events,
    exit: Arc<ExitSignal>,
    socket: Option<String>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Service {
    pub fn new(containerd: Containerd, events: Events, exit: Arc<ExitSignal>) -> Self {
        // The bundle, which holds the address, may be gone by the end.
        let socket = util::read_address()
            .inspect_err(|error| log::warn!("cannot read the address of the socket: {error}"))
            .ok();
        Self { containerd, events, exit, socket, state: Mutex::default(), changed: Condvar::new() }
    }

    fn task(&self, id: &str) -> Result<Arc<Task>> {
        let slot = lock(&self.state).tasks.get(id).cloned();
        let task = slot.and_then(|slot| slot.task.get().cloned().flatten());
        task.context(Refusal::Missing(format!("no task {id}")))
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut lock(&self.state));
        self.changed.notify_all();
        outcome
    }

    /// Ends the server, unless it has a task or gets one that has been announced.
    fn shut_down_if_idle(&self) {
        let mut state = lock(&self.state);
        loop {
            let now = Instant::now();
            state.reservations.retain(|_, expiry| *expiry > now);
            if state.deleting == 0 && (!state.tasks.is_empty() || state.reservations.is_empty()) {
                break;
            }
            let timeout = state
                .reservations
                .values()
                .min()
                .map_or(RESERVATION_TIMEOUT, |expiry| *expiry - now);
            state =
                self.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
        }
        // The socket is removed only once, since after that it may be another server's.
        if state.tasks.is_empty() && !std::mem::replace(&mut state.is_shut_down, true) {
            // Before the answer: `delete` follows it at once, and leaves a live server's socket.
            if let Some(address) = &self.socket {
                crate::socket::remove(address);
            }
            self.exit.signal();
        }
    }
}

impl containerd_shim::Task for Service {
    fn create(
        &self,
        context: &TtrpcContext,
        request: CreateTaskRequest,
    ) -> TtrpcResult<CreateTaskResponse> {
        answer(|| {
            let id = request.id.clone();
            let slot = self.change(|state| {
                ensure!(!state.is_shut_down, SHUT_DOWN);
                state.reservations.remove(&id);
                match state.tasks.entry(id.clone()) {
                    Entry::Occupied(_) => bail!(Refusal::Exists(format!("task {id}"))),
                    Entry::Vacant(entry) => {
                        Ok(entry.insert(Arc::new(Slot::new(context, &request.bundle))).clone())
                    }
                }
            })?;
            let task = Task::create(&self.containerd, &self.events, request, &slot.cancelled);
            if task.is_err() {
                self.change(|state| state.tasks.remove(&id));
            }
            slot.task.get_or_init(|| task.as_ref().ok().cloned());
            Ok(CreateTaskResponse { pid: task?.init.pid(), ..Default::default() })
        })
    }

    fn start(&self, _: &TtrpcContext, request: StartRequest) -> TtrpcResult<StartResponse> {
        answer(|| {
            let task = self.task(&request.id)?;
            match &*request.exec_id {
                "" => task.start_init()?,
                exec_id => task.start_exec(exec_id)?,
            }
            wasmlsm_guest::heap::trim();
            Ok(StartResponse { pid: task.process(&request.exec_id)?.pid(), ..Default::default() })
        })
    }

    fn state(&self, _: &TtrpcContext, request: StateRequest) -> TtrpcResult<StateResponse> {
        answer(|| {
            let task = self.task(&request.id)?;
            let process = task.process(&request.exec_id)?;
            let (status, exit) = match process.phase() {
                Phase::Created => (Status::CREATED, None),
                Phase::Running if task.is_paused() => (Status::PAUSED, None),
                Phase::Running => (Status::RUNNING, None),
                Phase::Exited(exit) => (Status::STOPPED, Some(exit)),
            };
            let Addresses { stdin, stdout, stderr, terminal } = process.addresses.clone();
            Ok(StateResponse {
                id: if request.exec_id.is_empty() { request.id } else { request.exec_id.clone() },
                exec_id: request.exec_id,
                bundle: task.bundle.path.to_string_lossy().into(),
                pid: process.pid(),
                status: status.into(),
                stdin,
                stdout,
                stderr,
                terminal,
                exit_status: exit.map_or(0, |exit| exit.status),
                exited_at: exit.map(|exit| exit.at.into()).into(),
                ..Default::default()
            })
        })
    }

    fn wait(&self, _: &TtrpcContext, request: WaitRequest) -> TtrpcResult<WaitResponse> {
        answer(|| {
            let process = self.task(&request.id)?.process(&request.exec_id)?;
            let exit = process.wait();
            Ok(WaitResponse {
                exit_status: exit.status,
                exited_at: Some(exit.at.into()).into(),
                ..Default::default()
            })
        })
    }

    fn kill(&self, _: &TtrpcContext, request: KillRequest) -> TtrpcResult<Empty> {
        answer(|| {
            let number = request.signal.cast_signed();
            ensure!((1..=libc::SIGRTMAX()).contains(&number), "{number} is not a signal");
            // SAFETY: it is a valid number, and goes to another process, whose libc is not our concern.
            let signal = unsafe { Signal::from_raw_unchecked(number) };
            self.task(&request.id)?
                .kill(&request.exec_id, signal, request.all)
                .map(|()| Empty::new())
        })
    }

    fn delete(&self, _: &TtrpcContext, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        let slot = self.change(|state| {
            state.deleting += 1;
            state.tasks.get(&request.id).cloned()
        });
        let unfinished =
            slot.filter(|slot| request.exec_id.is_empty() && slot.task.get().is_none());
        let response = answer(|| {
            if let Some(slot) = &unfinished {
                slot.abandon(&request.id, &self.containerd.namespace);
            }
            let (pid, exit) = self.task(&request.id)?.delete(&request.exec_id)?;
            if request.exec_id.is_empty() {
                self.change(|state| state.tasks.remove(&request.id));
            }
            Ok(DeleteResponse {
                pid,
                exit_status: exit.status,
                exited_at: Some(exit.at.into()).into(),
                ..Default::default()
            })
        });
        self.change(|state| state.deleting -= 1);
        // A containerd that has tired of this Delete too hangs up, and its Shutdown may be lost.
        if unfinished.is_some() {
            self.shut_down_if_idle();
        }
        response
    }

    fn exec(&self, _: &TtrpcContext, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        answer(|| {
            let ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } =
                request;
            let spec = serde_json::from_slice(&spec.value).and_then(|mut json| {
                crate::spec_fixups::process::drop_unknown_capabilities(&mut json);
                serde_json::from_value::<oci_spec::runtime::Process>(json)
            });
            let mut spec = spec.context("cannot read the process's spec")?;
            spec.set_terminal(Some(terminal));
            let addresses = Addresses { stdin, stdout, stderr, terminal };
            self.task(&id)?.add_exec(&exec_id, addresses, spec).map(|()| Empty::new())
        })
    }

    fn pids(&self, _: &TtrpcContext, request: PidsRequest) -> TtrpcResult<PidsResponse> {
        answer(|| {
            let task = self.task(&request.id)?;
            let describe = |pid: i32| {
                let pid = pid.cast_unsigned();
                let details = task
                    .exec_id_of(pid)
                    .map(|exec_id| ProcessDetails { exec_id, ..Default::default() });
                let info =
                    details.map(|details| util::convert_to_any(Box::new(details))).transpose()?;
                Ok(ProcessInfo { pid, info: info.into(), ..Default::default() })
            };
            let processes =
                task.bundle.cgroup.pids()?.into_iter().map(describe).collect::<Result<_>>()?;
            Ok(PidsResponse { processes, ..Default::default() })
        })
    }

    fn stats(&self, _: &TtrpcContext, request: StatsRequest) -> TtrpcResult<StatsResponse> {
        answer(|| {
            let stats = self.task(&request.id)?.bundle.cgroup.metrics()?;
            Ok(StatsResponse { stats: Some(stats).into(), ..Default::default() })
        })
    }

    fn update(&self, _: &TtrpcContext, request: UpdateTaskRequest) -> TtrpcResult<Empty> {
        answer(|| {
            let bundle = &self.task(&request.id)?.bundle;
            if let Some(resources) = request.resources.as_ref() {
                let original = serde_json::to_value(bundle.linux()?.resources())?;
                let directory = Bundle::own_folder(&bundle.path);
                let updated = bundle.cgroup.update(&resources.value, original, &directory);
                updated.context("cannot update the task's limits")?;
            }
            Ok(Empty::new())
        })
    }

    fn pause(&self, _: &TtrpcContext, request: PauseRequest) -> TtrpcResult<Empty> {
        answer(|| self.task(&request.id)?.set_paused(true).map(|()| Empty::new()))
    }

    fn resume(&self, _: &TtrpcContext, request: ResumeRequest) -> TtrpcResult<Empty> {
        answer(|| self.task(&request.id)?.set_paused(false).map(|()| Empty::new()))
    }

    fn resize_pty(&self, _: &TtrpcContext, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        answer(|| {
            let process = self.task(&request.id)?.process(&request.exec_id)?;
            process.streams.resize(request.width, request.height).map(|()| Empty::new())
        })
    }

    fn close_io(&self, _: &TtrpcContext, request: CloseIORequest) -> TtrpcResult<Empty> {
        answer(|| {
            let process = self.task(&request.id)?.process(&request.exec_id)?;
            if request.stdin {
                process.streams.close_stdin();
            }
            Ok(Empty::new())
        })
    }

    fn connect(
        &self,
        context: &TtrpcContext,
        request: ConnectRequest,
    ) -> TtrpcResult<ConnectResponse> {
        if context.metadata.contains_key(crate::socket::RESERVE_KEY) {
            answer(|| {
                let mut state = lock(&self.state);
                ensure!(!state.is_shut_down, SHUT_DOWN);
                let now = Instant::now();
                state.reservations.retain(|_, expiry| *expiry > now);
                state.reservations.insert(request.id.clone(), now + RESERVATION_TIMEOUT);
                Ok(())
            })?;
        }
        Ok(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.task(&request.id).map_or(0, |task| task.init.pid()),
            version: crate::VERSION.into(),
            ..Default::default()
        })
    }

    fn shutdown(&self, _: &TtrpcContext, _: ShutdownRequest) -> TtrpcResult<Empty> {
        self.shut_down_if_idle();
        Ok(Empty::new())
    }
}

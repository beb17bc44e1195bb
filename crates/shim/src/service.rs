//! containerd's ttrpc `Task` service: it turns requests into calls on a [`Task`].

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use anyhow::{Context, Result, bail};
use containerd_shim::api::*;
use containerd_shim::protos::shim::oci::ProcessDetails;
use containerd_shim::protos::ttrpc::{self, Code};
use containerd_shim::protos::types::task::ProcessInfo;
use containerd_shim::{ExitSignal, TtrpcContext, TtrpcResult, util};
use rustix::process::Signal;

use crate::daemon::Containerd;
use crate::events::Events;
use crate::process::{Phase, lock};
use crate::stdio::Addresses;
use crate::task::Task;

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

/// Empty during Create; then the task, or `None` if Create failed.
type Slot = Arc<OnceLock<Option<Arc<Task>>>>;

pub struct Service {
    containerd: Containerd,
    events: Events,
    exit: Arc<ExitSignal>,
    /// The socket's address, until it is removed. After that it may be another server's.
    socket: Mutex<Option<String>>,
    tasks: Mutex<HashMap<String, Slot>>,
    /// A containerd that tires of a Create sends Delete and Shutdown, and waits for neither. So
    /// Delete waits for that Create, and Shutdown, by this count, for that Delete.
    deleting: Mutex<usize>,
    deleted: Condvar,
}

impl Service {
    pub fn new(containerd: Containerd, events: Events, exit: Arc<ExitSignal>) -> Self {
        Self {
            containerd,
            events,
            exit,
            // The bundle, which holds it, may be gone by the end.
            socket: Mutex::new(util::read_address().ok()),
            tasks: Mutex::default(),
            deleting: Mutex::default(),
            deleted: Condvar::new(),
        }
    }

    fn task(&self, id: &str) -> Result<Arc<Task>> {
        let task = lock(&self.tasks).get(id).and_then(|slot| slot.get().cloned().flatten());
        task.context(Refusal::Missing(format!("no task {id}")))
    }
}

impl containerd_shim::Task for Service {
    fn create(
        &self,
        _: &TtrpcContext,
        request: CreateTaskRequest,
    ) -> TtrpcResult<CreateTaskResponse> {
        answer(|| {
            let id = request.id.clone();
            let slot = match lock(&self.tasks).entry(id.clone()) {
                Entry::Occupied(_) => bail!(Refusal::Exists(format!("task {id}"))),
                Entry::Vacant(entry) => entry.insert(Slot::default()).clone(),
            };
            let task = Task::create(&self.containerd, &self.events, request);
            if task.is_err() {
                lock(&self.tasks).remove(&id);
            }
            slot.get_or_init(|| task.as_ref().ok().cloned());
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
            anyhow::ensure!((1..=libc::SIGRTMAX()).contains(&number), "{number} is not a signal");
            // SAFETY: it is a valid number, and goes to another process, whose libc is not our concern.
            let signal = unsafe { Signal::from_raw_unchecked(number) };
            self.task(&request.id)?
                .kill(&request.exec_id, signal, request.all)
                .map(|()| Empty::new())
        })
    }

    fn delete(&self, _: &TtrpcContext, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        *lock(&self.deleting) += 1;
        let response = answer(|| {
            let slot = lock(&self.tasks).get(&request.id).cloned();
            slot.inspect(|slot| _ = slot.wait());
            let (pid, exit) = self.task(&request.id)?.delete(&request.exec_id)?;
            if request.exec_id.is_empty() {
                lock(&self.tasks).remove(&request.id);
            }
            Ok(DeleteResponse {
                pid,
                exit_status: exit.status,
                exited_at: Some(exit.at.into()).into(),
                ..Default::default()
            })
        });
        *lock(&self.deleting) -= 1;
        self.deleted.notify_all();
        response
    }

    fn exec(&self, _: &TtrpcContext, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        answer(|| {
            let ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } =
                request;
            let mut spec: oci_spec::runtime::Process =
                serde_json::from_slice(&spec.value).context("cannot read the process's spec")?;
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
                let resources = serde_json::from_slice(&resources.value)
                    .context("cannot read the resources")?;
                bundle.cgroup.update(resources, bundle.linux()?.resources().as_ref())?;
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

    fn connect(&self, _: &TtrpcContext, request: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        Ok(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.task(&request.id).map_or(0, |task| task.init.pid()),
            version: crate::VERSION.into(),
            ..Default::default()
        })
    }

    fn shutdown(&self, _: &TtrpcContext, _: ShutdownRequest) -> TtrpcResult<Empty> {
        drop(self.deleted.wait_while(lock(&self.deleting), |count| *count > 0));
        if lock(&self.tasks).is_empty() {
            // Before the answer: `delete` follows it at once, and leaves a live server's socket.
            if let Some(address) = lock(&self.socket).take() {
                crate::socket::remove(&address);
            }
            self.exit.signal();
        }
        Ok(Empty::new())
    }
}

//! Records what a task does. One thread for each task receives events from the gate and from the
//! kernel, and writes the audit log.
//!
//! This code runs in the server, as root, and treats every event from the task as untrusted.
//! Subscribing to the kernel's reports is a job for a worker, and the teardown calls
//! [`remove_socket`]. This code may call [`crate::worker`], [`crate::oci`] and [`crate::sys`].

mod audit_loop;
mod calls;
mod cgroup;
mod kernel;
mod native;
mod reports;
mod requests;
mod subscribe;
mod trace_socket;

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use audit_loop::AuditLoop;
pub use calls::Observed;
use cgroup::CgroupEvents;
use kernel::KernelEvents;
pub use native::RunningTask;
use requests::Requests;
use rustix::process::Pid;
use trace_socket::TraceSocket;
pub use trace_socket::{remove_socket, save_policy};
use wasmlsm_audit::log::Writer;
use wasmlsm_audit::{Event, EventReceiver, EventSender, Recorder};
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::node::Storage;
use wasmlsm_policy::{LogMode, Mode, POD_UID, Plan, Workload};

use crate::oci::bundle::Bundle;
use crate::sys::lock;

/// How long the end of a task waits for its audit thread. A native program can block that thread in
/// the kernel, with a lingering socket or with memory that is mapped from a stalled mount.
const FINISH_TIMEOUT: Duration = Duration::from_secs(60);

/// The audit thread of one task. The thread ends when this value is dropped.
pub struct AuditThread {
    sender: EventSender,
    /// Whether the BPF programs report every access of the task's native programs.
    records_native: bool,
    /// Whether the thread is prepared for native programs.
    watches_native: Mutex<bool>,
    requests: Requests,
    /// Closing the pipe stops the thread, which then sends one message.
    thread: Mutex<Option<(PipeWriter, mpsc::Receiver<()>)>>,
}

impl AuditThread {
    /// Starts the thread. Fails if the policy asks for records that this node cannot make.
    pub fn start(
        bundle: &Bundle,
        init: Pid,
        logs: &Storage,
        plan: &Plan,
        confinement: &Confinement,
    ) -> Result<Self> {
        let policy = plan.policy();
        // In audit mode a lost event would become a missing rule, so the guest blocks when the pipe
        // is full.
        let (receiver, sender) = EventReceiver::open(policy.mode == Mode::Audit)?;
        let requests = Requests::new()?;
        // A pod's pause container does nothing that is worth a thread and a log.
        if bundle.pod() == Some(&bundle.id) {
            let (watches_native, thread) = (Mutex::new(true), Mutex::default());
            return Ok(Self { sender, records_native: false, watches_native, requests, thread });
        }
        let runs_native = plan.workload() == Workload::Native || bundle.has_start_hooks();
        let mut kernel = KernelEvents::new(bundle, init, plan, confinement, runs_native)?;
        kernel.subscribe_if_needed()?;
        let watches_native = Mutex::new(kernel.mapper().is_some());
        let records_native = kernel.reports_all_accesses();
        let cgroup = CgroupEvents::open(bundle, init, plan, confinement, kernel.has_fexit())?;
        let mut log = Writer::new(
            logs.clone(),
            bundle.identity(),
            Event {
                service: bundle.compose_service(),
                pod_uid: bundle.annotation(POD_UID).map(String::from),
                ..Event::start(policy, &confinement.watched)
            },
        );
        if policy.records_allowed_operations() {
            log.create().with_context(|| {
                format!("cannot write the task's audit log; make room in {}, or name another `dir` under `[logs]`", logs.dir.display())
            })?;
        }
        let warn = |error: &_| log::warn!("task {}: {error:#}", bundle.id);
        let stderr =
            (policy.log == LogMode::Stderr).then(|| stderr_of(init).inspect_err(warn).ok());
        let trace_socket =
            TraceSocket::listen(bundle).context("cannot make the socket for `wasmlsm trace`")?;
        let audit_loop = AuditLoop::new(
            &bundle.id,
            policy,
            Recorder::new(log, policy.mode),
            stderr.flatten(),
            requests.clone(),
        );
        let (stop, stopper) = io::pipe()?;
        let (finish, finished) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            audit_loop.run(receiver, kernel, cgroup, trace_socket, &stop);
            let _ = finish.send(());
        })?;
        let thread = Mutex::new(Some((stopper, finished)));
        Ok(Self { sender, records_native, watches_native, requests, thread })
    }

    /// Returns the descriptors through which a Wasm process sends its events.
    pub fn sender(&self) -> &EventSender {
        &self.sender
    }

    /// Stops the thread, and returns once the log is complete or [`FINISH_TIMEOUT`] has passed.
    pub fn finish(&self) {
        if let Some((stopper, finished)) = lock(&self.thread).take() {
            drop(stopper);
            if finished.recv_timeout(FINISH_TIMEOUT).is_err() {
                log::error!(
                    "a task's audit thread has panicked or is blocked, so its audit log is incomplete"
                );
            }
        }
    }
}

impl Drop for AuditThread {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Opens the stderr of `pid` again, in non-blocking mode. This is safe only while that process
/// still runs our own code, so that the descriptor is known to be its pipe or terminal.
fn stderr_of(pid: Pid) -> Result<File> {
    let opened = File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(format!("/proc/{pid}/fd/2"));
    opened.context("cannot open the task's stderr")
}

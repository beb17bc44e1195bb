//! Records what a task does. One thread for each task receives events from the gate and from the
//! kernel, and writes the audit log.
//!
//! This code runs in the server, as root, and treats every event from the task as untrusted.
//! Subscribing to the kernel's reports is a job for a worker, and the teardown calls
//! [`remove_socket`]. This code may call [`crate::worker`], [`crate::oci`] and [`crate::sys`].

mod audit_loop;
mod kernel;
mod subscribe;
mod trace_socket;

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use audit_loop::AuditLoop;
use kernel::KernelEvents;
use rustix::process::Pid;
use trace_socket::TraceSocket;
pub use trace_socket::remove_socket;
use wasmlsm_audit::log::Writer;
use wasmlsm_audit::{Event, EventReceiver, EventSender, Recorder};
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::node::Storage;
use wasmlsm_policy::{LogMode, Mode, Plan, Policy};

use crate::oci::bundle::Bundle;
use crate::sys::lock;

/// The audit thread of one task. The thread ends when this value is dropped.
pub struct AuditThread {
    sender: EventSender,
    /// Whether the kernel reports every access of the task's native programs.
    records_native: bool,
    thread: Mutex<Option<(PipeWriter, JoinHandle<()>)>>,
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
        // A pod's pause container does nothing that is worth a thread and a log.
        if bundle.pod() == Some(&bundle.id) {
            return Ok(Self { sender, records_native: false, thread: Mutex::default() });
        }
        let mut kernel = KernelEvents::new(bundle, init, plan, confinement);
        kernel.subscribe_if_needed()?;
        let records_native = kernel.reports_all_accesses();
        let mut log = Writer::new(
            logs.clone(),
            bundle.identity(),
            Event::start(policy, &confinement.watched),
        );
        if policy.records_allowed_operations() {
            log.create().with_context(|| {
                format!("cannot write the task's audit log; make room in {}, or name another `dir` under `[logs]`", logs.dir.display())
            })?;
        }
        let stderr = (kernel.is_watching() && policy.log == LogMode::Stderr)
            .then(|| stderr_of(init))
            .transpose()?;
        let trace_socket =
            TraceSocket::listen(bundle).context("cannot make the socket for `wasmlsm trace`")?;
        let audit_loop =
            AuditLoop::new(&bundle.id, policy, Recorder::new(log, policy.mode), stderr);
        let (stop, stopper) = io::pipe()?;
        let thread = std::thread::Builder::new()
            .spawn(move || audit_loop.run(receiver, kernel, trace_socket, &stop))?;
        Ok(Self { sender, records_native, thread: Mutex::new(Some((stopper, thread))) })
    }

    /// Returns the descriptors through which a Wasm process sends its events.
    pub fn sender(&self) -> &EventSender {
        &self.sender
    }

    /// Refuses to exec a native program if `policy` needs records of it that would not be made.
    pub fn check_native(&self, policy: &Policy) -> Result<()> {
        ensure!(
            self.records_native || !kernel::needs_allowed_accesses(policy),
            "nothing would record a native program in this Wasm task; run it as a task of its own"
        );
        Ok(())
    }

    /// Stops the thread, and returns once the log is complete.
    pub fn finish(&self) {
        if let Some((stopper, thread)) = lock(&self.thread).take() {
            drop(stopper);
            if thread.join().is_err() {
                log::error!("a task's audit thread panicked, so its audit log is incomplete");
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

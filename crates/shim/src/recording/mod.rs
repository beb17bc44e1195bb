//! Records what a task does: a thread that hears its gates and the kernel, and writes its log.

mod kernel;
mod scribe;
mod tracers;

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use kernel::Kernel;
use rustix::process::Pid;
use scribe::Scribe;
use tracers::Tracers;
pub use tracers::remove_socket;
use wasmlsm_audit::log::Writer;
use wasmlsm_audit::{Event, Inbox, Outlet, Recorder};
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::node::Storage;
use wasmlsm_policy::{LogMode, Mode, Plan, Policy};

use crate::bundle::Bundle;
use crate::process::lock;

/// One task's. The thread ends when this is dropped.
pub struct Recording {
    outlet: Outlet,
    /// Whether the kernel tells of all that native code does.
    sees_native: bool,
    thread: Mutex<Option<(PipeWriter, JoinHandle<()>)>>,
}

impl Recording {
    /// Fails if the policy asks for records that cannot be made.
    pub fn start(
        bundle: &Bundle,
        init: Pid,
        logs: &Storage,
        plan: &Plan,
        confinement: &Confinement,
    ) -> Result<Self> {
        let policy = plan.policy();
        // In audit mode a lost event would be a missing rule, so there the guest waits.
        let (inbox, outlet) = Inbox::open(policy.mode == Mode::Audit)?;
        if bundle.pod() == Some(&bundle.id) {
            return Ok(Self { outlet, sees_native: false, thread: Mutex::default() });
        }
        let mut kernel = Kernel::new(bundle, init, plan, confinement);
        kernel.watch_from_the_start()?;
        let sees_native = kernel.sees_everything();
        let mut log = Writer::new(
            logs.clone(),
            bundle.identity(),
            Event::start(policy, &confinement.watched),
        );
        if policy.records_what_is_allowed() {
            log.create().with_context(|| {
                format!("cannot write the task's audit log; make room in {}, or name another `dir` under `[logs]`", logs.dir.display())
            })?;
        }
        let stderr = (kernel.is_watching() && policy.log == LogMode::Stderr)
            .then(|| stderr_of(init))
            .transpose()?;
        let tracers =
            Tracers::listen(bundle).context("cannot make the socket for `wasmlsm trace`")?;
        let scribe = Scribe::new(&bundle.id, policy, Recorder::new(log, policy.mode), stderr);
        let (stop, stopper) = io::pipe()?;
        let thread =
            std::thread::Builder::new().spawn(move || scribe.run(inbox, kernel, tracers, &stop))?;
        Ok(Self { outlet, sees_native, thread: Mutex::new(Some((stopper, thread))) })
    }

    /// For one more Wasm process.
    pub fn outlet(&self) -> io::Result<[OwnedFd; 2]> {
        Ok([self.outlet.pipe.try_clone()?, self.outlet.board.try_clone()?])
    }

    /// Refuses a further, native process that `policy` wants records of, if there would be none.
    pub fn check_native(&self, policy: &Policy) -> Result<()> {
        ensure!(
            self.sees_native || !kernel::must_see_everything(policy),
            "nothing would record a native program in this Wasm task; run it as a task of its own"
        );
        Ok(())
    }

    /// Returns once the log is whole.
    pub fn finish(&self) {
        if let Some((stopper, thread)) = lock(&self.thread).take() {
            drop(stopper);
            if thread.join().is_err() {
                log::error!("a task's recorder panicked, so its audit log is incomplete");
            }
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Our own way into the pipe or terminal of a process that still runs only our code. It never waits.
fn stderr_of(pid: Pid) -> Result<File> {
    let opened = File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(format!("/proc/{pid}/fd/2"));
    opened.context("cannot open the task's stderr")
}

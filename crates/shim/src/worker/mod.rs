//! Runs a job in a worker: a single-threaded root process that exits when the job is done.
//!
//! Workers are forked from a zygote, which the server forks before it has any thread or task, so a
//! worker's memory contains nothing about other tasks. A job needs a worker if it enters a mount or
//! user namespace, changes the working directory, runs our code after a fork, or calls `waitpid`,
//! which would race with the server's reaper. The one exception is in `runtime/rootfs.rs`, where
//! `containerd_shim` forks the server for an unusual mount.
//!
//! `worker_main` and [`Job::execute`] run in the worker, and the rest in the server. This code may
//! call only [`crate::oci`]. The jobs themselves are in the directories that need them.

use std::fs::File;

use anyhow::{Result, anyhow, ensure};
use containerd_shimkit::zygote::{WireFd, Zygote};
use rustix::process::{Pid, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::oci::bundle::Bundle;
use crate::oci::bundle_lock;

/// Work that can be sent to a worker. A descriptor in a job must be wrapped in [`WireFd`].
pub trait Job: Serialize + DeserializeOwned + 'static {
    type Output: Serialize + DeserializeOwned + 'static;

    /// Whether the worker is killed when the server dies. This suits a job that may wait for a long
    /// time and whose unfinished work the teardown removes. Any other job runs to its end.
    const DIES_WITH_SERVER: bool = false;

    /// Does the work in the calling process.
    fn execute(self) -> Result<Self::Output>;

    /// Does the work in a new worker. The worker's children are reparented to the server.
    fn run_in_worker(self) -> Result<Self::Output> {
        send_to_worker(self, None)
    }

    /// Like [`Self::run_in_worker`], for a job that creates something which the teardown of `bundle`
    /// removes. The teardown waits until the job has ended.
    fn run_before_teardown(self, bundle: &Bundle) -> Result<Self::Output> {
        send_to_worker(self, Some(bundle_lock::shared(bundle)?))
    }
}

fn send_to_worker<J: Job>(job: J, lock: Option<File>) -> Result<J::Output> {
    let worker = std::panic::catch_unwind(|| Zygote::global().spawn()).map_err(|_| {
        anyhow!("cannot start a worker process; is the node short of pids or memory?")
    })?;
    let server = rustix::process::getpid().as_raw_pid();
    let outcome = worker.try_run(worker_main::<J>, (job, server, lock.map(WireFd::new)));
    outcome
        .map_err(|error| anyhow!("a worker process failed: {error}"))?
        .map_err(anyhow::Error::msg)
}

fn worker_main<J: Job>(
    (job, server, _lock): (J, i32, Option<WireFd<File>>),
) -> Result<J::Output, String> {
    let work = || {
        if J::DIES_WITH_SERVER {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        }
        // The kernel sends no signal if the parent had died before the request.
        let is_orphan = rustix::process::getppid() != Pid::from_raw(server);
        ensure!(!(J::DIES_WITH_SERVER && is_orphan), "the shim has died");
        // The job's descriptors arrive without close-on-exec, and a hook must not inherit them.
        wasmlsm_guest::descriptors::close_on_exec()?;
        job.execute()
    };
    work().map_err(|error| format!("{error:#}"))
}

//! Runs a job in a process of its own, with one thread, that knows of no other task.
//!
//! That is for work which changes namespaces or the working directory, forks, or waits for children.

use std::fs::File;

use anyhow::{Result, anyhow, ensure};
use containerd_shimkit::zygote::{WireFd, Zygote};
use rustix::process::{Pid, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bundle::Bundle;
use crate::bundle_lock;

/// Work for a worker. Descriptors travel in it as `WireFd`.
pub trait Job: Serialize + DeserializeOwned + 'static {
    type Output: Serialize + DeserializeOwned + 'static;

    /// Whether the worker is killed when the server dies. That suits a job which may wait long, and
    /// whose unfinished work the teardown removes. Any other job runs to its end.
    const DIES_WITH_SERVER: bool = false;

    /// Does the work in this process.
    fn perform(self) -> Result<Self::Output>;

    /// Does the work in a new worker, whose children then pass to the server.
    fn run(self) -> Result<Self::Output> {
        run_in_worker(self, None)
    }

    /// The same for work that adds to what the teardown of `bundle` removes, and so must precede it.
    fn run_before_teardown(self, bundle: &Bundle) -> Result<Self::Output> {
        run_in_worker(self, Some(bundle_lock::shared(bundle)?))
    }
}

fn run_in_worker<J: Job>(job: J, lock: Option<File>) -> Result<J::Output> {
    let worker = std::panic::catch_unwind(|| Zygote::global().spawn()).map_err(|_| {
        anyhow!("cannot start a worker process; is the node short of pids or memory?")
    })?;
    let server = rustix::process::getpid().as_raw_pid();
    let outcome = worker.try_run(perform::<J>, (job, server, lock.map(WireFd::new)));
    outcome
        .map_err(|error| anyhow!("a worker process failed: {error}"))?
        .map_err(anyhow::Error::msg)
}

fn perform<J: Job>(
    (job, server, _lock): (J, i32, Option<WireFd<File>>),
) -> Result<J::Output, String> {
    let work = || {
        if J::DIES_WITH_SERVER {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        }
        // The kernel sends no signal for a parent that has died already.
        let is_orphan = rustix::process::getppid() != Pid::from_raw(server);
        ensure!(!(J::DIES_WITH_SERVER && is_orphan), "the shim has died");
        // The job's descriptors have arrived without close-on-exec, and no hook may inherit them.
        wasmlsm_guest::descriptors::close_on_exec()?;
        job.perform()
    };
    work().map_err(|error| format!("{error:#}"))
}

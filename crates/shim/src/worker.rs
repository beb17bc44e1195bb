//! Runs a job in a process of its own, with one thread, that knows of no other task.
//!
//! That is for work which changes namespaces or the working directory, forks, or waits for children.

use anyhow::{Result, anyhow};
use containerd_shimkit::zygote::Zygote;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Work for a worker. Descriptors travel in it as `WireFd`.
pub trait Job: Serialize + DeserializeOwned + 'static {
    type Output: Serialize + DeserializeOwned + 'static;

    /// Does the work in this process.
    fn perform(self) -> Result<Self::Output>;

    /// Does the work in a new worker, whose children then pass to the server.
    fn run(self) -> Result<Self::Output> {
        let worker = std::panic::catch_unwind(|| Zygote::global().spawn()).map_err(|_| {
            anyhow!("cannot start a worker process; is the node short of pids or memory?")
        })?;
        let outcome = worker.try_run(perform::<Self>, self);
        outcome
            .map_err(|error| anyhow!("a worker process failed: {error}"))?
            .map_err(anyhow::Error::msg)
    }
}

fn perform<J: Job>(job: J) -> Result<J::Output, String> {
    job.perform().map_err(|error| format!("{error:#}"))
}

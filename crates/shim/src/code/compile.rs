//! Runs the compiler process within the node's limits.

use std::os::unix::process::CommandExt;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Resource, Rlimit};
use wasmlsm_engine::MemoryLayout;
use wasmlsm_guest::compiler::{self, CompilerKilled, Job};

use super::budget::Budget;
use crate::sys::reaper::{self, ExitMonitor};

/// Compiles `module` in a confined process. Setting `cancelled` kills that process.
pub fn in_confined_process(
    module: &[u8],
    layout: MemoryLayout,
    budget: &Budget,
    cancelled: &AtomicBool,
) -> Result<Vec<u8>> {
    let slot = budget.take_slot(cancelled)?;
    let exits = ExitMonitor::subscribe()?;
    let threads = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(usize::try_from(budget.0.millicpus.div_ceil(1000))?);
    let mut command = compiler::command_for(Job::Compile(layout), threads);
    let spawned = reaper::spawn(command.arg0(crate::containerd::BINARY_NAME))
        .context("cannot start the compiler")?;
    let pid = Pid::from_child(&spawned.0);
    // The compiler has inherited the shim's low OOM score, but it should be the first process that
    // the OOM killer picks.
    if let Err(error) = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000") {
        log::warn!("cannot raise the compiler's OOM score: {error}");
    }
    if let Err(error) = slot.cgroup.create_with_process(pid, &budget.resources()?) {
        log::warn!("the compiler has no cgroup, so only its memory is limited: {error:#}");
        let limit = Rlimit { current: Some(budget.0.memory), maximum: Some(budget.0.memory) };
        rustix::process::prlimit(Some(pid), Resource::Data, limit)?;
    }
    let code = compiler::run_cancellable(cancelled, spawned, module, || (), |_| exits.wait(pid));
    code.map_err(|error| match error.is::<CompilerKilled>() {
        true => anyhow!(
            "the compiler was killed, most likely for needing over {} MiB; raise `memory` under `[compile]` in the node's configuration",
            budget.0.memory >> 20
        ),
        false => error,
    })
}

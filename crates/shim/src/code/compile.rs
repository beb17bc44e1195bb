//! Runs the compiler within the operator's budget.

use std::os::unix::process::CommandExt;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Resource, Rlimit};
use wasmlsm_guest::compiler::{self, Starved};

use super::budget::Budget;
use crate::reaper::{self, Exits};

/// The code for `module`, unless `cancelled` is set first.
pub fn confined(module: &[u8], budget: &Budget, cancelled: &AtomicBool) -> Result<Vec<u8>> {
    let slot = budget.take_slot(cancelled)?;
    let exits = Exits::from_now()?;
    let threads = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(usize::try_from(budget.0.millicpus.div_ceil(1000))?);
    let spawned = reaper::spawn(compiler::command(threads).arg0(crate::NAME))
        .context("cannot start the compiler")?;
    let pid = Pid::from_child(&spawned.0);
    // It has inherited the shim's standing, and should be the first to go.
    if let Err(error) = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000") {
        log::warn!("cannot raise the compiler's OOM score: {error}");
    }
    if let Err(error) = slot.cgroup.enclose(pid, &budget.resources()?) {
        log::warn!("the compiler has no cgroup, so only its memory is limited: {error:#}");
        let limit = Rlimit { current: Some(budget.0.memory), maximum: Some(budget.0.memory) };
        rustix::process::prlimit(Some(pid), Resource::Data, limit)?;
    }
    let code = compiler::drive_unless(cancelled, spawned, module, || (), |_| exits.wait(pid));
    code.map_err(|error| match error.is::<Starved>() {
        true => anyhow!(
            "the compiler was killed, most likely for needing over {} MiB; raise `memory` under `[compile]` in the node's configuration",
            budget.0.memory >> 20
        ),
        false => error,
    })
}

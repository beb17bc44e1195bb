//! Sandboxes the process that compiles a module, which needs only memory, threads and its stdio.

use std::os::fd::AsFd;

use wasmlsm_policy::{KernelSupport, NetAccess, Plan, Policy, Workload};

use crate::error::Context;
use crate::{Result, capabilities, landlock, seccomp};

/// Takes away this process's privileges and its access to files, the network and other processes.
/// The process must be single-threaded.
pub fn restrict() -> Result<()> {
    // With `no_new_privs` already set, probing Landlock's features needs no second thread.
    rustix::thread::set_no_new_privs(true).context("set no_new_privs")?;
    // On a kernel without Landlock, a task gets this far only if the operator has allowed that.
    let support = KernelSupport { landlock: landlock::abi(), bpf: Err(String::new()) };
    let empty_plan = support
        .usable_landlock()
        .is_ok()
        .then(|| Plan::new(Policy::default(), Workload::Wasm, &support));
    let empty_plan = empty_plan
        .transpose()
        .map_err(|error| std::io::Error::other(error.to_string()))
        .context("plan the compiler's sandbox")?;
    let ruleset =
        empty_plan.map(|plan| landlock::ruleset(&plan, &NetAccess::default(), std::iter::empty()));
    capabilities::become_nobody()?;
    if let Some(ruleset) = ruleset {
        landlock::restrict(ruleset?.as_fd())?;
    }
    seccomp::allow_only_compiler()
}

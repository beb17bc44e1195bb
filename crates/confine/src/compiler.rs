//! The confinement of the process that compiles a module: it needs memory, threads and its stdio.

use std::os::fd::AsFd;

use wasmlsm_policy::{NetAccess, Plan, Policy, Support, Workload};

use crate::error::Doing;
use crate::{Result, capabilities, landlock, seccomp};

/// Leaves this process, which must have one thread, no privilege, file, network or other process.
pub fn restrict() -> Result<()> {
    // This comes first so that asking for Landlock's features takes no second thread.
    rustix::thread::set_no_new_privs(true).doing("give up gaining privileges")?;
    // Without Landlock no task gets this far, unless the operator has said that it may.
    let support = Support { landlock: landlock::abi(), bpf: Err(String::new()) };
    let nothing = support
        .usable_landlock()
        .is_ok()
        .then(|| Plan::new(Policy::default(), Workload::Wasm, &support));
    let nothing = nothing
        .transpose()
        .map_err(|error| std::io::Error::other(error.to_string()))
        .doing("plan the compiler's sandbox")?;
    let ruleset =
        nothing.map(|plan| landlock::ruleset(&plan, &NetAccess::default(), std::iter::empty()));
    capabilities::become_nobody()?;
    if let Some(ruleset) = ruleset {
        landlock::restrict(ruleset?.as_fd())?;
    }
    seccomp::allow_only_computing()
}

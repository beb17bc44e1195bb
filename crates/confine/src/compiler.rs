//! The confinement of the process that compiles a module: it needs memory, threads and its stdio.

use std::os::fd::AsFd;

use rustix::process::{DumpableBehavior, Gid, Uid};
use wasmlsm_policy::{Plan, Policy, Support, Workload};

use crate::error::Doing;
use crate::{Error, Result, landlock, seccomp};

const NOBODY: u32 = 65534;

/// Leaves this process, which must have one thread, no privilege, file, network or other process.
pub fn restrict() -> Result<()> {
    let support = Support { landlock: landlock::abi(), bpf: Err(String::new()) };
    let nothing = Plan::new(Policy::default(), Workload::Wasm, &support);
    let nothing = nothing
        .map_err(|why| Error::refused("the compiler", "it cannot be confined", why.to_string()))?;
    let ruleset = landlock::ruleset(&nothing, std::iter::empty())?;
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        rustix::thread::set_thread_groups(&[])
            .and_then(|()| rustix::thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid))
            .doing("give up root")?;
    }
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .doing("forbid debugging")?;
    landlock::restrict(ruleset.as_fd())?;
    seccomp::allow_only_computing()
}

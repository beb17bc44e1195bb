//! The capabilities that a task gives up on top of what its spec says.

use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::CapabilitySet;
use wasmlsm_policy::{Plan, Workload};

use crate::Result;
use crate::error::Doing;

/// Those that make a difference to some WASI call.
const FOR_WASI: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::NET_BIND_SERVICE);

/// Drops what the plan does not keep. With `no_new_privs` set, no `execve` brings it back.
pub fn limit(plan: &Plan) -> Result<()> {
    let listed = plan.policy().capabilities.map_or(u64::MAX, |listed| listed.0);
    let mut kept = CapabilitySet::from_bits_retain(listed);
    if !plan.every_socket() {
        // With it, a source route sends a packet elsewhere than the address that was judged.
        kept -= CapabilitySet::NET_RAW;
    }
    if plan.workload() == Workload::Wasm {
        kept &= FOR_WASI;
    }
    let bounding = kept;
    // `execve` would leave a user other than root only the ambient ones, and a Wasm task makes none.
    if !rustix::process::geteuid().is_root() {
        let mut ambient = CapabilitySet::empty();
        for (_, capability) in kept.iter_names() {
            match rustix::thread::capability_is_in_ambient_set(capability) {
                // One that this kernel does not know.
                Err(rustix::io::Errno::INVAL) => {}
                result => ambient.set(capability, result.doing("read the ambient capabilities")?),
            }
        }
        kept = ambient;
    }
    // So that this holds without Landlock too.
    rustix::thread::set_no_new_privs(true).doing("give up gaining privileges")?;
    let mut sets = rustix::thread::capabilities(None).doing("read the capabilities")?;
    if sets.effective.contains(CapabilitySet::SETPCAP) {
        for capability in CapabilitySet::all().difference(bounding).iter_names().map(|(_, own)| own)
        {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                // One that this kernel does not know.
                Err(rustix::io::Errno::INVAL) => {}
                result => result.doing("drop a capability from the bounding set")?,
            }
        }
    }
    sets.effective &= kept;
    sets.permitted &= kept;
    sets.inheritable &= kept;
    rustix::thread::set_capabilities(None, sets).doing("drop capabilities")
}

/// Makes this process, which must have one thread, one with no privilege that no other can debug.
pub fn become_nobody() -> Result<()> {
    const NOBODY: u32 = 65534;
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        rustix::thread::set_thread_groups(&[])
            .and_then(|()| rustix::thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid))
            .doing("give up root")?;
    }
    rustix::thread::set_no_new_privs(true).doing("give up gaining privileges")?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).doing("forbid debugging")
}

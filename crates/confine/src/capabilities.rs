//! Drops the capabilities that the OCI spec gives a task but that its policy does not allow.

use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::CapabilitySet;
use wasmlsm_policy::{Plan, Workload};

use crate::Result;
use crate::error::Context;

/// The capabilities that affect the result of some WASI call.
const WASI_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::NET_BIND_SERVICE);

/// Drops every capability that the plan does not keep, and sets `no_new_privs` so that `execve`
/// cannot restore any.
pub fn limit(plan: &Plan) -> Result<()> {
    let listed = plan.policy().capabilities.map_or(u64::MAX, |listed| listed.0);
    let mut kept = CapabilitySet::from_bits_retain(listed);
    if !plan.allows_every_socket() {
        // With CAP_NET_RAW, a source route could send a packet to a different address than the one
        // that was checked.
        kept -= CapabilitySet::NET_RAW;
    }
    if plan.needs_route_socket() {
        // The socket is allowed only for reading the configuration of the network.
        kept -= CapabilitySet::NET_ADMIN;
    }
    if plan.workload() == Workload::Wasm {
        kept &= WASI_CAPABILITIES;
    }
    let bounding = kept;
    // `execve` leaves a non-root user only its ambient capabilities. A Wasm task never calls
    // `execve`, so the same reduction is made here.
    if !rustix::process::geteuid().is_root() {
        let mut ambient = CapabilitySet::empty();
        for (_, capability) in kept.iter_names() {
            match rustix::thread::capability_is_in_ambient_set(capability) {
                // This kernel does not know the capability.
                Err(rustix::io::Errno::INVAL) => {}
                result => ambient.set(capability, result.context("read the ambient capabilities")?),
            }
        }
        kept = ambient;
    }
    // Entering Landlock sets this flag too, but a task may run without Landlock.
    rustix::thread::set_no_new_privs(true).context("set no_new_privs")?;
    let mut sets = rustix::thread::capabilities(None).context("read the capabilities")?;
    if sets.effective.contains(CapabilitySet::SETPCAP) {
        for capability in
            CapabilitySet::all().difference(bounding).iter_names().map(|(_, flag)| flag)
        {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                // This kernel does not know the capability.
                Err(rustix::io::Errno::INVAL) => {}
                result => result.context("drop a capability from the bounding set")?,
            }
        }
    }
    sets.effective &= kept;
    sets.permitted &= kept;
    sets.inheritable &= kept;
    rustix::thread::set_capabilities(None, sets).context("drop capabilities")
}

/// Switches from root to the user `nobody`, sets `no_new_privs`, and prevents other processes from
/// debugging this one. The process must be single-threaded.
pub fn become_nobody() -> Result<()> {
    const NOBODY: u32 = 65534;
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        rustix::thread::set_thread_groups(&[])
            .and_then(|()| rustix::thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid))
            .context("give up root")?;
    }
    rustix::thread::set_no_new_privs(true).context("set no_new_privs")?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .context("forbid debugging")
}

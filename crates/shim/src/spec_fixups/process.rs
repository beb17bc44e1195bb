//! The spec's `process`, for init and for exec.

use anyhow::Result;
use oci_spec::runtime::{
    Capabilities, Capability, LinuxCapabilities, PosixRlimitBuilder, PosixRlimitType, Process,
};
use rustix::process::{Resource, Rlimit};
use rustix::thread::CapabilitySet;
use serde::Deserialize;
use serde_json::{Value, json};

/// runc's umask for a process whose spec has none.
pub const DEFAULT_UMASK: u32 = 0o022;

/// Leaves out the capabilities that this build does not know, as runc does, so that the spec parses.
pub fn drop_unknown_capabilities(process: &mut Value) {
    let sets = process.get_mut("capabilities").and_then(Value::as_object_mut);
    for names in sets.into_iter().flat_map(|sets| sets.values_mut()).filter_map(Value::as_array_mut)
    {
        names.retain(|name| {
            let is_known = Capability::deserialize(name).is_ok();
            if !is_known {
                log::warn!("the unknown capability {name} is left out");
            }
            is_known
        });
    }
}

/// The capabilities that a new process has until it has entered its working directory.
///
/// Clients leave an empty set out, and libcontainer would leave such a set unchanged, which is all
/// that root has. runc enters the working directory before it drops privileges, so its user need
/// not have access to it. We enter it later, after our own mounts, and need one capability for that.
pub fn initial_capabilities(process: &Process) -> LinuxCapabilities {
    let set = |pick: fn(&LinuxCapabilities) -> &Option<Capabilities>, extra: &[Capability]| {
        let given = process.capabilities().iter().flat_map(pick).flatten();
        Some(given.chain(extra).copied().collect())
    };
    let mut sets = LinuxCapabilities::default();
    sets.set_bounding(set(LinuxCapabilities::bounding, &[]))
        .set_effective(set(LinuxCapabilities::effective, &[Capability::DacReadSearch]))
        .set_permitted(set(LinuxCapabilities::permitted, &[Capability::DacReadSearch]))
        .set_inheritable(set(LinuxCapabilities::inheritable, &[]));
    // The kernel raises an ambient capability only if it is permitted, which the extra one is not.
    let permitted = set(LinuxCapabilities::permitted, &[]).unwrap_or_default();
    sets.set_ambient(set(LinuxCapabilities::ambient, &[]).map(|ambient| &ambient & &permitted));
    sets
}

pub(super) fn apply(json: &mut Value, process: &Process) -> Result<()> {
    json["capabilities"] = serde_json::to_value(initial_capabilities(process))?;
    json["user"]["umask"] = json!(process.user().umask().unwrap_or(DEFAULT_UMASK));
    // Init makes its terminal itself, and enters its working directory once that has been made.
    json["terminal"] = false.into();
    json["cwd"] = "/".into();
    keep_memlock_limit(json, process)
}

/// libcgroups sets `RLIMIT_MEMLOCK` to 128 MiB to load its device program, and init would inherit that.
fn keep_memlock_limit(json: &mut Value, process: &Process) -> Result<()> {
    let mut limits = process.rlimits().clone().unwrap_or_default();
    let is_named = limits.iter().any(|limit| limit.typ() == PosixRlimitType::RlimitMemlock);
    // Without this capability, a limit that has been lowered cannot be raised again.
    let may_raise =
        rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::SYS_RESOURCE);
    if may_raise && !is_named {
        let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Memlock);
        let limit = PosixRlimitBuilder::default().typ(PosixRlimitType::RlimitMemlock);
        limits.push(
            limit.soft(current.unwrap_or(u64::MAX)).hard(maximum.unwrap_or(u64::MAX)).build()?,
        );
        json["rlimits"] = serde_json::to_value(limits)?;
    }
    Ok(())
}

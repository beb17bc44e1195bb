//! Rewrites the spec's `process` for libcontainer.

use anyhow::Result;
use oci_spec::runtime::{PosixRlimitBuilder, PosixRlimitType, Process};
use rustix::process::{Resource, Rlimit};
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use crate::oci::process::{DEFAULT_UMASK, initial_capabilities};

pub(super) fn apply(json: &mut Value, process: &Process) -> Result<()> {
    json["capabilities"] = serde_json::to_value(initial_capabilities(process))?;
    json["user"]["umask"] = json!(process.user().umask().unwrap_or(DEFAULT_UMASK));
    // Init creates its terminal itself, and enters its working directory only after a worker has
    // created it.
    json["terminal"] = false.into();
    json["cwd"] = "/".into();
    // A Spin application needs no command, so the server may have supplied one.
    json["args"] = json!(process.args());
    keep_memlock_limit(json, process)
}

/// Keeps the shim's `RLIMIT_MEMLOCK` for init. libcgroups sets that limit to 128 MiB to load its
/// device program, and init would otherwise inherit the new value.
fn keep_memlock_limit(json: &mut Value, process: &Process) -> Result<()> {
    let mut limits = process.rlimits().clone().unwrap_or_default();
    let is_named = limits.iter().any(|limit| limit.typ() == PosixRlimitType::RlimitMemlock);
    // Without this capability, a hard limit that has been lowered cannot be raised again.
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

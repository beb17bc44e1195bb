//! Interprets the spec's `process` as runc does, for init and for exec'd processes.

use anyhow::Result;
use oci_spec::runtime::{Capabilities, Capability, LinuxCapabilities, Process};
use serde::Deserialize;
use serde_json::Value;
use wasmlsm_guest::Invocation;

/// runc's umask for a process whose spec has none.
pub const DEFAULT_UMASK: u32 = 0o022;

/// Returns the arguments, environment and working directory of `process`.
pub fn invocation(process: &Process) -> Result<Invocation> {
    let environment = process.env().as_deref().unwrap_or_default();
    Invocation::new(process.args().clone().unwrap_or_default(), environment, process.cwd())
}

/// Gives an exec'd `process` the settings of `init` wherever its request has none.
pub fn inherit(process: &mut Process, init: &Process) {
    process.set_capabilities(process.capabilities().clone().or(init.capabilities().clone()));
    process.set_rlimits(process.rlimits().clone().or(init.rlimits().clone()));
    process.set_apparmor_profile(
        process.apparmor_profile().clone().or(init.apparmor_profile().clone()),
    );
    process.set_oom_score_adj(process.oom_score_adj().or(init.oom_score_adj()));
}

/// Removes the capabilities that this build does not know, as runc does, so that the spec parses.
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

/// Returns the capabilities that a new process has until it has entered its working directory.
///
/// Every set is present in the result. Clients omit an empty set, and libcontainer would leave an
/// omitted set unchanged, with all of root's capabilities in it.
///
/// `CAP_DAC_READ_SEARCH` is added. runc enters the working directory before it drops privileges, so
/// the spec's user needs no access to it. We enter it later, after our own mounts have been made.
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
    // An ambient capability must be permitted, and the added one is not permitted for long.
    let permitted = set(LinuxCapabilities::permitted, &[]).unwrap_or_default();
    sets.set_ambient(set(LinuxCapabilities::ambient, &[]).map(|ambient| &ambient & &permitted));
    sets
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn process(mut fields: Value) -> Process {
        fields["cwd"] = "/".into();
        fields["user"] = json!({ "uid": 0, "gid": 0 });
        drop_unknown_capabilities(&mut fields);
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn an_omitted_capability_set_is_empty_and_not_inherited_from_root() {
        let sets = initial_capabilities(&process(json!({ "capabilities": {} })));
        assert_eq!(*sets.bounding(), Some(Capabilities::new()));
        assert_eq!(*sets.effective(), Some([Capability::DacReadSearch].into()));
    }

    #[test]
    fn the_temporary_capability_does_not_become_ambient() {
        let ambient = ["CAP_KILL", "CAP_DAC_READ_SEARCH"];
        let given = json!({ "capabilities": { "permitted": ["CAP_KILL"], "ambient": ambient } });
        let sets = initial_capabilities(&process(given));
        assert_eq!(*sets.ambient(), Some([Capability::Kill].into()));
    }

    #[test]
    fn an_unknown_capability_is_dropped_and_a_known_one_is_kept() {
        let given = json!({ "capabilities": { "bounding": ["CAP_FUTURE", "CAP_KILL"] } });
        let sets = initial_capabilities(&process(given));
        assert_eq!(*sets.bounding(), Some([Capability::Kill].into()));
    }

    #[test]
    fn an_exec_inherits_only_what_its_request_omits() {
        let init = process(json!({ "oomScoreAdj": 5, "apparmorProfile": "strict" }));
        let mut exec = process(json!({ "oomScoreAdj": 7 }));
        inherit(&mut exec, &init);
        assert_eq!(exec.oom_score_adj(), Some(7));
        assert_eq!(exec.apparmor_profile().as_deref(), Some("strict"));
    }
}

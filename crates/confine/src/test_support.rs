//! Builds policies and plans for the unit tests.

use wasmlsm_policy::{KernelSupport, Plan, Policy, Workload};

/// The policy of these annotations, whose keys lack the `wasmlsm.io/` prefix.
pub fn policy(annotations: &[(&str, &str)]) -> Policy {
    let keys = Vec::from_iter(annotations.iter().map(|(key, _)| format!("wasmlsm.io/{key}")));
    let values = annotations.iter().map(|(_, value)| *value);
    Policy::from_annotations(keys.iter().map(String::as_str).zip(values), None).unwrap()
}

/// The plan for these annotations on a node with Landlock ABI 6 and the BPF LSM.
pub fn plan(workload: Workload, annotations: &[(&str, &str)]) -> Plan {
    Plan::new(policy(annotations), workload, &KernelSupport { landlock: Ok(6), bpf: Ok(()) })
        .unwrap()
}

//! Learns a policy from a task's audit log, and checks that the policy is minimal.

use std::fs;

use serde_json::{Value, json};

use crate::{records, run, run_ok};

/// Returns the policy that `wasmlsm learn` writes for the task `id`.
pub fn learn(id: &str) -> String {
    run_ok(&format!("wasmlsm learn {id}"))
}

/// Returns one variant of the policy learned from `id` for each of its file rights and network
/// rules. Each pair holds the removed right and the policy without it.
fn policies_missing_one_right(id: &str) -> Vec<(String, String)> {
    let policy = serde_json::from_str::<Value>(&run_ok(&format!("wasmlsm learn --json {id}")))
        .unwrap()["policy"]
        .take();
    let rules = |kind: &str| {
        Vec::from_iter(
            policy["allow"][kind]
                .as_array()
                .into_iter()
                .flatten()
                .map(|rule| rule.as_str().unwrap()),
        )
    };
    let mut edits = Vec::from_iter(rules("net").iter().map(|rule| format!("net-allow={rule}")));
    for (path, flags) in rules("fs").iter().map(|rule| rule.rsplit_once(':').unwrap()) {
        edits.extend(flags.replace("ro", "R,RDir").split(',').map(|flag| format!("{path}:{flag}")));
    }
    let without = |edit: String| {
        fs::write("/run/less.json", policy.to_string()).unwrap();
        run(["wasmlsm", "policy", "remove", "/run/less.json", &edit]).ok();
        (edit, fs::read_to_string("/run/less.json").unwrap())
    };
    edits.into_iter().map(without).collect()
}

/// Asserts that the learned policy gives the same results as audit mode, and that removing any
/// right causes a denial. Returns the policy.
///
/// `work` sets up its files, runs a task with the given annotation, and returns the task's id and
/// results.
pub fn assert_learned_policy_is_minimal(work: impl Fn(&str, &str) -> (String, String)) -> String {
    let denials = |id: &str| records::count(id, json!({ "verdict": "denied" }));
    let (audit_id, results) = work("mode", "audit");
    let policy = learn(&audit_id);
    let (enforced_id, enforced_results) = work("policy-inline", &policy);
    assert_eq!(
        (denials(&enforced_id), enforced_results),
        (0, results),
        "under {policy}{:#?}",
        records::read_all(&enforced_id)
    );
    let narrower = policies_missing_one_right(&audit_id);
    assert!(!narrower.is_empty());
    for (right, narrowed) in narrower {
        let (id, _) = work("policy-inline", &narrowed);
        assert!(denials(&id) > 0, "{right} is not needed in {policy}");
    }
    policy
}

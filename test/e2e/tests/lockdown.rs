//! Tests under kernel lockdown. They need their own virtual machine, because lockdown lasts until a
//! reboot.

use serde_json::Value;
use wasmlsm_e2e::{node, run};

/// Returns the exit status of `wasmlsm doctor`, and its checks of the BPF canary and of the other
/// programs.
fn doctor() -> (i32, [Value; 2]) {
    let outcome = run(["wasmlsm", "doctor", "--json"]);
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let named = |name| checks.iter().find(|check| check["name"] == name).unwrap().clone();
    (outcome.status, ["bpf-lsm", "bpf-programs"].map(named))
}

/// Under lockdown the verifier rejects programs that read kernel memory. The canary reads none.
#[test]
fn doctor_fails_when_the_canary_works_and_the_verifier_rejects_other_programs() {
    node::require_test_node();
    // Lockdown is not namespaced, so outside a virtual machine it would affect the host.
    let vendor = std::fs::read_to_string("/sys/class/dmi/id/sys_vendor").unwrap();
    assert!(vendor.trim() == "QEMU" && std::fs::exists("/job/command").unwrap(), "use hack/vm");

    let (status, [_, programs]) = doctor();
    assert_eq!(
        programs["found"],
        "the kernel accepted guard, net, file, ipc, watch-file, watch-net, watch-ipc"
    );
    assert_eq!(status, 0);
    assert!(node::bpf_status().is_empty());

    std::fs::write("/sys/kernel/security/lockdown", "confidentiality").unwrap();
    let (status, [canary, programs]) = doctor();
    assert_eq!((&canary["status"], &programs["status"]), (&"ok".into(), &"error".into()));
    let found = programs["found"].as_str().unwrap();
    assert!(found.starts_with("the kernel rejected net, file, ipc"), "{found}");
    assert_eq!(status, 1);
}

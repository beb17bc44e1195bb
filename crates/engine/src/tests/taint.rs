//! How a taint ends the startup rules, in the gate and in the kernel.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use wasmlsm_audit::Op;
use wasmlsm_policy::{AuditContext, FileKind, Rights, When};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::sockets::SocketAddrUse::TcpConnect;

use super::fixture::{Fixture, GateConfig, READ, ROOT_FD, WRITE, call, open, policy};
use crate::Gate;
use crate::gate::Outcome;

/// Builds a gate, and returns it with the number of times that its taint hook has run.
fn gate_with_hook(tree: &Fixture, config: GateConfig) -> (Arc<Gate>, impl Fn() -> usize) {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let gate = tree.gate(config).when_tainted(move || _ = counter.fetch_add(1, Ordering::SeqCst));
    (Arc::new(gate), move || runs.load(Ordering::SeqCst))
}

/// `secret` is readable only at startup, and reading or writing in `public` taints the task.
fn file_rules(tree: &Fixture) -> GateConfig {
    let mut files = tree.allow(&[("public", Rights::RO)]);
    files.allow_when(&tree.path("secret"), FileKind::Dir, Rights::READ, When::Startup, "startup");
    let mut watched = AuditContext::default();
    watched.taint.allow_when(
        &tree.path("public"),
        FileKind::Dir,
        Rights::RW,
        When::Always,
        "taint",
    );
    GateConfig { files, watched, ..GateConfig::default() }
}

#[test]
fn a_taint_ends_startup_rules_at_once_and_runs_the_hook_after_the_tainting_call() {
    let tree = Fixture::new();
    let (gate, hook_runs) = gate_with_hook(&tree, file_rules(&tree));
    let mut instance = tree.preopen(gate);
    assert!(open(&instance, "secret/key", READ).is_ok());

    let (permit, _) = call(&instance).check_open((ROOT_FD, "public/file"), READ).unwrap();
    assert_eq!(hook_runs(), 0);
    instance.finish_call(&permit, Outcome::Succeeded).unwrap();
    assert_eq!(hook_runs(), 1);

    assert_eq!(open(&instance, "secret/key", READ), Err(ErrorCode::Access));
    assert!(open(&instance, "public/file", READ).is_ok());
    assert_eq!(hook_runs(), 1);
    let ops: Vec<_> = tree.events().iter().map(|event| event.op).collect();
    assert_eq!(ops, [Op::Taint, Op::Read]);
}

#[test]
fn a_denied_call_does_not_taint() {
    let tree = Fixture::new();
    let instance = tree.preopen(tree.gate(file_rules(&tree)));
    assert_eq!(open(&instance, "public/file", WRITE), Err(ErrorCode::Access));
    assert!(open(&instance, "secret/key", READ).is_ok());
}

#[test]
fn a_tainting_connect_runs_the_hook_at_once_unless_it_needs_a_startup_rule() {
    let rules = r#"
        allow: {net: "connect tcp 192.0.2.1:80"}
        startup: {net: "connect tcp 192.0.2.2:80"}
        taint: {net: "connect tcp *:80"}"#;
    let [always, at_startup] = ["192.0.2.1:80", "192.0.2.2:80"].map(|text| text.parse().unwrap());
    for (address, expected_runs) in [(always, 1), (at_startup, 0)] {
        let tree = Fixture::new();
        let config = GateConfig { policy: policy(rules), ..GateConfig::default() };
        let (gate, hook_runs) = gate_with_hook(&tree, config);
        assert!(gate.allows_socket_address(address, TcpConnect));
        assert_eq!(hook_runs(), expected_runs);
        assert!(!gate.allows_socket_address(at_startup, TcpConnect));
        assert_eq!(hook_runs(), 1);
    }
}

#[test]
fn an_http_request_taints_only_a_task_that_has_startup_rules() {
    for (section, expected_runs) in [("startup", 1), ("allow", 0)] {
        let tree = Fixture::new();
        let policy = policy(&format!(r#"{section}: {{net: "connect tcp 192.0.2.1:80"}}"#));
        let (gate, hook_runs) =
            gate_with_hook(&tree, GateConfig { policy, ..GateConfig::default() });
        gate.taint_by_request();
        gate.taint_by_request();
        assert_eq!((hook_runs(), tree.events().len()), (expected_runs, expected_runs));
    }
}

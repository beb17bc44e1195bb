//! A single-node Kubernetes cluster on the test node.
//!
//! Starting it is costly, so the tests of a suite share one. Each test uses a namespace of its own.

pub mod agent;
pub mod control_plane;
mod programs;
pub mod worker;

use std::path::Path;
use std::sync::Once;

pub use programs::{API, HOME, KUBECONFIG, apply, get, helm, kubectl, program, send, wait_for_log};
use serde_json::{Value, json};

use crate::eventually;

/// Starts a cluster whose node has the runtime and the agent, unless that has been done already.
pub fn ensure_ready() {
    static READY: Once = Once::new();
    READY.call_once(|| {
        control_plane::start();
        agent::install();
        control_plane::start_controllers();
        worker::start_containerd("wasmlsm", &["wasmlsm.io/*"]);
        worker::start_kubelet();
        agent::start("");
        eventually("the node is registered", || {
            kubectl("label node node wasmlsm.io/runtime=true").status == 0
        });
        kubectl("wait --for condition=Ready --timeout 200s node/node").ok();
    });
}

/// Creates a namespace, and waits until pods can start in it.
pub fn create_namespace(name: &str, labels: Value) {
    ensure_ready();
    let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } });
    let account = json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": "default", "namespace": name } });
    let both = json!({ "apiVersion": "v1", "kind": "List", "items": [namespace, account] });
    // The controller manager creates the account too, and may win the race.
    let outcome = apply(&both);
    assert!(outcome.status == 0 || outcome.stderr.contains("AlreadyExists"), "{outcome:#?}");
    let file = format!("{}/namespaces/{name}.json", agent::STATE);
    eventually("the agent has seen the namespace", || Path::new(&file).exists());
}

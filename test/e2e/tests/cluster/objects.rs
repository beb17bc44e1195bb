//! Builds the objects and tasks that the tests share.

use serde_json::{Value, json};
use wasmlsm_e2e::cluster::{apply, get, kubectl, send, wait_for_log};
use wasmlsm_e2e::{Guest, Task, TempTree, eventually, node};
use wasmlsm_policy::cluster::API_VERSION;
use wasmlsm_policy::{CONTAINER_NAME, POD_NAMESPACE};

fn resource(kind: &str, metadata: Value, spec: Value) -> Value {
    json!({ "apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec })
}

pub fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    resource("SandboxPolicy", json!({ "namespace": namespace, "name": name }), spec)
}

pub fn cluster_policy(name: &str, spec: Value) -> Value {
    resource("ClusterSandboxPolicy", json!({ "name": name }), spec)
}

/// A constraint on the namespaces that have the label `NAME=true`.
pub fn constraint(name: &str, mut spec: Value) -> Value {
    spec["namespaceSelector"] = json!({ "matchLabels": { name: "true" } });
    resource("SandboxConstraint", json!({ "name": name }), spec)
}

/// A policy document with the one file rule `rule`.
pub fn allowing(rule: &str) -> Value {
    json!({ "allow": { "fs": [rule] } })
}

pub fn list(items: &[Value]) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": items })
}

/// Applies `resources`, and waits for their status, which an agent writes after its files.
pub fn publish(resources: &[Value]) {
    apply(&list(resources)).ok();
    wait_for_status(resources);
}

pub fn wait_for_status(resources: &[Value]) {
    eventually("each resource has its status", || {
        let filter = "jsonpath={.metadata.generation}={.status.conditions[0].observedGeneration}";
        resources.iter().all(|resource| {
            let found = send(&format!("get -o {filter}"), resource);
            found.ok().split_once('=').is_some_and(|(now, seen)| now == seen)
        })
    });
}

/// The files that [`task`] mounts.
pub fn files() -> TempTree {
    TempTree::new("a=first b=second c=third")
}

/// A native task that the shim takes for one of a pod in `namespace`. It has `files` in `/data`, and
/// starts much faster than a real pod.
pub fn task(namespace: &str, files: &TempTree) -> Task {
    let task = Task::new(Guest::Native).mount(files.root(), "/data");
    task.annotation(POD_NAMESPACE, namespace).annotation(CONTAINER_NAME, "app")
}

/// Runs `task`, and returns the names of the [`files`] that it can read.
#[track_caller]
pub fn readable(task: Task) -> String {
    let outcome = task.run(&["read /data/a", "read /data/b", "read /data/c"]);
    let answers = outcome.ok().lines().zip("abc".chars());
    answers.filter(|(answer, _)| *answer != "EACCES").map(|(_, name)| name).collect()
}

/// A pod whose one container, `app`, runs `command` once.
pub fn pod(namespace: &str, name: &str, annotations: Value, command: &[&str]) -> Value {
    let containers = json!([{ "name": "app", "image": node::PROBES, "command": command }]);
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "namespace": namespace, "name": name, "annotations": annotations },
        "spec": { "runtimeClassName": "wasmlsm", "restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": containers },
    })
}

/// Waits until a container has answered `say done`, and returns its earlier answers. `source` has
/// the arguments for `kubectl logs`.
#[track_caller]
pub fn answers(source: &str) -> String {
    wait_for_log(source, "ok done");
    let log = kubectl(&format!("logs {source}"));
    let lines =
        log.ok().lines().filter(|line| !line.starts_with("wasmlsm: ") && *line != "ok done");
    Vec::from_iter(lines).join(", ")
}

/// Waits until an Event in `namespace` has `text`.
#[track_caller]
pub fn wait_for_event(namespace: &str, text: &str) {
    eventually(&format!("an event says {text:?}"), || {
        let events = get(&format!("events -n {namespace}"));
        let messages = events["items"].as_array().unwrap().iter();
        messages.filter_map(|event| event["message"].as_str()).any(|message| message.contains(text))
    });
}

/// The row of `kubectl get`, with single spaces and without the column AGE, which is at `age`.
pub fn row(object: &str, age: usize) -> String {
    let table = kubectl(&format!("get {object} --no-headers"));
    let mut words = Vec::from_iter(table.ok().split_whitespace());
    words.remove(age);
    words.join(" ")
}

//! The ValidatingAdmissionPolicy.

use serde_json::{Value, json};
use wasmlsm_e2e::cluster::{apply, create_namespace, kubectl, send};
use wasmlsm_e2e::{Outcome, eventually};
use wasmlsm_policy::ANNOTATION_KEYS;

use crate::objects::{list, pod};

/// A pod that no node runs.
fn unscheduled(namespace: &str, annotations: Value, runtime_class: Option<&str>) -> Value {
    let mut pod = pod(namespace, "app", annotations, &["/probe"]);
    pod["spec"]["runtimeClassName"] = json!(runtime_class);
    pod["spec"]["nodeSelector"] = json!({ "no-such": "node" });
    pod
}

/// Each kind of workload, with `pod` as its template and without any replica.
fn workloads(pod: &Value) -> Vec<Value> {
    let labels = json!({ "app": "app" });
    let job_template = json!({ "metadata": { "labels": labels, "annotations": pod["metadata"]["annotations"] }, "spec": pod["spec"] });
    let mut template = job_template.clone();
    template["spec"]["restartPolicy"] = "Always".into();
    let selector = json!({ "matchLabels": labels });
    let replicated = json!({ "replicas": 0, "selector": selector, "template": template });
    let job = json!({ "template": job_template });
    let kinds = [
        ("apps/v1", "Deployment", replicated.clone()),
        ("apps/v1", "ReplicaSet", replicated.clone()),
        ("apps/v1", "StatefulSet", replicated),
        ("apps/v1", "DaemonSet", json!({ "selector": selector, "template": template })),
        ("batch/v1", "CronJob", json!({ "schedule": "@yearly", "jobTemplate": { "spec": job } })),
        ("batch/v1", "Job", job),
        ("v1", "ReplicationController", json!({ "replicas": 0, "template": template })),
    ];
    let metadata = json!({ "namespace": pod["metadata"]["namespace"], "name": "app" });
    let object = |(version, kind, spec)| json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec });
    kinds.map(object).into()
}

/// Submits `pod` and each kind of workload that has it as its template.
fn try_all(pod: Value) -> Outcome {
    send("create --dry-run=server", &list(&[workloads(&pod), vec![pod]].concat()))
}

#[track_caller]
fn assert_all_refused(pod: Value, message: &str) {
    let (count, outcome) = (workloads(&pod).len() + 1, try_all(pod));
    assert_eq!(outcome.stderr.matches(message).count(), count, "{outcome:#?}");
}

#[test]
fn a_labelled_namespace_requires_the_runtime_class_for_whatever_starts_a_container() {
    create_namespace("enforced", json!({}));
    let plain = unscheduled("enforced", json!({}), None);
    try_all(plain.clone()).ok();
    apply(&list(&[workloads(&plain).swap_remove(0), plain.clone()])).ok();

    kubectl("label namespace enforced wasmlsm.io/enforce=true").ok();
    let message = "its pods must have `runtimeClassName: wasmlsm`";
    eventually("the label takes effect", || {
        kubectl("set image -n enforced --dry-run=server pod/app app=other").stderr.contains(message)
    });
    kubectl("debug -n enforced app --profile restricted --image other").assert_fails_with(message);
    kubectl("set image -n enforced deployment/app app=other").assert_fails_with(message);
    // The objects from before the label can still be managed.
    kubectl("label -n enforced pod/app deployment/app old=true").ok();
    kubectl("delete -n enforced pod/app deployment/app").ok();

    assert_all_refused(plain, message);
    try_all(unscheduled("enforced", json!({}), Some("wasmlsm"))).ok();
}

#[test]
fn mistakes_in_annotations_are_refused_in_pods_and_in_templates() {
    create_namespace("keys", json!({}));
    let with = |key: &str| unscheduled("keys", json!({ key: "value" }), Some("wasmlsm"));
    assert_all_refused(
        with("wasmlsm.io/fs-alow"),
        "unknown key `wasmlsm.io/fs-alow`; use one of: policy,",
    );
    assert_all_refused(with("wasmlsm.io/fs-alow.app"), "unknown key `wasmlsm.io/fs-alow.app`");
    assert_all_refused(with("wasmlsm.io/fs-deny.ap"), "`wasmlsm.io/fs-deny.ap` names no container");
    assert_all_refused(with("wasmlsm.io/fs-deny.x.app"), "names no container");
    assert_all_refused(with("Wasmlsm.io/fs-deny"), "in lower case");
    assert_all_refused(
        unscheduled("keys", json!({ "wasmlsm.io/log": "node" }), None),
        "another runtime would ignore",
    );

    let suffixed = |key| {
        ["", ".app", ".debugger"].map(|suffix| (format!("wasmlsm.io/{key}{suffix}"), "value"))
    };
    let valid =
        Value::from_iter(ANNOTATION_KEYS.into_iter().chain(["FS-Allow"]).flat_map(suffixed));
    try_all(unscheduled("keys", valid, Some("wasmlsm"))).ok();

    let mut misplaced = workloads(&with("other")).swap_remove(0);
    misplaced["metadata"]["annotations"] = json!({ "wasmlsm.io/fs-deny": "/:*" });
    apply(&misplaced).assert_fails_with("move them to the pod template's `metadata`");
}

#[test]
fn only_the_annotations_of_a_future_ephemeral_container_can_be_changed() {
    create_namespace("changes", json!({}));
    apply(&unscheduled("changes", json!({ "wasmlsm.io/fs-deny": "/a:*" }), Some("wasmlsm"))).ok();
    let annotate = |change: &str| {
        kubectl(&format!("annotate -n changes --overwrite pod app wasmlsm.io/{change}"))
    };
    for change in
        ["fs-deny-", "fs-deny=/b:*", "fs-allow=/:*", "fs-allow.app=/:*", "fs-allow.APP=/:*"]
    {
        annotate(change).assert_fails_with("cannot be changed");
    }
    annotate("fs-alow.shell=/:*").assert_fails_with("unknown key");
    let patch = r#"{"metadata":{"annotations":{"wasmlsm.io/log.shell":"node"}}}"#;
    kubectl(&format!("patch -n changes pod app --subresource status --patch {patch}"))
        .assert_fails_with("cannot be changed");
    for change in
        ["fs-allow.shell=/a:R", "fs-allow.shell=/b:R", "policy.debugger=none", "policy.debugger-"]
    {
        annotate(change).ok();
    }
    kubectl("debug -n changes app --profile restricted --image other -c shell").ok();
    annotate("fs-allow.shell=/:*").assert_fails_with("cannot be changed");
}

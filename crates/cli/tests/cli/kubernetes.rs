//! `wasmlsm check`, for Kubernetes manifests.

use crate::{CommandOutput, temp_dir_with, wasmlsm};

fn check(manifest: &str) -> CommandOutput {
    let config = "[namespaces.small]\nceiling = 'none'";
    let files = temp_dir_with(&[
        ("pod.yaml", manifest),
        ("config.toml", config),
        ("policies/web.yaml", "name: web"),
    ]);
    wasmlsm(
        files.path(),
        &["check", "pod.yaml", "--config", "config.toml", "--policies", "policies"],
    )
}

fn pod(annotations: &str, extra_spec: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: p, annotations: {{{annotations}}}}}\n\
         spec: {{{extra_spec} initContainers: [{{name: first}}], containers: [{{name: app}}]}}\n"
    )
}

const RUNTIME_CLASS: &str = "runtimeClassName: wasmlsm,";

#[test]
fn each_pod_in_a_manifest_is_reported() {
    let job = "apiVersion: batch/v1\nkind: CronJob\nmetadata: {name: j}\nspec: {jobTemplate: {spec: {template: {spec: {containers: []}}}}}";
    let good = pod("wasmlsm.io/policy: web, wasmlsm.io/fs-allow.first: '/a:rw'", RUNTIME_CLASS);
    let all = format!("---\napiVersion: v1\nkind: Service\n---\n{good}---\n{job}\n---\n");
    assert_eq!(check(&all).ok(), "ok: Pod/p\nok: CronJob/j does not use wasmlsm\n");
}

#[test]
fn rules_container_names_and_the_runtime_class_are_checked() {
    for (annotations, extra_spec, message) in [
        ("wasmlsm.io/fs-allow.app: '/a:Q'", RUNTIME_CLASS, "1 | /a:Q\n  |    ^"),
        (
            "wasmlsm.io/fs-allow.ap: '/a:R'",
            RUNTIME_CLASS,
            "names no container of this pod; use one of: first, app",
        ),
        ("wasmlsm.io/fs-allow: '/a:R'", "", "add `runtimeClassName: wasmlsm`"),
        (
            "wasmlsm.io/fs-allow: '/a:R'",
            "runtimeClassName: gvisor,",
            "add `runtimeClassName: wasmlsm`",
        ),
        ("wasmlsm.io/fs-allow: ['/a:R']", RUNTIME_CLASS, "is not text"),
        ("Wasmlsm.io/fs-allow: '/a:R'", RUNTIME_CLASS, "in lower case"),
        ("wasmlsm.io/policy: wbe", RUNTIME_CLASS, "no policy is called `wbe`"),
    ] {
        let result = check(&pod(annotations, extra_spec));
        assert_eq!(
            result.fails(message).fails("pod.yaml: Pod/p: error").stderr.matches("error").count(),
            1,
            "{result:?}"
        );
    }
    let bounded = pod("wasmlsm.io/net-allow: 'bind tcp *:1'", RUNTIME_CLASS)
        .replace("name: p,", "name: p, namespace: small,");
    check(&bounded).fails("above this node's ceiling `none`");
}

#[test]
fn annotations_on_a_deployment_instead_of_its_pod_template_are_an_error() {
    let misplaced = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: d, annotations: {wasmlsm.io/log: node}}\nspec: {template: {spec: {containers: []}}}";
    check(misplaced).fails("move it to the template's `metadata`");
    check("apiVersion: v1\nkind: Service").fails("has no pod");
    check("apiVersion: v1\nkind: [").fails("is not valid YAML");
}

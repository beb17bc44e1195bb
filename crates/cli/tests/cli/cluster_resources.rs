//! `wasmlsm check`, with a namespace's constraints and for the resources themselves.

use crate::{CommandOutput, temp_dir_with, wasmlsm};

const CLUSTER: &str = "
apiVersion: v1
kind: Namespace
metadata: {name: team, labels: {tier: tenant, wasmlsm.io/enforce: 'true'}}
---
apiVersion: v1
kind: Namespace
metadata: {name: free}
---
apiVersion: wasmlsm.io/v1alpha1
kind: ClusterSandboxPolicy
metadata: {name: limit}
spec:
  allow: {fs: ['/srv:ro', '/logs/*.txt:W'], net: ['connect tcp *:443']}
  deny: {fs: ['/srv/key:*']}
---
apiVersion: wasmlsm.io/v1alpha1
kind: SandboxConstraint
metadata: {name: tenants}
spec: {namespaceSelector: {matchLabels: {tier: tenant}}, ceiling: limit, auditMode: false}
";

/// Runs `wasmlsm check` with `flags`, in a directory that has `cluster.yaml` and `input.yaml`.
fn check(flags: &str, input: &str) -> CommandOutput {
    let files = temp_dir_with(&[("cluster.yaml", CLUSTER), ("input.yaml", input)]);
    wasmlsm(files.path(), &Vec::from_iter(["check"].into_iter().chain(flags.split(' '))))
}

fn in_team(input: &str) -> CommandOutput {
    check("-n team --resources cluster.yaml input.yaml", input)
}

fn pod(annotations: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: p, annotations: {{{annotations}}}}}\n\
         spec: {{runtimeClassName: wasmlsm, containers: [{{name: app}}]}}\n"
    )
}

fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "apiVersion: wasmlsm.io/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {spec}\n"
    )
}

#[test]
fn a_namespaces_constraints_apply_to_pods_documents_and_annotations() {
    let above = "above the ceiling `limit` of SandboxConstraint tenants";
    for within in ["/srv/www:R", "/logs/a.txt:W", "/*/www:R", "?/etc:ro"] {
        in_team(&pod(&format!("wasmlsm.io/fs-allow: '{within}'"))).ok();
    }
    for exceeding in ["/srv:rw", "/etc:RDir", "/srv/key:R", "/logs/a.log:W", "/etc/*:R"] {
        let manifest = pod(&format!("wasmlsm.io/fs-allow: '{exceeding}'"));
        in_team(&manifest).fails(above);
        check("-n free --resources cluster.yaml input.yaml", &manifest).ok();
    }
    in_team(&pod("wasmlsm.io/net-allow.debugger: 'bind tcp *:1'")).fails(above);
    in_team(&pod("wasmlsm.io/net-allow.debugger: 'connect tcp *:443'")).ok();
    in_team("allow: {net: ['connect tcp *:80']}").fails(above);
    in_team("allow: {net: ['connect tcp *:443']}").ok();
    check("-n team --resources cluster.yaml -a mode=audit", "").fails("`auditMode: false`");
    in_team(&pod("").replace("runtimeClassName: wasmlsm,", ""))
        .fails("is labelled wasmlsm.io/enforce=true");
}

#[test]
fn a_namespace_that_is_unknown_or_contradicted_is_reported() {
    check("-n taem --resources cluster.yaml -a log=node", "").fails("`taem` is not among");
    in_team(&pod("").replace("name: p,", "name: p, namespace: free,"))
        .fails("its namespace is `free`");
    check("-n team --resources input.yaml -a log=node", "allow: {}")
        .fails("has no Kubernetes object");
    let alone = check("-n team -a log=node", "");
    assert!(alone.ok().starts_with("ok") && alone.stderr.contains("give them with --resources"));
}

#[test]
fn the_objects_of_one_manifest_are_checked_together() {
    let manifest = |rule| {
        let policy = resource("SandboxPolicy", "web", &format!("{{allow: {{fs: ['{rule}']}}}}"));
        format!("{CLUSTER}---\n{}---\n{policy}", pod("wasmlsm.io/policy: web"))
    };
    assert_eq!(
        check("-n team input.yaml", &manifest("/srv/www:ro")).ok(),
        "ok: ClusterSandboxPolicy/limit\nok: SandboxConstraint/tenants\nok: Pod/p\nok: SandboxPolicy/web\n"
    );
    check("-n team input.yaml", &manifest("/etc:ro"))
        .fails("Pod/p: error")
        .fails("SandboxPolicy/web: error");
    let json = check("-n team --json input.yaml", &manifest("/etc:ro"));
    let report: serde_json::Value = serde_json::from_str(&json.stdout).unwrap();
    assert_eq!(report["resources"][2]["errors"].as_array().unwrap().len(), 1, "{report}");
}

#[test]
fn mistakes_in_the_resources_are_named() {
    let (policy, constraint) = ("SandboxPolicy", "SandboxConstraint");
    for (kind, name, spec, message) in [
        (policy, "a", "{allow: {fs: ['/a:Wrte']}}", "did you mean `write`?"),
        (policy, "a", "{dney: {}}", "did you mean `deny`?"),
        (policy, "a", "{allow: {fs: '/a:ro'}}", "`spec.allow.fs` is not a list of strings"),
        (policy, "a", "{allow: {dev: [null]}}", "`spec.allow.dev` is not a list of strings"),
        (policy, "a", "", "it has no `spec`"),
        (policy, "a", "{}\ndeny: {}", "unknown field `deny`; put it under `spec`"),
        (policy, "none", "{}", "the name of a built-in policy"),
        (policy, "My_Policy", "{}", "is not a valid `metadata.name`"),
        ("SandboxConstraints", "a", "{}", "did you mean `SandboxConstraint`?"),
        (constraint, "a", "{celing: limit}", "did you mean `ceiling`?"),
        (constraint, "a", "{imagePolicy: deny}", "`imagePolicy`: unknown variant `deny`"),
        (constraint, "a", "{ceiling: limits}", "there is no ClusterSandboxPolicy `limits`"),
        (
            constraint,
            "a",
            "{namespaceSelector: {matchExpressions: [{key: a, operator: In}]}}",
            "wrong `values`",
        ),
    ] {
        in_team(&resource(kind, name, spec)).fails(message);
    }
    in_team(&resource(policy, "a", "{}").replace("v1alpha1", "v1"))
        .fails("must be `wasmlsm.io/v1alpha1`");
    let alone = check("input.yaml", &resource(constraint, "a", "{ceiling: elsewhere}"));
    assert!(alone.ok().starts_with("ok") && alone.stderr.contains("is not here to be checked"));
}

#[test]
fn a_key_or_annotations_that_are_longer_than_kubernetes_allows_are_errors() {
    let with_name = |length| {
        let name = "c".repeat(length);
        pod(&format!("wasmlsm.io/fs-allow.{name}: '/a:R'"))
            .replace("name: app", &format!("name: {name}"))
    };
    check("input.yaml", &with_name(54)).ok();
    check("input.yaml", &with_name(55)).fails("has 64 characters after `wasmlsm.io/`");
    let rules = "/a:R;".repeat(53_000);
    check("input.yaml", &pod(&format!("wasmlsm.io/fs-deny: '{rules}'")))
        .fails("move the rules to a SandboxPolicy");
}

//! The warnings of `wasmlsm check` about secrets, for Kubernetes manifests and Compose files.

use crate::{CommandOutput, temp_dir_with, wasmlsm};

fn check(text: &str) -> CommandOutput {
    let files = temp_dir_with(&[("file.yaml", text), ("config.toml", "")]);
    wasmlsm(files.path(), &["check", "file.yaml", "--config", "config.toml"])
}

/// The paths that the warnings for the valid file `text` name.
fn warned(text: &str) -> String {
    let checked = check(text);
    checked.ok();
    let rests = checked.stderr.split("includes the secret volume ").skip(1);
    Vec::from_iter(rests.map(|rest| rest.split(';').next().unwrap())).join(" ")
}

#[test]
fn a_pods_secret_is_warned_of_unless_a_rule_names_it_or_a_deny_covers_it() {
    let pod = |allow: &str, deny: &str| {
        format!(
            "apiVersion: v1
kind: Pod
metadata: {{name: p, annotations: {{wasmlsm.io/fs-allow: '{allow}', wasmlsm.io/fs-deny: '{deny}'}}}}
spec:
  runtimeClassName: wasmlsm
  containers:
    - name: app
      volumeMounts:
        - {{name: key, mountPath: /etc/key, subPath: key}}
        - {{name: token, mountPath: /etc/token/}}
        - {{name: labels, mountPath: /etc/labels}}
  volumes:
    - {{name: key, secret: {{secretName: key}}}}
    - {{name: token, projected: {{sources: [{{serviceAccountToken: {{path: token}}}}]}}}}
    - {{name: labels, projected: {{sources: [{{downwardAPI: {{}}}}]}}}}"
        )
    };
    for (allow, deny, expected) in [
        ("/:ro", "", "/etc/key /etc/token /var/run/secrets/kubernetes.io/serviceaccount"),
        ("/:ro", "/etc/k*:*; /run/secrets:*", "/etc/token"),
        ("/etc/t*:R", "/etc/token:write", "/etc/token"),
        ("/etc/key:R; /etc/token/*:R; /var:RDir", "", ""),
    ] {
        assert_eq!(warned(&pod(allow, deny)), expected, "{allow} but not {deny}");
    }
}

#[test]
fn a_compose_service_has_its_rules_its_runtime_and_its_secrets_checked() {
    let service = |runtime: &str, annotations: &str| {
        format!(
            "services:\n  db: {{image: db}}\n  api:\n    runtime: {runtime}\n    annotations: {annotations}\n    \
             secrets: [a, {{source: b, target: /etc/b}}, {{source: c, target: d}}]\n"
        )
    };
    let all = service("wasmlsm", "['wasmlsm.io/fs-allow=/:ro']");
    for text in [all.clone(), all.replace('\n', "\r\n"), format!("\u{feff}\n{all}")] {
        assert_eq!(warned(&text), "/run/secrets/a /etc/b /run/secrets/d");
    }
    assert!(check(&all).ok().contains("ok: db does not use wasmlsm"));
    let denied = service("wasmlsm", "{wasmlsm.io/policy: container, wasmlsm.io/fs-deny: '/run:*'}");
    assert_eq!(warned(&denied), "/etc/b");
    check(&service("runc", "{wasmlsm.io/fs-allow: '/a:R'}")).fails("add `runtime: wasmlsm`");
    check(&service("wasmlsm", "{wasmlsm.io/fs-allow: '/a:Q'}")).fails("api: error");
    check("services:").fails("has no service");
}

//! Everyday Kubernetes: `kubectl debug`, the termination log, and the `restricted` Pod Security level.

use serde_json::{Value, json};
use wasmlsm_e2e::cluster::{
    KUBECONFIG, apply, create_namespace, get, kubectl, program, wait_for_log, worker,
};
use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::{eventually, node, paths, run, run_ok};

use crate::objects::*;

const BUSYBOX: &str = "test.example/busybox:1";

/// Adds an ephemeral container to the pod `debugged/app`, and returns the arguments for its log.
fn debug(flags: &str, command: &[&str]) -> String {
    let line = format!(
        "{} --kubeconfig {KUBECONFIG} debug -n debugged app --profile general {flags} --",
        program("kubectl")
    );
    run(line.split(' ').chain(command.iter().copied())).ok();
    let containers = get("-n debugged pod app")["spec"]["ephemeralContainers"].take();
    let name = &containers.as_array().unwrap().last().unwrap()["name"];
    format!("-n debugged app -c {}", name.as_str().unwrap())
}

#[test]
fn kubectl_debug_works_within_the_namespaces_ceiling() {
    create_namespace("debugged", json!({ "debugged": "true" }));
    let ceiling = json!({ "allow": {
        "fs": ["/data:rw", "/probe.wasm:R", "/server.wasm:R", "/bin:read", "/proc:ro"],
        "net": ["connect tcp *:443"], "dev": ["terminal"],
    } });
    publish(&[cluster_policy("debugged", ceiling)]);
    publish(&[constraint("debugged", json!({ "ceiling": "debugged" }))]);
    // Only the pod's own container has /data, and only Wasm can have a rule with a host name.
    let rules = json!({
        "wasmlsm.io/fs-allow": "/data:rw; /probe.wasm:R", "wasmlsm.io/fs-review": "/data",
        "wasmlsm.io/net-allow": "connect tcp example.com:443",
    });
    let mut app = pod("debugged", "app", rules, &["/probe.wasm", "say done", "sleep 1000"]);
    app["spec"]["volumes"] = json!([{ "name": "data", "emptyDir": {} }]);
    app["spec"]["containers"][0]["volumeMounts"] =
        json!([{ "name": "data", "mountPath": "/data" }]);
    apply(&app).ok();
    answers("-n debugged app");

    let probe = |flags: &str| {
        let command =
            ["/probe", "open /probe.wasm", "open /server.wasm", "open /p3.wasm", "say done"];
        debug(format!("--image {} {flags}", node::PROBES).trim(), &command)
    };
    assert_eq!(answers(&probe("")), "ok, EACCES, EACCES");
    assert_eq!(answers(&probe("-c named")), "ok, EACCES, EACCES");

    kubectl("annotate -n debugged pod app wasmlsm.io/fs-allow.own=/server.wasm:R wasmlsm.io/policy.wide=container").ok();
    assert_eq!(answers(&probe("-c own")), "EACCES, ok, EACCES");
    probe("-c wide");
    wait_for_event("debugged", "`policy=container`: it is above the ceiling `debugged`");

    let shell = json!({ "allow": { "fs": ["/bin:read", "/proc:ro"], "dev": ["terminal"] } });
    publish(&[policy("debugged", "debugger", shell)]);
    let busybox = paths::tool("busybox/bin/busybox");
    let files =
        ["bin/sh", "bin/ps", "bin/cat", "secret"].map(|path| (path.into(), busybox.clone()));
    worker::import(&Image::from_paths(BUSYBOX, &["/bin/sh"], &files).save());
    let flags = format!("--image {BUSYBOX} --target app --stdin --tty --attach=false");
    let log = debug(&flags, &["sh", "-c", "/bin/ps; /bin/cat /secret; echo finished"]);
    wait_for_log(&log, "finished");
    let output = kubectl(&format!("logs {log}")).stdout;
    assert!(
        output.contains("    1 ") && output.contains("'/secret': Permission denied"),
        "{output}"
    );
    kubectl("delete -n debugged pod app").ok();
}

#[test]
fn a_container_writes_its_termination_message_with_no_rule_under_any_ceiling() {
    create_namespace("last-words", json!({ "last-words": "true" }));
    publish(&[constraint("last-words", json!({ "ceiling": "none" }))]);
    let container = |name: &str, program: &str, path: &str| {
        let command = [
            program,
            &format!("write {path} {name}"),
            "write /etc/hosts x",
            "create /dev/other x",
            "say done",
        ];
        json!({ "name": name, "image": node::PROBES, "command": command, "terminationMessagePath": path, "securityContext": { "runAsUser": 1000 } })
    };
    let names = ["component", "module", "moved", "native"];
    let mut app = pod("last-words", "app", json!({}), &[]);
    app["spec"]["containers"] = json!([
        container(names[0], "/component.wasm", "/dev/termination-log"),
        container(names[1], "/probe.wasm", "/dev/termination-log"),
        container(names[2], "/probe.wasm", "/var/last-words"),
        container(names[3], "/probe", "/dev/termination-log"),
    ]);
    apply(&app).ok();
    for name in names {
        let answers = answers(&format!("-n last-words app -c {name}")).replace("EROFS", "EACCES");
        assert_eq!(answers, "ok, EACCES, EACCES", "{name}");
    }
    let mut status = Value::Null;
    eventually("the pod has ended", || {
        status = get("-n last-words pod app")["status"].take();
        status["phase"] == "Succeeded"
    });
    let statuses = status["containerStatuses"].as_array().unwrap().iter();
    let messages =
        statuses.map(|status| status["state"]["terminated"]["message"].as_str().unwrap().trim());
    assert_eq!(Vec::from_iter(messages), names);
}

#[test]
fn the_example_runs_at_the_restricted_pod_security_level() {
    let labels =
        json!({ "pod-security.kubernetes.io/enforce": "restricted", "wasmlsm.io/enforce": "true" });
    create_namespace("restricted", labels);
    apply(&pod("restricted", "careless", json!({}), &["/probe.wasm"]))
        .assert_fails_with("violates PodSecurity");

    let example = paths::repository().join("deploy/example.yaml").display().to_string();
    kubectl(&format!("apply -n restricted --warnings-as-errors -f {example}")).ok();
    kubectl("rollout status -n restricted --timeout 200s deployment/site").ok();
    let address = get("-n restricted pods")["items"][0]["status"]["podIP"].take();
    let url = format!("http://{}:8080/read+/srv/index.html", address.as_str().unwrap());
    assert_eq!(run_ok(&format!("curl -sS {url}")), "ok Hello from wasmlsm");
    kubectl(&format!("delete -n restricted -f {example}")).ok();
}

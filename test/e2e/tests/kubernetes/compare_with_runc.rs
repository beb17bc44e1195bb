//! Compares the CRI's containers under runc and under wasmlsm, and tests the runtime features that
//! the CRI queries.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::differential::{self, Comparison, IMAGE, RUNC};
use wasmlsm_e2e::{TempTree, eventually, node, run_ok};

use crate::cluster::{self, apply, get, kubectl};
use crate::{delete, pod};

fn has_features() -> bool {
    let handlers = get("node node")["status"]["runtimeHandlers"].take();
    let mut handlers = handlers.as_array().into_iter().flatten();
    handlers.any(|handler| {
        handler["name"] == "wasmlsm" && handler["features"]["userNamespaces"] == true
    })
}

#[test]
fn pods_run_as_under_runc_and_with_the_features_that_the_shim_announces() {
    const DROP_IN: &str = "/etc/containerd/conf.d/zz-wasmlsm-features.toml";
    cluster::ensure_ready();
    run_ok(&format!("ctr --namespace k8s.io image import {}", differential::prepare()));
    // An older CRI queries the features only of runtimes that have runc's type. `docs/runc.md`
    // documents this workaround.
    let is_old = !has_features();
    if is_old {
        let workaround = format!(
            "version = 3
             [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.wasmlsm]
             runtime_type = '{RUNC}'
             runtime_path = '/usr/local/bin/containerd-shim-wasmlsm-v1'"
        );
        fs::write(DROP_IN, workaround).unwrap();
        node::restart_containerd();
        eventually("the kubelet knows the features", has_features);
    }
    compare_cri_containers();
    check_user_namespace_pod();
    if is_old {
        fs::remove_file(DROP_IN).unwrap();
        node::restart_containerd();
    }
}

/// Runs the pod to its end, and returns the log of each container.
fn logs_of(pod: &Value) -> Vec<String> {
    let name = pod["metadata"]["name"].as_str().unwrap();
    apply(pod).ok();
    let status = || get(&format!("pod {name}"))["status"].take();
    eventually("the pod has ended", || {
        let events =
            kubectl(&format!("get events --field-selector involvedObject.name={name}")).stdout;
        assert!(!events.contains("Failed"), "{events}");
        matches!(status()["phase"].as_str(), Some("Succeeded" | "Failed"))
    });
    assert_eq!(status()["phase"], "Succeeded", "{:#}", status());
    let log = |container: &Value| {
        kubectl(&format!("logs {name} -c {}", container["name"].as_str().unwrap())).stdout
    };
    let logs = pod["spec"]["containers"].as_array().unwrap().iter().map(log).collect();
    delete(&format!("pod {name}"));
    logs
}

fn compare_cri_containers() {
    let data = TempTree::new("inner/");
    run_ok(&format!("mount -t tmpfs none {}", data.path("inner").display()));
    let container = |name: &str, security: Value| {
        json!({
            "name": name, "image": IMAGE, "command": ["/observe", "touch /data/inner/new"], "workingDir": "/work",
            "env": [{ "name": "A", "value": "1" }], "securityContext": security,
            "volumeMounts": [
                { "name": "data", "mountPath": "/data", "readOnly": true, "recursiveReadOnly": "Enabled" },
                { "name": "scratch", "mountPath": "/scratch" },
            ],
        })
    };
    let restricted = json!({
        "runAsUser": 1000, "runAsGroup": 1001, "readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" },
    });
    let spec = json!({
        "restartPolicy": "Never", "automountServiceAccountToken": false, "enableServiceLinks": false,
        "securityContext": { "supplementalGroups": [9] },
        "containers": [container("plain", json!({})), container("restricted", restricted), container("privileged", json!({ "privileged": true }))],
        "volumes": [{ "name": "data", "hostPath": { "path": data.root() } }, { "name": "scratch", "emptyDir": {} }],
    });
    let wasmlsm_pod = pod("compared", &json!({ "wasmlsm.io/policy": "container" }), spec);
    let mut runc_pod = wasmlsm_pod.clone();
    (runc_pod["spec"]["runtimeClassName"], runc_pod["metadata"]["annotations"]) =
        (Value::Null, Value::Null);

    // The CRI takes the variables from a map, so their order differs from one container to the next.
    let unordered = |log: &String| {
        let line =
            |line: &str| match line.strip_prefix("env ").and_then(|rest| rest.split_once(' ')) {
                Some((_, variable)) => format!("env {variable}\n"),
                // runc clears these flags of the pod's `/dev/shm`, and wasmlsm keeps them. `docs/runc.md` says so.
                None if line.starts_with("mount /dev/shm ") => {
                    line.replace("nosuid,nodev,noexec,", "") + "\n"
                }
                None => format!("{line}\n"),
            };
        log.lines().map(line).collect::<String>()
    };
    let mut comparison = Comparison::default();
    let cases =
        [("plain", "cwd /work"), ("restricted", "uid=1000"), ("privileged", "mount /sys sysfs rw")];
    for ((case, expected), (runc, wasmlsm)) in
        cases.into_iter().zip(logs_of(&runc_pod).iter().zip(&logs_of(&wasmlsm_pod)))
    {
        comparison.outputs(
            case,
            [&unordered(runc), &unordered(wasmlsm)],
            &[expected, "new: status 1"],
        );
    }
    comparison.assert_same();
    run_ok(&format!("umount {}", data.path("inner").display()));
}

fn check_user_namespace_pod() {
    let data = TempTree::new("a=1 b=2 out/");
    let container = |name: &str, program: &str| {
        let command =
            [program, "read /data/a", "read /data/b", &format!("create /data/out/{name} x")];
        json!({ "name": name, "image": IMAGE, "command": command, "volumeMounts": [{ "name": "data", "mountPath": "/data" }] })
    };
    let mapping = json!({ "name": "mapping", "image": IMAGE, "command": ["/probe", "read /proc/self/uid_map"] });
    let spec = json!({
        "restartPolicy": "Never", "hostUsers": false,
        "containers": [container("wasm", "/probe.wasm"), container("native", "/probe"), mapping],
        "volumes": [{ "name": "data", "hostPath": { "path": data.root() } }],
    });
    let rules = json!({ "wasmlsm.io/fs-allow": "/data/a:R; /data/out:rw", "wasmlsm.io/fs-allow.mapping": "/proc:R" });
    let logs = logs_of(&pod("unprivileged", &rules, spec));
    for log in &logs[..2] {
        let answers = Vec::from_iter(log.lines().filter(|line| !line.starts_with("wasmlsm:")));
        assert_eq!(answers, ["ok 1", "EACCES", "ok"]);
    }
    let map = Vec::from_iter(logs[2].split_whitespace());
    assert!(matches!(map[..], ["ok", "0", host_uid, "65536"] if host_uid != "0"), "{map:?}");
    // The volume is idmapped, so files that the pod's root creates belong to the node's root.
    assert_eq!(run_ok(&format!("stat -c %u {}", data.path("out/wasm").display())), "0");
}

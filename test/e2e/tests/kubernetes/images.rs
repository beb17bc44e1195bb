//! Pods whose images come from a registry, or carry a policy.

use serde_json::json;
use wasmlsm_e2e::{image, node, paths, registry, run_ok};

use crate::cluster::{self, apply, get, kubectl};
use crate::{delete, pod, wait_for_log};

#[test]
fn a_wasm_oci_artifact_is_pulled_from_a_registry_and_runs_under_its_rules() {
    cluster::ensure_ready();
    let push = |name: &str, export| {
        let component = std::fs::read(paths::guests().join(format!("{name}.wasm"))).unwrap();
        registry::push_artifact(name, &component, export)
    };
    let container = |name: &str, image: String, command: &[&str]| {
        let mounts = json!([{ "name": "shared", "mountPath": "/shared" }]);
        json!({ "name": name, "image": image, "imagePullPolicy": "Always", "command": command, "volumeMounts": mounts })
    };
    let work = ["app.wasm", "create /shared/page made", "create /shared/private x"];
    let prepare = container("prepare", push("component", "wasi:cli/run@0.2.0"), &work);
    let handler = push("server", "wasi:http/incoming-handler@0.2.0");
    let mut server = container("server", handler, &["app.wasm"]);
    server["readinessProbe"] =
        json!({ "httpGet": { "path": "/say+ready", "port": 8080 }, "periodSeconds": 1 });
    let volumes = json!([{ "name": "shared", "emptyDir": {} }]);
    let spec = json!({ "initContainers": [prepare], "containers": [server], "volumes": volumes });
    let rules = json!({ "wasmlsm.io/fs-allow.prepare": "/shared:rw", "wasmlsm.io/fs-allow.server": "/shared/page:R" });
    apply(&pod("artifact", &rules, spec)).ok();
    let ready = kubectl("wait --for condition=Ready --timeout 100s pod/artifact");
    assert_eq!(ready.status, 0, "{}", kubectl("describe pod artifact").stdout);

    let address = get("pod artifact")["status"]["podIP"].take();
    let read = |name| {
        run_ok(&format!("curl -sS http://{}:8080/read+/shared/{name}", address.as_str().unwrap()))
    };
    assert_eq!(["page", "private"].map(read), ["ok made", "EACCES"]);
    delete("pod artifact");
}

#[test]
fn a_namespace_accepts_image_policies_and_a_container_can_decline() {
    cluster::ensure_ready();
    let container = |name: &str, pack_flags| {
        let image = format!("test.example/{name}:1");
        let archive = image::application(&image, pack_flags);
        run_ok(&format!("ctr --namespace k8s.io image import --all-platforms {archive}"));
        let args = ["read /app/config", "read /app/secret", "create /tmp/new x", "say done"];
        json!({ "name": name, "image": image, "args": args, "securityContext": { "runAsNonRoot": true } })
    };
    let containers = [container("file", ""), container("layer", " --layer"), container("wary", "")];
    let _config = node::configure(&[("config.toml", "namespaces.default.image-policy = 'accept'")]);
    let spec = json!({ "containers": containers, "restartPolicy": "Never" });
    apply(&pod("carried", &json!({ "wasmlsm.io/image-policy.wary": "ignore" }), spec)).ok();

    let answers = |container: &str| {
        wait_for_log(&format!("carried -c {container}"), "ok done");
        let log = kubectl(&format!("logs carried -c {container}"));
        Vec::from_iter(log.ok().lines().filter(|line| !line.starts_with("wasmlsm: "))).join(", ")
    };
    assert_eq!(["file", "layer"].map(answers), ["ok packed, EACCES, ok, ok done"; 2]);
    assert_eq!(answers("wary"), "EACCES, EACCES, EACCES, ok done");
    wait_for_log("carried -c wary", "the image's policy would have allowed that");
    delete("pod carried");
}

//! The pod that spin-operator makes from a `SpinApp`, with only its RuntimeClass changed.

use std::process::Command;

use serde_json::{Value, json};
use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{TempTree, eventually, node, paths, run, run_ok};

use crate::cluster::{self, apply, get, kubectl};
use crate::{delete, pod, wait_for_log};

/// The node, as a pod reaches it.
const GATEWAY: &str = "10.88.0.1";

/// The pod's spec, as `constructDeployment` in the operator writes it for an application with
/// variables, both probes, a runtime configuration, a memory limit and a list of components.
fn operators_spec(image: &str) -> Value {
    let probe = json!({
        "httpGet": { "path": "/.well-known/spin/health", "port": 80 },
        "initialDelaySeconds": 1, "timeoutSeconds": 10, "periodSeconds": 1,
        "successThreshold": 1, "failureThreshold": 3,
    });
    let port = json!({ "secretKeyRef": { "name": "spin-secrets", "key": "port" } });
    let secret = |volume, key| {
        let items = json!([{ "key": key, "path": key }]);
        json!({ "name": volume, "secret": { "secretName": "spin-secrets", "optional": true, "items": items } })
    };
    let mount = |volume, path, key| json!({ "name": volume, "readOnly": true, "mountPath": path, "subPath": key });
    json!({
        "serviceAccountName": "default",
        "containers": [{
            "name": "shop",
            "image": image,
            "command": ["/"],
            "ports": [{ "name": "http-app", "containerPort": 80 }],
            "env": [
                { "name": "SPIN_VARIABLE_PORT", "valueFrom": port },
                { "name": "SPIN_HTTP_LISTEN_ADDR", "value": "0.0.0.0:80" },
                { "name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://otel.test:4318" },
                { "name": "SPIN_MAX_INSTANCE_MEMORY", "value": "40000000" },
                { "name": "SPIN_COMPONENTS_TO_RETAIN", "value": "web" },
            ],
            "volumeMounts": [
                mount("spin-runtime-config", "/runtime-config.toml", "runtime-config.toml"),
                mount("spin-ca", "/etc/ssl/certs/ca-certificates.crt", "ca-certificates.crt"),
            ],
            "resources": { "limits": { "memory": "256Mi" } },
            "livenessProbe": probe,
            "readinessProbe": probe,
        }],
        "volumes": [
            secret("spin-runtime-config", "runtime-config.toml"),
            secret("spin-ca", "ca-certificates.crt"),
        ],
    })
}

/// Starts an HTTPS server on the node, and returns its pid and its self-signed certificate.
fn start_https_server() -> (u32, String) {
    let keys = TempTree::new("");
    let (key, certificate) = (keys.path("key"), keys.path("certificate"));
    let (key, certificate) = (key.display(), certificate.display());
    run_ok(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=node \
         -addext subjectAltName=IP:{GATEWAY} -addext basicConstraints=CA:FALSE -keyout {key} -out {certificate}"
    ));
    let line = format!("s_server -www -accept 8443 -key {key} -cert {certificate}");
    let pid =
        node::spawn_daemon(Command::new("openssl").args(line.split(' ')), "/var/log/https.log");
    eventually("the HTTPS server listens", || {
        run(["curl", "-sk", "https://127.0.0.1:8443"]).status == 0
    });
    (pid, keys.read("certificate"))
}

#[test]
fn the_pod_of_a_spin_app_runs_with_its_probes_variables_certificates_and_runtime_configuration() {
    cluster::ensure_ready();
    let component = |id| SpinComponent::new(id, &paths::guests().join("server.wasm"));
    // The store `cache` exists only in the runtime configuration, and Create fails without it.
    let web = component("web").route("/...").store("cache").file("page", [b'x'; 200]);
    let image = SpinApp::new("shop")
        .variable("port", None)
        .component(web.allow_host(&format!("https://{GATEWAY}:{{{{ port }}}}")))
        .component(component("left-out").route("/read+/page"))
        .build()
        .push();
    let (https_server, certificate) = start_https_server();
    let data = json!({
        "port": "8443",
        "runtime-config.toml": "[key_value_store]\n[key_value_store.cache]\ntype = 'spin'\n",
        "ca-certificates.crt": certificate,
    });
    let metadata = json!({ "name": "spin-secrets" });
    apply(
        &json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data }),
    )
    .ok();

    let accept = json!({ "wasmlsm.io/image-policy": "accept" });
    let pods = [("spin-unchanged", json!({}), "EACCES"), ("spin-accepted", accept, "ok 200 <HTML")];
    for (name, annotations, _) in &pods {
        apply(&pod(name, annotations, operators_spec(&image))).ok();
    }
    for (name, _, outbound) in pods {
        let ready = kubectl(&format!("wait --for condition=Ready --timeout 200s pod/{name}"));
        assert_eq!(ready.status, 0, "{}", kubectl(&format!("describe pod {name}")).stdout);
        let address = get(&format!("pod {name}"))["status"]["podIP"].take();
        let body = |path: &str| run_ok(&format!("curl -sS {}/{path}", address.as_str().unwrap()));
        assert_eq!(body("read+/page"), format!("ok {}", "x".repeat(200)));
        assert_eq!(body(&format!("get+https+{GATEWAY}:8443")), outbound);
        assert_eq!(["eat+20", "eat+60"].map(|path| body(path) == "ok"), [true, false]);
        for hidden in
            ["/runtime-config.toml", "/var/run/secrets/kubernetes.io/serviceaccount/token"]
        {
            assert_eq!(body(&format!("read+{hidden}")), "ENOENT");
        }
        assert_eq!(body("env+SPIN_VARIABLE_PORT"), "ENOENT");
        assert_eq!(
            get(&format!("pod {name}"))["status"]["containerStatuses"][0]["restartCount"],
            0
        );
    }
    wait_for_log("spin-unchanged", "wasmlsm.io/image-policy=accept");
    delete("pod spin-unchanged spin-accepted");
    node::kill(https_server.try_into().unwrap());
}

//! Runs the programs of Kubernetes: its daemons, and `kubectl` and Helm as the cluster's administrator.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Outcome, eventually, node, paths, run, run_ok};

/// The directory of the cluster's own files.
pub const HOME: &str = "/var/lib/cluster";
/// The administrator's kubeconfig.
pub const KUBECONFIG: &str = "/var/lib/cluster/kubeconfig";
/// The first address of the service range, where pods expect the API server.
pub const API: &str = "10.89.0.1";

/// Returns the path of `kubectl`, `helm` or one of the daemons.
pub fn program(name: &str) -> String {
    paths::tool(&format!("kubernetes/env/bin/{name}")).display().to_string()
}

/// Runs `kubectl` with the arguments in `line`, which is split at each space.
pub fn kubectl(line: &str) -> Outcome {
    let kubectl = program("kubectl");
    run(format!("{kubectl} --kubeconfig {KUBECONFIG} --cache-dir {HOME}/cache {line}").split(' '))
}

/// Runs `kubectl VERB` on `manifest`. `verb` may include flags.
pub fn send(verb: &str, manifest: &Value) -> Outcome {
    fs::write(format!("{HOME}/manifest.json"), manifest.to_string()).unwrap();
    kubectl(&format!("{verb} -f {HOME}/manifest.json"))
}

/// Runs `kubectl apply` on `manifest`.
pub fn apply(manifest: &Value) -> Outcome {
    send("apply", manifest)
}

/// Returns what `kubectl get` finds for the arguments in `object`.
pub fn get(object: &str) -> Value {
    serde_json::from_str(kubectl(&format!("get {object} -o json")).ok()).unwrap()
}

/// Waits until `kubectl logs`, with the arguments in `source`, prints `text`.
#[track_caller]
pub fn wait_for_log(source: &str, text: &str) {
    eventually(&format!("{source} logs {text:?}"), || {
        kubectl(&format!("logs {source}")).stdout.contains(text)
    });
}

/// Runs Helm with the arguments in `line`, followed by the path of the chart.
pub fn helm(line: &str) -> String {
    run_ok(&format!(
        "{} --kubeconfig {KUBECONFIG} {line} {}",
        program("helm"),
        paths::repository().join("deploy/chart").display()
    ))
}

/// Writes a kubeconfig with which `token` is sent to `port` of the API server's address.
pub(super) fn write_kubeconfig(path: &str, port: u16, token: &str) {
    let cluster = json!({ "server": format!("https://{API}:{port}"), "certificate-authority": format!("{HOME}/pki/apiserver.crt") });
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        "clusters": [{ "name": "test", "cluster": cluster }],
        "users": [{ "name": "test", "user": { "token": token } }],
    });
    fs::write(path, kubeconfig.to_string()).unwrap();
}

/// Starts one of the daemons, and returns its pid. It logs to `/var/log/NAME.log`.
pub(super) fn daemon(name: &str, flags: &str) -> u32 {
    let mut command = Command::new(program(name));
    node::spawn_daemon(
        command.args(flags.split_whitespace()).current_dir(HOME),
        &format!("/var/log/{name}.log"),
    )
}

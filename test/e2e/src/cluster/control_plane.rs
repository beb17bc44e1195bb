//! etcd, the API server with RBAC and service account tokens, the controller manager and the scheduler.

use std::fs;

use super::programs::{API, HOME, KUBECONFIG, daemon, kubectl, write_kubeconfig};
use crate::{eventually, node, run_ok};

/// The API server's port.
pub const PORT: u16 = 443;
const PID_FILE: &str = "/run/kube-apiserver.pid";

/// Starts etcd and the API server.
pub fn start() {
    node::require_test_node();
    fs::create_dir_all(HOME).unwrap();
    run_ok(&format!("ip address add {API}/32 dev lo"));
    run_ok(&format!("openssl genrsa -out {HOME}/accounts.key"));
    let token = run_ok("openssl rand -hex 16");
    fs::write(format!("{HOME}/tokens"), format!("{token},admin,1,system:masters")).unwrap();
    write_kubeconfig(KUBECONFIG, PORT, &token);
    daemon("etcd", "--unsafe-no-fsync");
    start_api_server();
}

/// Starts the API server, and waits until it is ready.
pub fn start_api_server() {
    let pid = daemon(
        "kube-apiserver",
        &format!(
            "--etcd-servers http://127.0.0.1:2379 --bind-address {API} --advertise-address {API} --secure-port {PORT} --cert-dir pki
             --service-cluster-ip-range 10.89.0.0/24 --endpoint-reconciler-type none --token-auth-file tokens --authorization-mode RBAC
             --service-account-key-file accounts.key --service-account-signing-key-file accounts.key --allow-privileged
             --service-account-issuer https://{API} --kubelet-preferred-address-types Hostname"
        ),
    );
    fs::write(PID_FILE, pid.to_string()).unwrap();
    eventually("the API server is ready", || {
        std::net::TcpStream::connect((API, PORT)).is_ok()
            && kubectl("get --raw /readyz").status == 0
    });
}

/// Kills the API server with SIGKILL.
pub fn stop_api_server() {
    node::kill(fs::read_to_string(PID_FILE).unwrap().parse().unwrap());
}

/// Starts the controller manager and the scheduler.
pub fn start_controllers() {
    let common_flags = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0";
    daemon("kube-controller-manager", &format!("{common_flags} --root-ca-file pki/apiserver.crt"));
    daemon("kube-scheduler", common_flags);
}

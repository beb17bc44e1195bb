//! Runs `wasmlsm-agent` as a process of the test node, with only the rights that the chart gives it.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use super::control_plane;
use super::programs::{HOME, helm, kubectl, write_kubeconfig};
use crate::{eventually, node, paths};

/// The address of the agent's metrics.
pub const METRICS: &str = "127.0.0.1:9464";
/// The file that receives the agent's stdout.
pub const STDOUT: &str = "/var/log/wasmlsm-agent.out";
/// The file that receives the agent's stderr.
pub const LOG: &str = "/var/log/wasmlsm-agent.log";
/// The directory in which the agent keeps the cluster's resources.
pub const STATE: &str = "/var/lib/wasmlsm/cluster";
const PID_FILE: &str = "/run/wasmlsm-agent.pid";

/// Applies the CRDs, and the chart's objects except for its workloads.
pub fn install() {
    let templates = ["agent-rbac", "admission-policy", "runtime-class"];
    let templates = templates.map(|name| format!("--show-only templates/{name}.yaml")).join(" ");
    let rendered = helm(&format!("template --namespace kube-system {templates} wasmlsm"));
    fs::write(format!("{HOME}/chart.yaml"), rendered).unwrap();
    let crds = paths::repository().join("deploy/chart/crds");
    kubectl(&format!("apply -f {} -f {HOME}/chart.yaml", crds.display())).ok();
    kubectl("wait --for condition=Established --timeout 100s crd --all").ok();
}

/// Returns the command of an agent that reaches the API server through `port`, and that is the
/// agent's service account there.
pub fn command(program: &Path, port: u16) -> Command {
    let token = kubectl("create token --namespace kube-system --duration 24h wasmlsm-agent");
    let kubeconfig = format!("{HOME}/agent-{port}.kubeconfig");
    write_kubeconfig(&kubeconfig, port, token.ok());
    let append = |path| File::options().create(true).append(true).open(path).unwrap();
    let mut command = Command::new(program);
    command.env("KUBECONFIG", kubeconfig);
    command.stdin(Stdio::null()).stdout(append(STDOUT)).stderr(append(LOG));
    command
}

/// Returns the agent of this build.
pub fn program() -> std::path::PathBuf {
    paths::programs().join("wasmlsm-agent")
}

/// Starts the node's agent with `flags`, and waits until it has written the cluster's resources.
pub fn start(flags: &str) {
    start_with(command(&program(), control_plane::PORT), flags);
}

/// Like [`start`], for a command that [`command`] has returned.
pub fn start_with(mut command: Command, flags: &str) {
    let count = || fs::read_to_string(LOG).unwrap().matches("the node is up to date").count();
    let before = count();
    command.args(["--node", "node", "--metrics", METRICS]).args(flags.split_whitespace());
    let mut agent = command.spawn().expect("the agent starts");
    fs::write(PID_FILE, agent.id().to_string()).unwrap();
    eventually("the agent is up to date", || {
        assert!(agent.try_wait().unwrap().is_none(), "{}", fs::read_to_string(LOG).unwrap());
        count() > before
    });
    std::thread::spawn(move || agent.wait());
}

/// Returns the pid of the node's agent.
pub fn pid() -> i32 {
    fs::read_to_string(PID_FILE).unwrap().parse().unwrap()
}

/// Kills the node's agent with SIGKILL.
pub fn kill() {
    node::kill(pid());
}

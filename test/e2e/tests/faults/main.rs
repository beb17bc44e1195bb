//! Tests of crashes, races and resource exhaustion. Each task must end with the right status and
//! leave nothing behind. `hack/soak` runs these tests with more iterations.

mod crashes;
mod disks;
mod floods;
mod load;
mod races;
mod stalls;
mod strace;

use wasmlsm_e2e::{Outcome, Task, TempTree, eventually, node, run, run_ok};

/// Removes the task and container that an interrupted client has left in containerd.
fn delete_task_and_container(id: &str) {
    run(["ctr", "task", "delete", "--force", id]);
    run(["ctr", "container", "delete", id]);
}

/// Kills the shim's server process for `id`, and returns whether there was one.
fn kill_shim(id: &str) -> bool {
    let pattern =
        format!("^[^ ]*containerd-shim-wasmlsm-v1 -namespace default -id {id} -address [^ ]*$");
    let found = run(["pgrep", "--oldest", "--parent", "1", "--full", &pattern]).stdout;
    !found.is_empty() && run(["kill", "-KILL", found.trim()]).status == 0
}

/// Runs the shim's `start` or `delete` in `bundle`, as containerd does.
fn shim_action(bundle: &TempTree, id: &str, action: &str) -> Outcome {
    node::ensure_ready();
    let address = "/run/containerd/containerd.sock";
    let line = format!(
        "env -C {} TTRPC_ADDRESS={address}.ttrpc containerd-shim-wasmlsm-v1 -namespace default \
         -id {id} -address {address} {action}",
        bundle.root().display()
    );
    run(line.split(' '))
}

/// Puts `task` in `pod`. The tasks of one pod share a shim.
fn in_pod(task: Task, pod: &str) -> Task {
    task.annotation("io.kubernetes.cri.sandbox-id", pod)
}

/// Waits until a compiler process is running, and returns its pid.
fn compiler_pid() -> String {
    eventually("a compiler is running", || run(["pgrep", "-x", "wasmlsm-compile"]).status == 0);
    run_ok("pgrep -x wasmlsm-compile")
}

/// Returns the pid of the zygote, the process from which `shim` forks its workers.
fn zygote_of(shim: i32) -> i32 {
    run_ok(&format!("pgrep --oldest --parent {shim}")).parse().unwrap()
}

/// Returns the pid of the shim of the task whose init is `pid`.
fn shim_of(pid: i32) -> i32 {
    node::status_of(pid, "PPid").parse().unwrap()
}

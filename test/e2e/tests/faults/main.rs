//! Faults and floods. Each ends with the right status, and leaves nothing. `hack/soak` runs them longer.

mod crashes;
mod disks;
mod floods;
mod load;
mod races;
mod stalls;
mod strace;

use wasmlsm_e2e::{Outcome, Task, Tree, eventually, must, node, run};

/// Removes what a client that was cut short has left in containerd.
fn forget(id: &str) {
    run(["ctr", "task", "delete", "--force", id]);
    run(["ctr", "container", "delete", id]);
}

/// Kills the server of the shim for `id`, and returns whether there was one.
fn kill_shim(id: &str) -> bool {
    let pattern =
        format!("^[^ ]*containerd-shim-wasmlsm-v1 -namespace default -id {id} -address [^ ]*$");
    let found = run(["pgrep", "--oldest", "--parent", "1", "--full", &pattern]).stdout;
    !found.is_empty() && run(["kill", "-KILL", found.trim()]).status == 0
}

/// Runs the shim's `start` or `delete` in `bundle`, as containerd does.
fn shim_action(bundle: &Tree, id: &str, action: &str) -> Outcome {
    node::ready();
    let address = "/run/containerd/containerd.sock";
    let line = format!(
        "env -C {} TTRPC_ADDRESS={address}.ttrpc containerd-shim-wasmlsm-v1 -namespace default \
         -id {id} -address {address} {action}",
        bundle.root().display()
    );
    run(line.split(' '))
}

/// The tasks of one pod share a shim.
fn in_pod(task: Task, pod: &str) -> Task {
    task.annotation("io.kubernetes.cri.sandbox-id", pod)
}

/// The pid of the compiler, once one runs.
fn compiler() -> String {
    eventually("it compiles", || run(["pgrep", "-x", "wasmlsm-compile"]).status == 0);
    must("pgrep -x wasmlsm-compile")
}

/// The process from which `shim` forks its workers.
fn zygote_of(shim: i32) -> i32 {
    must(&format!("pgrep --oldest --parent {shim}")).parse().unwrap()
}

/// The shim of the task whose init is `pid`.
fn shim_of(pid: i32) -> i32 {
    node::status_of(pid, "PPid").parse().unwrap()
}

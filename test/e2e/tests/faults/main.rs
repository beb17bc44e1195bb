//! Faults and floods. Each ends with the right status, and leaves nothing. `hack/soak` runs them longer.

mod crashes;
mod disks;
mod floods;
mod load;
mod stalls;

use wasmlsm_e2e::{node, run};

/// Removes what a client that was cut short has left in containerd.
fn forget(id: &str) {
    run(["ctr", "task", "delete", "--force", id]);
    run(["ctr", "container", "delete", id]);
}

/// The shim of the task whose init is `pid`.
fn shim_of(pid: i32) -> i32 {
    node::status_of(pid, "PPid").parse().unwrap()
}

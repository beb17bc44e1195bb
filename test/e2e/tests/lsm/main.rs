//! Tests of the BPF LSM through `ctr`, on a kernel that has it. Native probes show that the denials
//! come from the kernel.

mod files;
mod guard;
mod ipc;
mod network;
mod pins;
mod reports;
mod verifier;

use wasmlsm_e2e::{Guest, Task, node};

/// Returns a task for `guest`, after asserting that the node is declared to have the BPF LSM.
fn task(guest: Guest) -> Task {
    assert!(node::has_bpf(), "these tests need a kernel with the BPF LSM: run them with hack/test");
    Task::new(guest)
}

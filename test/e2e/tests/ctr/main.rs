//! Tests through `ctr` that run on every kernel, with or without the BPF LSM.
//!
//! In these tests "the gate" is the policy check in front of each WASI call.

mod code;
mod containment;
mod escapes;
mod evaluator;
mod exceptions;
mod failures;
mod files;
mod host_names;
mod images;
mod long_paths;
mod messages;
mod network;
mod ordinary;
mod rights;
mod slow;
mod sockets;
mod tasks;

use wasmlsm_e2e::{Guest, Task, TempTree};

/// Returns a task that runs `guest` with `data` mounted at `/data` and `rules` as its `fs-allow`.
fn task_with_data(data: &TempTree, guest: Guest, rules: &str) -> Task {
    Task::new(guest).mount(data.root(), "/data").with("fs-allow", rules)
}

//! Through `ctr`, on every kernel, with a BPF LSM or without.

mod code;
mod containment;
mod escapes;
mod evaluator;
mod exceptions;
mod failures;
mod long_paths;
mod messages;
mod network;
mod ordinary;
mod rights;
mod slow;
mod sockets;
mod tasks;

use wasmlsm_e2e::{Guest, Task, Tree};

/// `guest` with `data` at `/data`, and these file rules.
fn over(data: &Tree, guest: Guest, rules: &str) -> Task {
    Task::new(guest).mount(data.root(), "/data").with("fs-allow", rules)
}

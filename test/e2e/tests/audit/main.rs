//! Tests through `ctr` of audit records, learning, startup rules and function rules.

mod denials;
mod functions;
mod hints;
mod learning;
mod native;
mod next_run;
mod observing;
mod recording;
mod taint;

use wasmlsm_e2e::{Guest, Task, TempTree, node};

/// Returns a task that runs `guest` with `data` mounted at `/data`.
fn task_with_data(data: &TempTree, guest: Guest) -> Task {
    Task::new(guest).mount(data.root(), "/data")
}

/// Returns the guests whose operations this kernel can fully record. Kernels with the BPF LSM run
/// under slow emulation, so there the module also stands in for the components.
fn recordable_guests() -> &'static [Guest] {
    if node::has_bpf() {
        &[Guest::Module, Guest::Native]
    } else {
        &[Guest::Module, Guest::Component, Guest::P3]
    }
}

/// Like [`recordable_guests`], for denials and audit mode, which every kernel can record for a
/// native program.
fn auditable_guests() -> &'static [Guest] {
    if node::has_bpf() { recordable_guests() } else { Guest::ALL.0 }
}

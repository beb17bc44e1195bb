//! Through `ctr`: audit records, learning, and rules in time and by function.

mod functions;
mod learning;
mod native;
mod recording;
mod taint;

use wasmlsm_e2e::{Guest, Task, Tree, node};

/// `guest` with `data` at `/data`.
fn over(data: &Tree, guest: Guest) -> Task {
    Task::new(guest).mount(data.root(), "/data")
}

/// Those of which this kernel can record all that they do. Under emulation, the module stands for
/// the component too.
fn recordable() -> [Guest; 2] {
    [Guest::Module, if node::has_bpf() { Guest::Native } else { Guest::Component }]
}

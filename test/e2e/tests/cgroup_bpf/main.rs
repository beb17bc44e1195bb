//! Tests of the cgroup BPF programs through `ctr`, on a kernel without the BPF LSM.

mod addresses;
mod devices;
mod lifecycle;
mod reports;

use std::fs;
use std::path::PathBuf;

use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_e2e::{Guest, Session, Task, node};

/// Returns a task for `guest`, after asserting that the node is declared to lack the BPF LSM.
fn task(guest: Guest) -> Task {
    assert!(
        !node::has_bpf(),
        "these tests need a kernel without the BPF LSM: run them with hack/test"
    );
    Task::new(guest)
}

/// Returns a task on the test node's network, with `rules` as its `net-allow`.
fn task_with_rules(guest: Guest, rules: &str) -> Task {
    task(guest).flags("--net-host").with("net-allow", rules)
}

/// The cgroup v2 group of the task `id`.
fn cgroup_of(id: &str) -> PathBuf {
    Hierarchy::find().unwrap().root().join("default").join(id)
}

/// Moves `probe`, which has neither Landlock nor seccomp, into the cgroup of the task `id`. Every
/// denial that it gets then comes from the BPF programs.
fn move_into_task(mut probe: Session, id: &str) -> Session {
    fs::write(cgroup_of(id).join("cgroup.procs"), probe.value("pid")).unwrap();
    probe
}

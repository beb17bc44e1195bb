//! What no registered task can do, even a privileged one.

use wasmlsm_e2e::{Guest, Session, Tree, must};

use crate::task;

#[test]
fn a_privileged_task_cannot_use_bpf_load_a_module_mount_or_leave_its_cgroup() {
    let data = Tree::new("");
    let privileged = |bpf| {
        let task = task(Guest::Native)
            .flags("--privileged")
            .mount("/sys/fs/cgroup", "/cgroups")
            .mount(data.root(), "/data");
        task.with("policy", "container").with("bpf", bpf).start()
    };
    must("mkdir -p /sys/fs/cgroup/elsewhere");
    let table = |verdict| {
        format!(
            "bpf -> {verdict}
             load_module -> {verdict}
             unshare mount -> {verdict}
             mkdir /cgroups/elsewhere/child -> {verdict}
             write /cgroups/elsewhere/cgroup.procs 0 -> {verdict}
             mount /data -> denied
             create /data/{verdict} x -> ok"
        )
    };
    let mut registered = privileged("required");
    registered.expect(&table("denied"));
    let own = format!("/sys/fs/cgroup/default/{}", registered.id);
    assert!(std::fs::create_dir(format!("{own}/child")).is_err(), "its cgroup can have children");

    // Landlock alone stops the mounting.
    must("rmdir /sys/fs/cgroup/elsewhere");
    must("mkdir /sys/fs/cgroup/elsewhere");
    let mut free = privileged("off");
    free.expect(&table("ok").replace("mkdir /cgroups/elsewhere/child", "mkdir /cgroups/other"));
    free.finish().ok();
    Session::on_the_node().expect("bpf -> ok \n load_module -> ok");
}

/// A process with no Landlock and no seccomp, moved into a task's cgroup, shows the programs alone.
#[test]
fn the_programs_refuse_mounts_by_themselves() {
    let (data, registered) = (Tree::new(""), task(Guest::Native).with("bpf", "required").start());
    let (mount, unmount) =
        (format!("mount {}", data.root().display()), format!("unmount {}", data.root().display()));
    let mut probe = Session::on_the_node();
    probe.expect(&format!("{mount} -> ok \n {unmount} -> ok"));
    std::fs::write(
        format!("/sys/fs/cgroup/default/{}/cgroup.procs", registered.id),
        probe.value("pid"),
    )
    .unwrap();
    probe.expect(&format!("{mount} -> EPERM \n unmount /sys/fs/bpf -> EPERM"));
}

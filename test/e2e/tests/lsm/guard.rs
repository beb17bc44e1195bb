//! Operations that the BPF LSM denies to every registered task, even a privileged one.

use wasmlsm_e2e::{Guest, Session, TempTree, run_ok};

use crate::task;

#[test]
fn a_privileged_task_cannot_use_bpf_load_a_module_mount_or_leave_its_cgroup() {
    let data = TempTree::new("");
    let privileged = |bpf| {
        let task = task(Guest::Native)
            .flags("--privileged")
            .mount("/sys/fs/cgroup", "/cgroups")
            .mount(data.root(), "/data");
        task.with("policy", "container").with("bpf", bpf).start()
    };
    run_ok("mkdir -p /sys/fs/cgroup/elsewhere");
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
    let task_cgroup = format!("/sys/fs/cgroup/default/{}", registered.id);
    assert!(
        std::fs::create_dir(format!("{task_cgroup}/child")).is_err(),
        "its cgroup can have children"
    );

    // With the BPF LSM off, Landlock still denies the mount, and everything else succeeds.
    run_ok("rmdir /sys/fs/cgroup/elsewhere");
    run_ok("mkdir /sys/fs/cgroup/elsewhere");
    let mut unregistered = privileged("off");
    unregistered
        .expect(&table("ok").replace("mkdir /cgroups/elsewhere/child", "mkdir /cgroups/other"));
    unregistered.finish().ok();
    Session::on_the_node().expect("bpf -> ok \n load_module -> ok");
}

/// A process without Landlock or seccomp is moved into a task's cgroup, so only the BPF programs
/// can deny it anything.
#[test]
fn the_bpf_programs_deny_mounts_without_landlock_or_seccomp() {
    let (data, registered) =
        (TempTree::new(""), task(Guest::Native).with("bpf", "required").start());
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

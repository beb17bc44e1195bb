//! On a kernel that has Landlock and the BPF LSM built in, and neither of them active.

use wasmlsm_e2e::{Guest, Task, Tree, node, run};

#[test]
fn a_task_is_refused_with_the_reason_and_so_is_an_install() {
    Task::new(Guest::Module)
        .refused("Landlock is turned off in this kernel; add `landlock` to `lsm=`");
    node::assert_clean();
    run(["wasmlsm", "install", "--target", "containerd", "--dry-run"])
        .fails("Landlock is turned off");
    assert_eq!(run(["wasmlsm", "doctor"]).status, 1);
}

#[test]
fn where_landlock_is_optional_the_other_layers_hold_and_the_task_is_told() {
    let _node = node::configure(&[("config.toml", "landlock = 'optional'")]);
    let data = Tree::new("a=1 b=2");
    let task = |guest| {
        Task::new(guest)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data/a:R")
            .flags("--privileged")
    };
    let mut wasm = task(Guest::Module).start();
    wasm.expect("read /data/a -> ok \n read /data/b -> denied");
    wasm.finish().says("runs tasks without Landlock");
    // This read is what every other test would show if Landlock were taken away.
    task(Guest::Native)
        .start()
        .expect("read /data/b -> ok \n write /data/b x -> denied \n remount /data -> ENOSYS");
}

#[test]
fn programs_that_attach_and_never_fire_do_not_count() {
    let _node = node::configure(&[("config.toml", "landlock = 'optional'")]);
    Task::new(Guest::Native)
        .with("dev-deny", "random")
        .refused("it is not active in this kernel; put `lsm=");
    assert!(node::bpf_status().is_empty());
    assert!(run(["wasmlsm", "doctor"]).stdout.contains(",bpf` on the kernel command line"));
}

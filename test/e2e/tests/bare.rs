//! Tests on a kernel that has Landlock and the BPF LSM built in, but has neither of them enabled.

use wasmlsm_e2e::{Guest, Task, TempTree, node, run};

#[test]
fn a_task_is_refused_with_the_reason_and_so_is_an_install() {
    Task::new(Guest::Module)
        .assert_refused("Landlock is turned off in this kernel; add `landlock` to `lsm=`");
    node::assert_clean();
    run(["wasmlsm", "install", "--target", "containerd", "--dry-run"])
        .assert_fails_with("Landlock is turned off");
    assert_eq!(run(["wasmlsm", "doctor"]).status, 1);
}

#[test]
fn where_landlock_is_optional_the_other_layers_enforce_and_the_task_is_warned() {
    let _node = node::configure(&[("config.toml", "landlock = 'optional'")]);
    let data = TempTree::new("a=1 b=2");
    let task = |guest| {
        Task::new(guest)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data/a:R")
            .flags("--privileged")
    };
    let mut wasm = task(Guest::Module).start();
    wasm.expect("read /data/a -> ok \n read /data/b -> denied");
    wasm.finish().assert_stderr_has("runs tasks without Landlock");
    // Without Landlock this read succeeds, which shows that Landlock is what denies it in the other
    // tests.
    task(Guest::Native)
        .start()
        .expect("read /data/b -> ok \n write /data/b x -> denied \n remount /data -> ENOSYS");
}

#[test]
fn programs_that_attach_but_never_run_do_not_count_as_a_bpf_lsm() {
    let _node = node::configure(&[("config.toml", "landlock = 'optional'")]);
    Task::new(Guest::Native)
        .with("ipc-deny", "sysv")
        .assert_refused("it is not active in this kernel; put `lsm=");
    assert!(node::bpf_status().is_empty());
    assert!(run(["wasmlsm", "doctor"]).stdout.contains(",bpf` on the kernel command line"));
}

#[test]
fn cgroup_programs_enforce_addresses_and_devices_without_any_security_module() {
    let _node = node::configure(&[("config.toml", "landlock = 'optional'")]);
    let task = Task::new(Guest::Native).with("net-allow", "connect udp 127.0.0.2:9");
    task.with("dev-deny", "random").start().expect(
        "send udp 127.0.0.2:9 -> ok
         send udp 127.0.0.2:10 -> EACCES
         send udp 127.0.0.3:9 -> EACCES
         open /dev/zero -> ok
         open /dev/urandom -> EACCES",
    );
    run(["wasmlsm", "bpf", "unload"]).ok();
}

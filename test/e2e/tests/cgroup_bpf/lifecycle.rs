//! When the programs are loaded, how long they stay attached, and what happens without them.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Session, node, run, run_ok};

use crate::{cgroup_of, move_into_task, task, task_with_rules};

fn has_loaded_programs() -> bool {
    let has = |version: &Value| version["families"].as_array().unwrap().contains(&json!("cgroup"));
    node::bpf_status().iter().any(has)
}

#[track_caller]
fn assert_maps_are_empty() {
    let entries = node::bpf_status()[0]["entries"].take();
    assert!(entries.as_object().unwrap().values().all(|count| count == 0), "{entries}");
}

#[test]
fn only_a_task_with_an_address_or_device_rule_loads_the_programs() {
    node::ensure_ready();
    run_ok("wasmlsm bpf unload");
    for guest in [Guest::Module, Guest::Native] {
        task(guest).with("fs-allow", "/:ro").run(&["exit 0"]).ok();
        task(guest).with("policy", "container").run(&["exit 0"]).ok();
        task_with_rules(guest, "connect tcp *:80; bind tcp *:81").run(&["exit 0"]).ok();
    }
    assert!(!has_loaded_programs());

    let mut probe = task_with_rules(Guest::Component, "connect tcp localhost:1").start();
    probe.expect("lookup localhost -> ok");
    assert!(has_loaded_programs());
    run(["wasmlsm", "bpf", "unload"]).assert_fails_with("1 registered task(s)");
    probe.finish().ok();
    assert_maps_are_empty();

    run_ok("wasmlsm bpf unload");
    assert!(run_ok("wasmlsm bpf load").contains("cgroup"));
}

#[test]
fn the_programs_outlive_a_killed_shim_and_the_delete_action_removes_them() {
    let task = task_with_rules(Guest::Native, "connect udp 127.0.0.2:9").with("dev-deny", "random");
    task.detach("", &["sleep 1000"]).ok();
    // This probe stays reachable when the shim is gone.
    let mut probe = move_into_task(Session::on_the_node(), &task.id);
    let bundle = format!("/run/containerd/io.containerd.runtime.v2.task/default/{}", task.id);
    let init = fs::read_to_string(format!("{bundle}/wasmlsm/init.pid")).unwrap();

    // While containerd is stopped, nothing cleans up after the killed shim.
    node::stop_containerd();
    node::kill(node::status_of(&init, "PPid").parse().unwrap());
    probe.expect(
        "send udp 127.0.0.2:9 -> ok
         send udp 127.0.0.3:9 -> EACCES
         open /dev/zero -> ok
         open /dev/urandom -> EACCES",
    );
    probe.finish().ok();
    node::start_containerd();
    run_ok(&format!("ctr container delete {}", task.id));
    node::assert_clean();
    assert!(!cgroup_of(&task.id).exists());
    assert_maps_are_empty();
}

#[test]
fn a_privileged_task_can_neither_use_bpf_nor_leave_its_cgroup() {
    let root = cgroup_of("").parent().unwrap().to_owned();
    fs::create_dir_all(root.join("elsewhere")).unwrap();
    let privileged = || {
        let task = task(Guest::Native).flags("--privileged").mount(&root, "/cgroups");
        task.with("policy", "container")
    };
    let table =
        |verdict| format!("bpf -> {verdict} \n mkdir /cgroups/elsewhere/child -> {verdict}");
    let mut probe = privileged().with("dev-deny", "random").start();
    probe.expect(&table("denied")).expect(
        "load_module -> EPERM
         write /cgroups/elsewhere/cgroup.procs 0 -> denied
         open /dev/urandom -> EACCES",
    );
    privileged().start().expect(&table("ok"));
}

#[test]
fn a_node_that_lacks_cgroup_bpf_too_refuses_the_rules_that_need_it() {
    struct Unmount;
    impl Drop for Unmount {
        fn drop(&mut self) {
            run_ok("umount /sys/fs/bpf");
        }
    }
    node::ensure_ready();
    run_ok("mount -t tmpfs none /sys/fs/bpf");
    let _unmount = Unmount;
    let reason = "it needs the BPF LSM or cgroup BPF, and /sys/fs/bpf is not mounted; run `mount";
    task_with_rules(Guest::Native, "connect tcp 127.0.0.2:9").assert_refused(reason);
    task(Guest::Module).with("dev-deny", "random").assert_refused(reason);
    task_with_rules(Guest::Component, "connect udp 127.0.0.2:9")
        .start()
        .expect("send udp 127.0.0.2:9 -> ok \n send udp 127.0.0.3:9 -> EACCES");
    assert!(run(["wasmlsm", "doctor"]).stdout.contains("address rules are refused: /sys/fs/bpf"));
}

#[test]
fn past_256_network_rules_a_native_program_is_refused_and_a_wasm_guest_is_warned() {
    let rules = |count: u16| {
        String::from_iter((1..=count).map(|port| format!("connect udp 127.0.0.2:{port};")))
    };
    let table = "send udp 127.0.0.2:256 -> ok \n send udp 127.0.0.3:256 -> EACCES";
    task_with_rules(Guest::Native, &rules(256)).start().expect(table);
    task_with_rules(Guest::Native, &rules(257)).assert_refused("at most 256 network rules");
    let mut guest = task_with_rules(Guest::Component, &rules(257)).start();
    guest.expect(table);
    guest.finish().assert_stderr_has("only the gate checks their addresses");
}

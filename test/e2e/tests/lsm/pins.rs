//! The lifecycle of the pinned BPF programs and maps: loading, upgrading and cleanup.

use std::collections::BTreeSet;
use std::fs;

use wasmlsm_confine::bpf::{self, Registration};
use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_e2e::{Guest, Session, Task, eventually, node, run, run_ok};
use wasmlsm_policy::{KernelSupport, Plan, Policy, Workload};

use crate::task;

const PINS: &str = "/sys/fs/bpf/wasmlsm";

/// Returns a task that has an entry in every map.
fn task_in_every_map() -> Task {
    let task = task(Guest::Native)
        .with("policy-inline", "name: web")
        .with("ipc-deny", "mq")
        .with("dev-deny", "random");
    task.with("fs-deny", "/probe.wasm:R").with("net-allow", "connect tcp 10.0.0.1:1")
}

/// Returns the names of the maps that are not empty. A set is used because every pinned version
/// lists the shared maps.
fn nonempty_maps() -> BTreeSet<String> {
    let maps = node::bpf_status()
        .into_iter()
        .flat_map(|version| version["entries"].as_object().unwrap().clone());
    maps.filter(|(_, count)| *count != 0).map(|(name, _)| name).collect()
}

fn unload_programs() {
    node::ensure_ready();
    run_ok("wasmlsm bpf unload");
    assert!(!fs::exists(PINS).unwrap());
    bpf::keep_attached().unwrap();
}

fn attached_families() -> String {
    let families = node::bpf_status()[0]["families"].take();
    serde_json::from_value::<Vec<String>>(families).unwrap().join(" ")
}

#[test]
fn a_family_is_detached_with_its_last_task_and_attached_again_for_the_next() {
    node::ensure_ready();
    run_ok("wasmlsm bpf unload");
    let devices = || task(Guest::Native).with("dev-deny", "random").start();
    let (first, mut second) = (devices(), task(Guest::Module).with("dev-deny", "random").start());
    assert_eq!(attached_families(), "file guard net watch-file");
    first.finish().ok();
    assert_eq!(attached_families(), "file guard net");
    second.expect("open /dev/urandom -> denied \n open /dev/zero -> ok");
    second.finish().ok();
    assert_eq!(attached_families(), "guard");

    let mut next = devices();
    next.expect("open /dev/urandom -> denied \n open /dev/zero -> ok");
    run_ok("wasmlsm bpf load");
    run(["wasmlsm", "bpf", "unload"]).assert_fails_with("would lose their rules");
    next.finish().ok();
    assert_eq!(attached_families(), "file guard ipc net watch-file");
}

#[test]
fn only_the_families_that_some_task_needs_are_attached_and_unload_waits_for_the_tasks() {
    unload_programs();
    task(Guest::Module).with("fs-allow", "/:ro").run(&["exit 0"]).ok();
    assert!(node::bpf_status().is_empty());
    task(Guest::Native).with("fs-allow", "/:ro").run(&["exit 0"]).ok();
    assert_eq!(node::bpf_status()[0]["families"], serde_json::json!(["watch-file"]));

    let mut probe = task(Guest::Native).with("dev-deny", "random").start();
    let status = &node::bpf_status()[0];
    assert_eq!(
        (&status["families"], &status["tasks"]),
        (&serde_json::json!(["file", "guard", "net", "watch-file"]), &1.into())
    );
    run(["wasmlsm", "bpf", "unload"])
        .assert_fails_with("1 registered task(s) would lose their rules");
    probe.expect("open /dev/urandom -> denied");
    probe.finish().ok();

    assert!(run_ok("wasmlsm bpf load").contains("file,guard,ipc,net"));
    unload_programs();
}

#[test]
fn a_failure_to_load_is_neither_mistaken_for_a_missing_lsm_nor_cached() {
    unload_programs();
    run("setpriv --bounding-set -sys_admin,-bpf wasmlsm bpf load".split(' '))
        .assert_fails_with("this process lacks CAP_SYS_ADMIN");

    // With a directory here, the kernel returns EACCES when libbpf opens the pinned map.
    let obstacle = format!("{PINS}/{}/maps/tasks", bpf::version());
    fs::create_dir_all(&obstacle).unwrap();
    // The kernel detaches unloaded programs in the background, and until then they deny the canary.
    eventually("the failure is reported as one", || {
        let outcome = run(["wasmlsm", "bpf", "load"]);
        outcome
            .assert_fails_with("Permission denied")
            .stderr
            .contains("cannot tell whether the BPF LSM works")
    });
    // The gate (the policy check in front of each WASI call) could enforce this rule alone. The
    // task must still be refused, because this kernel can enforce the rule as well.
    eventually("a task is refused for it", || {
        let task = task(Guest::Component).with("net-allow", "connect tcp 127.0.0.1:1");
        let outcome = task.run(&["say ran"]);
        outcome
            .assert_fails_with("Permission denied")
            .stderr
            .contains("cannot tell whether the BPF LSM works")
    });
    fs::remove_dir(obstacle).unwrap();

    task(Guest::Native).with("dev-deny", "random").start().expect("open /dev/urandom -> denied");
}

#[test]
fn a_cgroup_that_contains_another_process_is_refused_whatever_its_name() {
    let group = "/sys/fs/cgroup/shared";
    let (mut first, mut second) = (Session::on_the_node(), Session::on_the_node());
    let pid = first.value("pid");
    let identify = || Hierarchy::Unified.ensure_dedicated(pid.parse().unwrap(), "/shared".as_ref());
    fs::create_dir(group).unwrap();
    fs::write(format!("{group}/cgroup.procs"), &pid).unwrap();
    identify().unwrap();

    // The kernel keeps 15 bytes of a process name, so it cuts this one in the middle of a
    // character.
    second.expect("write /proc/self/comm éééééééé -> ok");
    fs::write(format!("{group}/cgroup.procs"), second.value("pid")).unwrap();
    assert!(identify().unwrap_err().to_string().contains("other processes are in it"));
}

#[test]
fn twenty_concurrent_tasks_load_the_programs_only_once() {
    let newest_link_after = |tasks: usize| -> usize {
        unload_programs();
        let lines = (0..tasks).map(|_| task_in_every_map().command_line(&["open /dev/urandom"]));
        for running in lines.map(|line| std::thread::spawn(|| run(line))).collect::<Vec<_>>() {
            assert_eq!(running.join().unwrap().ok(), "EACCES");
        }
        Session::on_the_node().value("last_link").parse().unwrap()
    };
    let before = newest_link_after(1);
    let new_links = newest_link_after(20) - before;
    let pinned = run_ok(&format!("find {PINS} -type f ! -path */maps/* ! -path */shared/*"));
    let pinned = pinned.lines().count();
    assert!(pinned > 40);
    assert_eq!(new_links, pinned);
}

#[test]
fn many_tasks_leave_the_maps_empty() {
    let mut probe = task_in_every_map().start();
    probe.expect("sysv_get msg 1 create -> ok");
    // A denial stays in `repeats` for only a second.
    let lasting = Vec::from_iter(nonempty_maps().into_iter().filter(|map| map != "repeats"));
    assert_eq!(
        lasting.join(" "),
        "call_filters file_policies ipc_policies mount_limits net_policies owners peers rings tasks watches"
    );
    probe.finish().ok();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                (0..node::scaled(4, 100)).for_each(|_| {
                    assert_eq!(task_in_every_map().run(&["open /dev/urandom"]).ok(), "EACCES")
                })
            });
        }
    });
    assert_eq!(nonempty_maps(), BTreeSet::new());
    node::assert_clean();
}

#[test]
fn rules_outlive_a_restarted_containerd_and_a_killed_shim() {
    let task = task(Guest::Native).with("dev-deny", "random");
    task.detach("", &["sleep 1000"]).ok();
    // The task's rules apply to any process in its cgroup, and this probe stays reachable when the
    // shim is gone.
    let mut probe = Session::on_the_node();
    fs::write(format!("/sys/fs/cgroup/default/{}/cgroup.procs", task.id), probe.value("pid"))
        .unwrap();
    let init = fs::read_to_string(format!(
        "/run/containerd/io.containerd.runtime.v2.task/default/{}/wasmlsm/init.pid",
        task.id
    ))
    .unwrap();
    let table = "open /dev/urandom -> denied \n open /dev/zero -> ok";

    node::restart_containerd();
    assert!(run_ok("ctr task list").contains("RUNNING"));
    probe.expect(table);

    // While containerd is stopped, nothing cleans up after the killed shim.
    node::stop_containerd();
    node::kill(node::status_of(&init, "PPid").parse().unwrap());
    probe.expect(table);
    node::start_containerd();
    run_ok(&format!("ctr container delete {}", task.id));
    node::assert_clean();
    assert_eq!(nonempty_maps(), BTreeSet::new());
}

#[test]
fn a_newer_shim_works_alongside_the_pinned_programs_of_an_older_one() {
    unload_programs();
    let mut old = task(Guest::Native).with("dev-deny", "random").start();
    fs::rename(format!("{PINS}/{}", bpf::version()), format!("{PINS}/v-older")).unwrap();
    // A build loads its own programs even if another build's programs already deny its canary.
    let mut new = task(Guest::Native).with("dev-deny", "null").start();
    old.expect("open /dev/urandom -> denied \n open /dev/zero -> ok");
    new.expect("open /dev/urandom -> ok \n open /dev/zero -> denied");
    let tasks = || {
        node::bpf_status()
            .iter()
            .map(|version| version["tasks"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(tasks(), [1, 1]);
    old.finish().ok();
    assert_eq!(tasks(), [1, 0]);
    new.expect("open /dev/zero -> denied");
}

#[test]
fn a_full_map_refuses_a_task_until_dead_cgroups_are_collected() {
    use std::os::unix::fs::MetadataExt;
    unload_programs();
    let policy = Policy::from_annotations([("wasmlsm.io/bpf", "required")], None).unwrap();
    let plan = Plan::new(policy, Workload::Native, &KernelSupport { landlock: Ok(2), bpf: Ok(()) })
        .unwrap();
    let group = |number| format!("/sys/fs/cgroup/filler-{number}");
    let mut count = 0;
    loop {
        fs::create_dir(group(count)).unwrap();
        let cgroup = fs::metadata(group(count)).unwrap().ino();
        count += 1;
        if bpf::register(Registration { cgroup, plan: &plan, mount_limits: &[], scope: "" })
            .is_err()
        {
            break;
        }
    }
    assert_eq!(count, 4097);
    task(Guest::Native).with("bpf", "required").assert_refused("it is full, with 4096 entries");
    task(Guest::Native).run(&["exit 0"]).ok();

    (0..count).for_each(|number| fs::remove_dir(group(number)).unwrap());
    let _probe = task(Guest::Native).with("bpf", "required").start();
    assert_eq!(node::bpf_status()[0]["tasks"], 1);
}

/// `hack/test` runs this on cgroup v2 and on a hybrid node.
#[test]
fn a_task_is_registered_by_a_cgroup_of_its_own_which_an_exec_joins() {
    let mut denied = task(Guest::Native).with("dev-deny", "random").start();
    denied
        .expect("open /dev/urandom -> denied")
        .exec("", "/probe")
        .expect("open /dev/urandom -> denied \n open /dev/zero -> ok");
    let groups = fs::read_to_string(format!("/proc/{}/cgroup", denied.pid())).unwrap();
    assert!(groups.contains(&format!("0::/default/{}\n", denied.id)), "{groups}");
    assert_eq!(groups.lines().count() > 1, std::env::var_os("WASMLSM_TEST_HYBRID").is_some());
    task(Guest::Native).start().expect("open /dev/urandom -> ok");
    denied.finish().ok();
    node::assert_clean();
    assert_eq!(nonempty_maps(), BTreeSet::new());
}

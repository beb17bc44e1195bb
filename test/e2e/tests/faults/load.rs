//! Many tasks, at once and in turn.

use std::fs;

use wasmlsm_e2e::{Guest, Task, Tree, eventually, node, run};

use crate::shim_of;

#[test]
fn fifty_tasks_at_once_each_keep_their_own_rules_and_status() {
    let count = node::scaled(50, 200);
    let data =
        Tree::new(&(0..=count).map(|number| format!("{number}={number} ")).collect::<String>());
    let start = |number: usize| {
        let task = Task::new(Guest::Module)
            .mount(data.root(), "/data")
            .with("fs-allow", &format!("/data/{number}:R"));
        task.launch()
    };
    let mut probes: Vec<_> = (0..count).map(start).collect();
    for (number, probe) in probes.iter_mut().enumerate() {
        probe.expect(&format!(
            "read /data/{number} -> ok {number} \n read /data/{} -> denied",
            number + 1
        ));
    }
    probes.iter_mut().enumerate().for_each(|(number, probe)| probe.tell(&format!("exit {number}")));
    for (number, probe) in probes.into_iter().enumerate() {
        assert_eq!(probe.wait().status, i32::try_from(number).unwrap());
    }
    node::assert_clean();
}

/// A pod's shim lives on while its containers come and go, so what they leak adds up in it.
#[test]
fn cycles_in_one_pod_leave_no_growth() {
    let data = Tree::new("a=1");
    let member = |guest| {
        Task::new(guest)
            .annotation("io.kubernetes.cri.sandbox-id", "cycles")
            .mount(data.root(), "/data")
    };
    let anchor = member(Guest::Module).start();
    let shim = shim_of(anchor.pid());
    let cycle = |number: usize| {
        let task = match number % 3 {
            0 => member(Guest::Native).with("fs-review", "/data"),
            1 => member(Guest::Module).with("mode", "audit"),
            _ => member(Guest::Module).with("net-allow", "connect tcp localhost:1"),
        };
        assert_eq!(task.run(&["read /data/a", "exit 3"]).status, 3);
    };
    let counts = || {
        let lines = |line: String| run(line.split(' ')).stdout.lines().count();
        let entries = node::bpf_status()
            .iter()
            .map(|version| version["entries"].to_string())
            .collect::<String>();
        let listings = [
            "cat /proc/self/mounts".into(),
            "find /sys/fs/cgroup -type d".into(),
            "find /sys/fs/bpf /run/wasmlsm".into(),
            format!("ls /proc/{shim}/fd"),
            format!("pgrep --parent {shim}"),
        ];
        (listings.map(lines), entries)
    };
    let kibibytes =
        || node::status_of(shim, "RssAnon").trim_end_matches(" kB").parse::<u64>().unwrap();

    (0..node::scaled(15, 100)).for_each(cycle);
    let (before, memory) = (counts(), kibibytes());
    (0..node::scaled(30, 1000)).for_each(cycle);
    let threads = || fs::read_dir(format!("/proc/{shim}/task")).unwrap().count();
    eventually(&format!("no count is above {before:?}"), || {
        let now = counts();
        now.0.iter().zip(before.0).all(|(now, before)| *now <= before)
            && now.1 == before.1
            && threads() < 24
    });
    println!("The shim had {memory} KiB, and has {} KiB.", kibibytes());
    assert!(kibibytes() < memory + 2048);
    anchor.finish().ok();
    node::assert_clean();
}

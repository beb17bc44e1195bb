//! Many tasks, run concurrently and in sequence.

use std::fs;

use wasmlsm_e2e::{Guest, Task, TempTree, eventually, node, run};

use crate::shim_of;

#[test]
fn fifty_tasks_at_once_each_keep_their_own_rules_and_status() {
    let count = node::scaled(50, 200);
    let data =
        TempTree::new(&(0..=count).map(|number| format!("{number}={number} ")).collect::<String>());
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
    probes.iter_mut().enumerate().for_each(|(number, probe)| probe.send(&format!("exit {number}")));
    for (number, probe) in probes.into_iter().enumerate() {
        assert_eq!(probe.wait().status, i32::try_from(number).unwrap());
    }
    node::assert_clean();
}

/// A pod's shim outlives its containers, so anything that they leak accumulates in the shim.
#[test]
fn cycles_of_tasks_in_one_pod_leak_nothing() {
    let data = TempTree::new("a=1");
    let pod_task = |guest| {
        Task::new(guest)
            .annotation("io.kubernetes.cri.sandbox-id", "cycles")
            .mount(data.root(), "/data")
    };
    let first_task = pod_task(Guest::Module).start();
    let shim = shim_of(first_task.pid());
    let cycle = |number: usize| {
        let task = match number % 3 {
            0 => pod_task(Guest::Native).with("fs-review", "/data"),
            1 => pod_task(Guest::Module).with("mode", "audit"),
            _ => pod_task(Guest::Module).with("net-allow", "connect tcp localhost:1"),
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
    first_task.finish().ok();
    node::assert_clean();
}

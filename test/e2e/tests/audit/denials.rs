//! The denials that no LSM hook sees: those of mounts, of seccomp and of the shim itself. Each gets
//! a line on stderr and a record.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Outcome, Task, TempTree, eventually, learning, node, records, run};

use crate::{auditable_guests, task_with_data};

/// Asserts that `stderr` has the denial `line`, and that the task `id` has a denial with `fields`.
#[track_caller]
fn assert_logged(id: &str, stderr: &str, line: &str, mut fields: Value) {
    assert!(stderr.contains(&format!("wasmlsm: denied {line}")), "no {line:?} in {stderr}");
    fields["verdict"] = "denied".into();
    records::find(id, fields);
}

/// Runs `work` in a new task, and again if that prints fewer than `denials`. On a busy machine, a task
/// that is slow to start loses the tracepoint with which some kernels see a mount's denials.
fn run_until_logged(task: impl Fn() -> Task, work: &[&str], denials: usize) -> (Task, Outcome) {
    let attempt = || {
        let task = task();
        let outcome = task.run(work);
        (task, outcome)
    };
    let is_logged = |(_, outcome): &(Task, Outcome)| {
        outcome.stderr.matches("wasmlsm: denied").count() >= denials
    };
    std::iter::repeat_with(attempt).take(2).find(is_logged).unwrap_or_else(attempt)
}

#[test]
fn a_read_under_a_cover_is_logged_and_a_missing_file_is_not() {
    let data = TempTree::new("a=1 key=2 hidden/b=3 hidden/sub/c=4 link->hidden/d hidden/d=5");
    for &guest in auditable_guests() {
        for (user, error) in [("0:0", "ENOENT"), ("1000:1000", "EACCES")] {
            let task = || {
                let task = task_with_data(&data, guest).flags(&format!("--user {user}"));
                task.with("fs-allow", "/data:ro").with("fs-deny", "/data/hidden:*; /data/key:*")
            };
            let work = ["a", "missing", "key", "hidden/b", "hidden/sub/c", "link"]
                .map(|name| format!("read /data/{name}"));
            let work =
                [&work.each_ref().map(String::as_str)[..], &["stat /data/hidden/e"]].concat();
            let (task, outcome) = run_until_logged(task, &work, 5);
            assert_eq!(
                outcome.ok(),
                ["ok 1", "ENOENT", "EACCES", error, error, error, error].join("\n")
            );
            for name in ["key", "hidden/b", "hidden/sub/c", "hidden/d", "hidden/e"] {
                let (path, top) = (format!("/data/{name}"), name.split('/').next().unwrap());
                let rule = format!("fs-deny=/data/{top}:*");
                let line = format!("reading {path}; `{rule}` forbids it");
                assert_logged(
                    &task.id,
                    &outcome.stderr,
                    &line,
                    json!({ "path": path, "rule": rule }),
                );
            }
            assert_eq!(
                records::count(&task.id, json!({ "verdict": "denied" })),
                5,
                "{}",
                outcome.stderr
            );
        }
    }
}

#[test]
fn each_change_that_a_read_only_mount_refuses_is_logged_with_a_rule_that_allows_it() {
    let changes = [
        ("write /data/link x", "writing /data/in/a", "write"),
        ("create /data/in/new x", "creating /data/in/new", "create"),
        ("mkdir /data/in/made", "creating /data/in/made", "create"),
        ("symlink a /data/in/symlink", "creating /data/in/symlink", "create"),
        ("unix_serve /data/in/socket", "creating /data/in/socket", "create"),
        ("truncate /data/in/a", "truncating /data/in/a", "truncate"),
        ("touch /data/in/b", "setting the times of /data/in/b", "set-times"),
        ("chmod /data/in/b", "changing the attributes of /data/in/b", "set-attributes"),
        ("link /data/in/a /data/in/hard", "linking /data/in/a to /data/in/hard", "link"),
        ("rename /data/in/c /data/in/moved", "renaming /data/in/c to /data/in/moved", "rename"),
        ("unlink /data/in/d", "removing /data/in/d", "remove"),
        ("rmdir /data/in/sub", "removing /data/in/sub", "remove"),
    ];
    let data = TempTree::new("in/a=1 in/b=2 in/c=3 in/d=4 in/sub/ link->in/a out/");
    let work =
        [&["create /data/out/new x"][..], &changes.map(|(operation, ..)| operation)].concat();
    let task = || {
        let _ = fs::remove_file(data.path("out/new"));
        task_with_data(&data, Guest::Native).with("fs-allow", "/data/out:rw")
    };
    let (task, outcome) = run_until_logged(task, &work, changes.len());
    assert_eq!(outcome.ok(), format!("ok{}", "\nEROFS".repeat(changes.len())));
    for (_, line, op) in changes {
        let line = format!("{line}; allow with fs-allow=");
        assert_logged(&task.id, &outcome.stderr, &line, json!({ "op": op, "layer": "mounts" }));
    }
    assert_eq!(outcome.stderr.lines().count(), changes.len(), "{}", outcome.stderr);

    for ((operation, ..), line) in changes.into_iter().zip(outcome.stderr.lines()) {
        let hint = line.split_once("fs-allow=").unwrap().1;
        let allowed = task_with_data(&data, Guest::Native).with("fs-allow", hint);
        assert_eq!(allowed.run(&[operation]).ok(), "ok", "{operation} under {hint}");
    }
}

#[test]
fn a_denied_socket_or_system_call_is_logged_and_keeps_its_error() {
    let task = Task::new(Guest::Native).with("net-allow", "connect tcp *:9");
    let raw = format!("socket {} {} {}", libc::AF_INET, libc::SOCK_RAW, libc::IPPROTO_ICMP);
    let outcome = task.run(&[
        "connect tcp 127.0.0.1:9",
        "connect udp 127.0.0.1:9",
        &raw,
        "io_uring",
        "mount /",
    ]);
    assert_eq!(outcome.ok(), "ECONNREFUSED\nEACCES\nEACCES\nENOSYS\nEPERM");
    for (line, fields) in [
        (
            "opening a udp socket; allow with net-allow=connect udp",
            json!({ "op": "socket", "protocol": "udp" }),
        ),
        ("calling socket; only `policy=container`", json!({ "op": "syscall", "call": "socket" })),
        ("calling io_uring_setup; no rule allows it", json!({ "call": "io_uring_setup" })),
        ("calling mount; no rule allows it", json!({ "call": "mount" })),
    ] {
        assert_logged(&task.id, &outcome.stderr, line, fields);
    }
    assert_eq!(records::count(&task.id, json!({ "layer": "seccomp" })), 4);

    // This source needs no BPF program.
    let task = Task::new(Guest::Native).with("bpf", "off");
    task.run(&["connect tcp 127.0.0.1:9"]).assert_stderr_has("denied opening a tcp socket");
}

#[test]
fn getifaddrs_is_logged_with_a_rule_that_allows_only_the_route_socket() {
    let rule = "/sys/class/net:RDir";
    let task = Task::new(Guest::Native).with("fs-allow", "/:ro");
    let outcome = task.run(&["interfaces"]);
    assert_eq!(outcome.ok(), "EACCES");
    let fields = json!({ "allow": format!("fs-allow={rule}"), "layer": "seccomp" });
    assert_logged(&task.id, &outcome.stderr, "listing /sys/class/net; getifaddrs", fields);

    let other =
        format!("socket {} {} {}", libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_NETFILTER);
    let task = Task::new(Guest::Native)
        .with("fs-allow", &format!("/:ro; {rule}"))
        .flags("--cap-add CAP_NET_ADMIN");
    let mut probe = task.start();
    probe.expect(&format!("interfaces -> ok lo \n {other} -> EACCES \n unshare user -> EPERM"));
    let capabilities = u64::from_str_radix(&probe.value("capabilities"), 16).unwrap();
    assert_eq!(capabilities & rustix::thread::CapabilitySet::NET_ADMIN.bits(), 0);
}

#[test]
fn the_route_socket_needs_the_ceiling_even_if_a_volume_hides_its_directory() {
    let empty = TempTree::new("");
    let task = || {
        let task = Task::new(Guest::Native).mount(empty.root(), "/sys/class");
        task.with("fs-allow", "?/sys/class/net:RDir")
    };
    let ceiling = |rule: &str| {
        node::configure(&[
            ("config.toml", "version = 1\nceiling = \"limit\""),
            ("policies/limit.yaml", format!("version: 1\nallow: {{fs: ['{rule}']}}").as_str()),
        ])
    };
    let config = ceiling("/sys/class/net:ro");
    assert_eq!(task().run(&["interfaces"]).ok(), "ok lo");
    drop(config);
    let _config = ceiling("/data:ro");
    task().assert_refused("above this node's ceiling `limit`");
}

#[test]
fn a_refused_exec_is_logged_on_the_tasks_stderr() {
    let image = TempTree::with_guests("");
    for name in ["other", "hidden"] {
        fs::copy(image.path("probe"), image.path(name)).unwrap();
    }
    let exec = |id: &str, program| {
        run(["ctr", "task", "exec", "--exec-id", "one", id, program, "say ran"])
    };
    for guest in [Guest::Module, Guest::Native] {
        let task = Task::new(guest).rootfs(image.root());
        let probe = task.with("fs-allow", "/probe:read").with("fs-deny", "/hidden:*").start();
        assert_eq!(exec(&probe.id, "/probe").ok(), "ok ran");
        exec(&probe.id, "/other").assert_fails_with("add `fs-allow=/other:R,X`");
        assert_ne!(exec(&probe.id, "/hidden").status, 0);
        let (id, stderr) = (probe.id.clone(), probe.finish().stderr);
        let line = "executing /other; allow with fs-allow=/other:R,X";
        assert_logged(&id, &stderr, line, json!({ "op": "execute", "path": "/other" }));
        assert_logged(
            &id,
            &stderr,
            "executing /hidden; `fs-deny=/hidden:*`",
            json!({ "path": "/hidden" }),
        );
    }

    let task = Task::new(Guest::Module).with("fs-allow", "/probe:read");
    let probe = task.with("net-allow", "connect tcp localhost:9").start();
    exec(&probe.id, "/probe").assert_fails_with("resolves host names by itself");
    let (id, stderr) = (probe.id.clone(), probe.finish().stderr);
    assert_logged(&id, &stderr, "executing /probe; `net-allow=", json!({ "op": "execute" }));
}

const HOOK: [&str; 4] =
    ["read /data/a", "read /data/b", "write /data/a x", "connect tcp 127.0.0.1:9"];

#[track_caller]
fn assert_hook_is_logged(id: &str, stderr: &str) {
    assert_logged(
        id,
        stderr,
        "reading /data/b; allow with fs-allow=/data/b:R",
        json!({ "path": "/data/b" }),
    );
    assert_logged(
        id,
        stderr,
        "writing /data/a; allow with fs-allow=/data/a:W",
        json!({ "op": "write" }),
    );
    assert_logged(id, stderr, "opening a tcp socket", json!({ "op": "socket" }));
    assert_eq!(records::count(id, json!({ "verdict": "denied" })), 3, "{stderr}");
}

fn with_start_hook(task: Task) -> Task {
    task.edit_spec(|spec| {
        let args = [&["probe"][..], &HOOK].concat();
        spec["hooks"]["startContainer"] = json!([{ "path": "/probe", "args": args }]);
    })
}

/// The kubelet runs a `postStart` or `preStop` hook by exec, and discards its output.
#[test]
fn the_denials_of_a_hook_are_logged_on_the_tasks_stderr() {
    let (image, data) = (TempTree::with_guests(""), TempTree::new("a=1 b=2"));
    for guest in [Guest::Module, Guest::Native] {
        let task = || {
            task_with_data(&data, guest)
                .rootfs(image.root())
                .with("fs-allow", "/probe:read; /data/a:R")
        };
        let (hooked, outcome) = run_until_logged(|| with_start_hook(task()), &["say ran"], 3);
        assert_hook_is_logged(&hooked.id, &outcome.stderr);

        let probe = task().start();
        let exec = ["ctr", "task", "exec", "--exec-id", "hook", &probe.id, "/probe"];
        // The tracepoint that some kernels need for EROFS rests while the machine is busy.
        let mut writer = probe.exec("", "/probe");
        eventually("the write is logged", || {
            assert_eq!(writer.request(HOOK[2]), "EROFS");
            probe.stderr().contains("denied writing /data/a")
        });
        writer.finish().ok();
        assert_eq!(run([&exec[..], &HOOK].concat()).ok(), "ok 1\nEACCES\nEROFS\nEACCES");
        let (id, stderr) = (probe.id.clone(), probe.finish().stderr);
        assert_logged(&id, &stderr, "reading /data/b; allow with", json!({ "path": "/data/b" }));
        assert_logged(&id, &stderr, "opening a tcp socket", json!({ "op": "socket" }));
    }
}

#[test]
fn a_hook_that_cannot_run_is_logged_and_audit_mode_learns_its_rules() {
    let (image, data) = (TempTree::with_guests(""), TempTree::new("a=1 b=2"));
    let task = || with_start_hook(task_with_data(&data, Guest::Module).rootfs(image.root()));
    let refused = task();
    refused.run(&["say ran"]).assert_fails_with("a startContainer hook failed");
    records::wait_for(&refused.id, json!({ "op": "execute", "allow": "fs-allow=/probe:R,X" }));

    let audited = task().with("mode", "audit");
    audited.run(&["say ran"]).ok();
    let enforced = task().with("policy-inline", &learning::learn(&audited.id));
    let outcome = enforced.run(&["say ran"]);
    assert!(outcome.ok().ends_with("ok ran") && !outcome.stderr.contains("denied"), "{outcome:?}");
}

#[test]
fn a_guests_read_of_proc_in_audit_mode_is_logged_and_learned() {
    for guest in Guest::WASM {
        let work = ["open /proc/cpuinfo", "open /proc/self/status"];
        let task = Task::new(guest).with("mode", "audit");
        let outcome = task.run(&work);
        assert_eq!(outcome.ok(), "ENOENT\nENOENT");
        for path in ["/proc/cpuinfo", "/proc/self/status"] {
            assert_logged(
                &task.id,
                &outcome.stderr,
                &format!("reading {path}; "),
                json!({ "path": path }),
            );
        }
        outcome.assert_stderr_has("/proc/cpuinfo:R");
        let enforced = Task::new(guest).with("policy-inline", &learning::learn(&task.id));
        assert_eq!(enforced.run(&work).ok(), "ok\nok");
    }
}

/// Returns the `denials` check of `wasmlsm doctor`.
fn doctors_finding() -> Value {
    let doctor: Value = serde_json::from_str(&run(["wasmlsm", "doctor", "--json"]).stdout).unwrap();
    let mut checks = doctor["checks"].as_array().unwrap().iter();
    checks.find(|check| check["name"] == "denials").unwrap().clone()
}

#[test]
fn doctor_says_whether_a_busy_node_loses_denials_and_only_then_is_a_tracepoint_attached() {
    let data = TempTree::new("a=1");
    let mut probe = task_with_data(&data, Guest::Native).start();
    let descriptors = format!("/proc/{}/fdinfo", node::status_of(probe.pid(), "PPid"));
    let has_link = || run(["grep", "-rqs", "^link_id:", &descriptors]).status == 0;
    let finding = doctors_finding();
    if finding["status"] == "ok" {
        return assert!(!has_link());
    }
    let found = finding["found"].as_str().unwrap();
    assert!(
        !node::has_bpf() && found.contains("while the node makes many system calls"),
        "{found}"
    );
    eventually("the tracepoint is attached", has_link);

    let mut load =
        Command::new("dd").args(["if=/dev/zero", "of=/dev/null", "bs=1"]).spawn().unwrap();
    eventually("the tracepoint is detached", || !has_link());
    probe.expect("truncate /data/a -> EROFS");
    load.kill().unwrap();
    load.wait().unwrap();
    eventually("denials are logged again", || {
        probe.expect("write /data/a x -> EROFS").stderr().contains("denied writing /data/a")
    });
}

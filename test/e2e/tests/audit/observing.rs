//! Audit mode for native programs through seccomp notifications. `bpf=off` selects that source on
//! a kernel with fexit programs too.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::learning::learn;
use wasmlsm_e2e::{Guest, Session, Task, TempTree, node, paths, records, run};

use crate::task_with_data;

fn audited(task: Task) -> Task {
    task.with("mode", "audit").with("bpf", "off")
}

#[test]
fn every_kind_of_operation_is_learned_from_one_run() {
    let work = [
        "read /data/link",
        "read in/../in/b",
        "list /data/in",
        "append /data/log x",
        "truncate /data/cut",
        "chmod /data/mode",
        "touch /data/times",
        "mkdir /data/out/d",
        "create /data/out/d/new x",
        "rename /data/out/d/new /data/moved/new",
        "symlink a /data/links/new",
        "mknod /data/fifos/new p",
        "unlink /data/old/file",
        "unix_serve /data/sockets/new",
        "unix_reach /data/sockets/new",
        "execute /data/script",
        "ioctl /dev/urandom",
        "open /proc/self/status",
        "interfaces",
        "listen tcp 127.0.0.1:8090",
        "send udp 127.0.0.1:9",
    ];
    let run_with = |task: &dyn Fn(Task) -> Task| {
        let data = TempTree::new(
            "in/a=1 in/b=2 in/c=3 link->/data/in/a log=1 cut=1 mode=1 times=1 out/ moved/ links/ fifos/ old/file=1 sockets/ script=",
        );
        fs::copy(paths::tool("busybox/bin/busybox"), data.path("true")).unwrap();
        fs::write(data.path("script"), "#!/data/true\n").unwrap();
        let task = task(task_with_data(&data, Guest::Native).flags("--cwd /data"));
        let outcome = task.run(&[&work[..], &["read /data/missing"]].concat());
        assert!(
            outcome.ok().lines().take(work.len()).all(|line| line.starts_with("ok")),
            "{outcome:#?}"
        );
        (task.id, outcome)
    };
    let (id, outcome) = run_with(&|task| task.with("mode", "audit"));
    outcome.assert_stderr_has("would deny reading /data/in/a; allow with fs-allow=/data/in/a:R");
    records::find(&id, json!({ "path": "/proc/1/status", "pid": 1 }));
    let policy = learn(&id);
    for unneeded in ["missing", "/data/in/c", "/data:ro", "/data/link:"] {
        assert!(!policy.contains(unneeded), "{policy}");
    }
    let (id, enforced) = run_with(&|task| task.with("policy-inline", &policy));
    assert_eq!(enforced.stdout, outcome.stdout);
    assert_eq!(
        records::count(&id, json!({ "verdict": "denied" })),
        0,
        "{}{policy}",
        enforced.stderr
    );
}

#[test]
fn a_ceiling_and_the_denylist_stay_enforced_and_are_logged() {
    let _config = node::configure(&[
        ("config.toml", "version = 1\nceiling = \"limit\""),
        (
            "policies/limit.yaml",
            "version: 1\nallow: {fs: ['?/data/in:ro'], net: ['connect tcp *:9']}",
        ),
    ]);
    let data = TempTree::new("in/a=1 b=2");
    let task = task_with_data(&data, Guest::Native).with("mode", "audit");
    let mut probe = task.start();
    probe.expect(
        "read /data/in/a -> ok 1 \n read /data/b -> EACCES \n write /data/in/a x -> EROFS
         connect udp 127.0.0.1:9 -> EACCES \n io_uring -> ENOSYS
         connect tcp 127.0.0.1:9 -> ECONNREFUSED \n connect tcp 127.0.0.1:10 -> EACCES",
    );
    probe.finish().ok();
    for (verdict, mut fields) in [
        ("would-deny", json!({ "op": "read", "path": "/data/in/a" })),
        ("would-deny", json!({ "address": "127.0.0.1:9" })),
        ("denied", json!({ "path": "/data/b" })),
        ("denied", json!({ "op": "write" })),
        ("denied", json!({ "protocol": "udp" })),
        ("denied", json!({ "call": "io_uring_setup" })),
        ("denied", json!({ "address": "127.0.0.1:10" })),
    ] {
        fields["verdict"] = verdict.into();
        assert_eq!(records::count(&task.id, fields.clone()), 1, "{fields}");
    }
}

#[test]
fn the_specs_seccomp_profile_applies_and_an_execd_process_is_observed() {
    let data = TempTree::new("a=1 b=2");
    for guest in [Guest::Native, Guest::Module] {
        let task = audited(task_with_data(&data, guest)).flags("--seccomp");
        let mut probe = task.start();
        let mut execd = probe.exec("", "/probe");
        execd.expect("read /data/b -> ok 2 \n keyctl -> EPERM \n descriptors -> ok 3");
        execd.finish().ok();
        probe.expect("read /data/a -> ok 1");
        probe.finish().ok();
        for path in ["/data/a", "/data/b"] {
            assert_eq!(
                records::count(&task.id, json!({ "path": path, "verdict": "would-deny" })),
                1
            );
        }
    }
}

#[test]
fn a_call_that_the_specs_profile_denies_is_neither_continued_nor_learned() {
    let (image, data) = (TempTree::with_guests(""), TempTree::new("a=1"));
    let task =
        audited(task_with_data(&data, Guest::Native)).rootfs(image.root()).edit_spec(|spec| {
            let rule =
                json!({ "names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 1 });
            spec["linux"]["seccomp"] =
                json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule] });
        });
    assert_eq!(task.run(&["mkdir /data/d", "read /data/a"]).ok(), "EPERM\nok 1");
    assert_eq!(records::count(&task.id, json!({ "op": "create" })), 0);
}

/// Without a tracer, such a call fails with `ENOSYS`.
#[test]
fn a_profile_that_leaves_a_call_to_a_tracer_is_never_overridden() {
    let (image, data) = (TempTree::with_guests(""), TempTree::new("a=1"));
    let task = || {
        let task = task_with_data(&data, Guest::Native).with("fs-allow", "/data:rw");
        task.rootfs(image.root()).edit_spec(|spec| {
            let rule = json!({ "names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_TRACE" });
            spec["linux"]["seccomp"] =
                json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule] });
        })
    };
    assert_eq!(task().run(&["mkdir /data/d", "read /data/a"]).ok(), "ENOSYS\nok 1");
    audited(task()).assert_refused("remove `SCMP_ACT_TRACE`");
}

/// containerd is stopped, because it would delete the task of a dead shim at once. The probe talks
/// through FIFOs, because its stdio ends with the shim.
#[test]
fn a_task_whose_shim_has_died_neither_hangs_nor_gains_access() {
    for (mode, read) in [("audit", "ENOSYS"), ("enforce", "ok 1")] {
        let data = TempTree::new("a=1");
        let [input, output] = ["input", "output"].map(|name| data.path(name).display().to_string());
        run(["mkfifo", &input, &output]).ok();
        let task = task_with_data(&data, Guest::Native).with("mode", mode).with("bpf", "off");
        let task = task.with("fs-allow", "/data:rw");
        let mut probe = task.start();
        let shim = node::status_of(probe.pid(), "PPid").parse().unwrap();
        probe.send("redirect /data/input /data/output");
        let relay = format!("cat {output} & exec cat > {input}");
        let mut relayed = Session::new(&task.id, wasmlsm_e2e::command(["sh", "-c", &relay]), || ());
        assert_eq!(relayed.receive(), "ok");
        relayed.expect("read /data/a -> ok 1");
        node::stop_containerd();
        node::kill(shim);
        let answers = ["read /data/a", "io_uring", "listen_to_seccomp"]
            .map(|operation| relayed.request(operation));
        node::start_containerd();
        drop(relayed.close_stdin());
        run(["ctr", "container", "delete", &task.id]);
        drop(probe.close_stdin());
        assert_eq!(answers, [read, "ENOSYS", "EBUSY"]);
    }
    node::assert_clean();
}

//! Errors that can be detected before the guest runs must fail Create and leave nothing behind.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, node, paths};

#[track_caller]
fn assert_refused_cleanly(task: &Task, message: &str) {
    let cache = node::cache_entries();
    task.assert_refused(message);
    node::assert_clean();
    assert_eq!(node::cache_entries(), cache);
}

/// Returns a task that runs a module from a volume. The task still uses the image, so it has a
/// snapshot that could leak.
fn module(data: &TempTree, name: &str, bytes: impl AsRef<[u8]>) -> Task {
    fs::write(data.path(name), bytes).unwrap();
    Task::from_entrypoint(&format!("/data/{name}")).mount(data.root(), "/data")
}

#[test]
fn a_bad_policy_fails_create() {
    for (key, value, message) in [
        ("fs-allow", "/data:Q", "wasmlsm.io/fs-allow:1:7: unknown flag `Q`"),
        ("fs-allow", "/absent:R", "/absent does not exist in the container; mount it"),
        ("fs-allow", "/*.absent:R", "nothing in the container matches it"),
        ("fs-allow", "/probe.wasm:MDir", "`MDir` is a right on directories"),
        ("fs-allow", "/:rw;/dev:ro", "fs-deny"),
        ("fs-alow", "/:R", "unknown key `wasmlsm.io/fs-alow`; did you mean `fs-allow`?"),
        ("fs-review", "/absent", "no volume is mounted there"),
        ("policy", "../etc/passwd", "is not the name of a policy"),
    ] {
        assert_refused_cleanly(&Task::new(Guest::Module).with(key, value), message);
    }
}

#[test]
fn a_bad_module_fails_create() {
    let data = TempTree::new("");
    let probe_bytes = fs::read(paths::guests().join("probe.wasm")).unwrap();
    let import = r#"(module (import "env" "nothing" (func)) (func (export "_start")))"#;
    assert_refused_cleanly(
        &Task::from_entrypoint("/absent.wasm"),
        "cannot run /absent.wasm: the container has no such file",
    );
    assert_refused_cleanly(
        &module(&data, "cut.wasm", &probe_bytes[..probe_bytes.len() / 2]),
        "cannot run /data/cut.wasm: it is not valid WebAssembly",
    );
    assert_refused_cleanly(&module(&data, "import.wat", import), "unknown import: `env::nothing`");
    assert_refused_cleanly(&module(&data, "notes.txt", "text"), "it is not a Wasm binary");
}

#[test]
fn create_and_wasmlsm_run_give_every_reason_that_wasmlsm_check_lists() {
    let data = TempTree::new("");
    let text = r#"(module (import "wasi" "thread-spawn" (func (param i32) (result i32)))
        (import "env" "a" (func)) (import "wasi_snapshot_preview1" "fd_write" (func))
        (memory 1 1 shared) (func (export "_start") try catch_all end))"#;
    let created = module(&data, "app.wat", text).run(&[]);
    let wasmlsm =
        |action| wasmlsm_e2e::run(["wasmlsm", action, data.path("app.wat").to_str().unwrap()]);
    let (checked, ran) = (wasmlsm("check").stderr, wasmlsm("run"));
    assert_eq!(checked.lines().count(), 10, "{checked}");
    for line in checked.lines() {
        let (_, text) = line.split_once("app.wat: ").or(line.split_once("help: ")).unwrap();
        created.assert_fails_with(text);
        ran.assert_fails_with(text);
    }
    node::assert_clean();
}

#[test]
fn a_precompiled_file_is_refused() {
    Task::new(Guest::Module).run(&["exit 0"]).ok();
    let entry = node::cache_entries().pop_first().unwrap();
    let code = fs::read(entry.split(' ').next().unwrap()).unwrap();
    assert_refused_cleanly(&module(&TempTree::new(""), "app.wasm", code), "it is precompiled");
}

#[test]
fn a_missing_entrypoint_function_fails_create() {
    Task::new(Guest::Module).run(&["exit 0"]).ok();
    assert_refused_cleanly(
        &Task::from_entrypoint("/probe.wasm#absent"),
        "it exports no function `absent`",
    );
}

#[test]
fn a_spec_without_a_mount_namespace_or_with_a_cgroup_in_use_is_refused() {
    let image = TempTree::with_guests("");
    let task = || Task::new(Guest::Module).rootfs(image.root());
    let shared = task().edit_spec(|spec| spec["linux"]["namespaces"] = json!([{ "type": "pid" }]));
    assert_refused_cleanly(&shared, "no mount namespace of its own");

    let mut first = task().flags("--cgroup /task-shared").start();
    task().flags("--cgroup /task-shared").assert_refused("has processes in it");
    first.expect("say alive -> ok");
}

#[test]
fn a_container_that_cannot_be_built_reports_the_cause() {
    let task = Task::new(Guest::Module).flags("--mount type=nosuchfs,src=none,dst=/data");
    assert_refused_cleanly(&task, "ENODEV");
}

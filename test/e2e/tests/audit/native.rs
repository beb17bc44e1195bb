//! The kernel's reports, on native programs and on escaped code.

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, Tree, node, records};

use crate::over;

#[test]
fn a_native_denial_reaches_stderr_and_the_log_where_the_kernel_reports_it() {
    let data = Tree::new("a=1 b=2");
    let task = over(&data, Guest::Native).with("fs-allow", "/data/a:R");
    let outcome = task.run(&["read /data/a", "read /data/b"]);
    assert_eq!(outcome.ok(), "ok 1\nEACCES");
    if node::reports_denials() {
        assert_eq!(
            outcome.stderr,
            "wasmlsm: denied reading /data/b; allow with fs-allow=/data/b:R\n"
        );
        records::find(&task.id, json!({ "path": "/data/b", "layer": "landlock" }));
    } else {
        assert_eq!(outcome.stderr, "");
    }
}

#[test]
fn what_escaped_code_is_denied_is_recorded_with_bpf_required() {
    let data = Tree::new("b=2");
    let task = Task::of("/escape.wasm").mount(data.root(), "/data").with("bpf", "required");
    if !node::has_bpf() {
        return task.refused("it needs the BPF LSM");
    }
    let open = format!("raw new,{},{},s/data/b,0", libc::SYS_openat, libc::AT_FDCWD);
    assert_eq!(task.run(&[&open]).says("denied reading /data/b").ok(), "ok -13");
    records::find(&task.id, json!({ "path": "/data/b", "layer": "landlock" }));
}

#[test]
fn each_layers_denial_is_told_apart_and_without_reports_audit_mode_is_refused() {
    let data = Tree::new("a=1 drop/b=2 out/");
    if !node::has_bpf() {
        return over(&data, Guest::Native)
            .with("mode", "audit")
            .refused("need the kernel's reports");
    }
    let task = over(&data, Guest::Native)
        .with("fs-allow", "/data:ro; /data/drop:rw")
        .with("fs-deny", "/data/drop:R");
    let task = task.with("net-allow", "connect tcp 127.0.0.1:1").with("ipc-deny", "sysv");
    let work = [
        "write /data/a x",
        "read /data/drop/b",
        "connect tcp 127.0.0.2:1",
        "connect tcp 127.0.0.1:1",
    ];
    assert_eq!(task.run(&work).ok(), "EROFS\nEACCES\nEACCES\nECONNREFUSED");
    records::find(
        &task.id,
        json!({ "op": "write", "path": "/data/a", "layer": "mounts", "allow": "fs-allow=/data/a:W" }),
    );
    records::find(
        &task.id,
        json!({ "path": "/data/drop/b", "layer": "bpf", "rule": "fs-deny=/data/drop:R" }),
    );
    records::find(
        &task.id,
        json!({ "address": "127.0.0.2:1", "layer": "bpf", "allow": "net-allow=connect tcp 127.0.0.2:1" }),
    );
    assert_eq!(records::count(&task.id, json!({ "address": "127.0.0.1:1" })), 0);
}

#[test]
fn a_native_flood_is_counted() {
    let data = Tree::new("out/");
    let task = over(&data, Guest::Native).with("fs-allow", "/data/out:MDir");
    assert_eq!(
        task.run(&["creates /data/out/new 3000", "creates /data/out/same 3000 same"]).ok(),
        "ok 0\nok 0"
    );
    let counted = records::count(&task.id, json!({ "verdict": "denied" }))
        + records::count(&task.id, json!({ "op": "drop" }));
    assert_eq!(counted, if node::reports_denials() { 6000 } else { 0 });
}

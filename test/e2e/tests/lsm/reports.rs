//! The kernel's reports of denials, and their attribution to an enforcement layer.

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, records};

use crate::task;

#[test]
fn escaped_code_has_its_denials_recorded_with_bpf_required() {
    let data = TempTree::new("b=2");
    let task =
        Task::from_entrypoint("/escape.wasm").mount(data.root(), "/data").with("bpf", "required");
    let open = format!("raw new,{},{},s/data/b,0", libc::SYS_openat, libc::AT_FDCWD);
    assert_eq!(task.run(&[&open]).assert_stderr_has("denied reading /data/b").ok(), "ok -13");
    records::find(&task.id, json!({ "path": "/data/b", "layer": "landlock" }));
}

#[test]
fn each_denial_is_attributed_to_its_layer() {
    let data = TempTree::new("a=1 drop/b=2 out/");
    let task = task(Guest::Native)
        .mount(data.root(), "/data")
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

//! The kernel's reports of what a native program was denied.

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, node, records};

use crate::task_with_data;

#[test]
fn a_native_denial_reaches_stderr_and_the_log_where_the_kernel_reports_it() {
    let data = TempTree::new("a=1 b=2");
    let task = task_with_data(&data, Guest::Native).with("fs-allow", "/data/a:R");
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

/// The `lsm` suite tests what the BPF programs report once such a task runs.
#[test]
fn a_task_that_needs_the_bpf_programs_starts_only_where_the_kernel_has_them() {
    for (key, value, refusal) in [
        ("bpf", "required", "it needs the BPF LSM"),
        ("policy-inline", "version: 1\naudit: {fs: ['/probe:R']}", "need the kernel's reports"),
    ] {
        let task = Task::new(Guest::Native).with(key, value);
        if node::has_bpf() {
            assert_eq!(task.run(&["say ran"]).ok(), "ok ran");
        } else {
            task.assert_refused(refusal);
        }
    }
}

#[test]
fn a_native_flood_of_denials_is_counted() {
    let data = TempTree::new("out/");
    let task = task_with_data(&data, Guest::Native).with("fs-allow", "/data/out:MDir");
    assert_eq!(
        task.run(&["creates /data/out/new 3000", "creates /data/out/same 3000 same"]).ok(),
        "ok 0\nok 0"
    );
    let counted = records::count(&task.id, json!({ "verdict": "denied" }))
        + records::count(&task.id, json!({ "op": "drop" }));
    assert_eq!(counted, if node::reports_denials() { 6000 } else { 0 });
}

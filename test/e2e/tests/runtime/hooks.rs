//! OCI hooks, and the cleanup after a task that ends abnormally.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Task, TempTree, node, paths, run, run_ok};

const STAGES: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

/// Returns a task with a hook for each stage, which appends its input to a file in `log`. The hook
/// of the stage `failing` then fails.
fn task_with_hooks(image: &TempTree, log: &TempTree, failing: &'static str) -> Task {
    fs::copy(paths::tool("busybox/bin/busybox"), image.path("sh")).unwrap();
    let directory = log.root().display().to_string();
    let task = Task::new(Guest::Module).rootfs(image.root()).mount(log.root(), &directory);
    task.with("fs-allow", &format!("/sh:read; {directory}:rw")).edit_spec(move |spec| {
        for stage in STAGES {
            let ending = if stage == failing { "echo no good >&2; exit 3" } else { "" };
            let script = format!("read -r state; echo \"$state\" >> {directory}/{stage}; {ending}");
            let shell = if stage == "startContainer" { "/sh" } else { "/bin/sh" };
            spec["hooks"][stage] = json!([{ "path": shell, "args": ["sh", "-c", script] }]);
        }
    })
}

fn calls(log: &TempTree, stage: &str) -> Vec<Value> {
    let text = fs::read_to_string(log.path(stage)).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_hook_runs_once_with_the_state_of_its_stage() {
    let (image, log) = (TempTree::with_guests(""), TempTree::new(""));
    let probe = task_with_hooks(&image, &log, "").start();
    let (id, pid) = (probe.id.clone(), json!(probe.pid()));
    probe.finish().ok();
    node::assert_clean();
    let states = [
        ("creating", &pid),
        ("creating", &pid),
        ("creating", &Value::Null),
        ("created", &json!(1)),
        ("running", &pid),
        ("stopped", &Value::Null),
    ];
    for (stage, (status, pid)) in STAGES.into_iter().zip(states) {
        let [state] = &calls(&log, stage)[..] else { panic!("{stage} did not run once") };
        assert_eq!(
            (&state["status"], &state["pid"], &state["id"]),
            (&status.into(), pid, &id.clone().into()),
            "{stage}"
        );
        assert!(
            state["bundle"].as_str().unwrap().ends_with(&id)
                && state["annotations"]["wasmlsm.io/fs-allow"].is_string()
        );
    }
}

#[test]
fn a_failing_hook_fails_create_or_start_and_poststop_still_runs() {
    for (stage, message) in [
        ("createRuntime", "no good"),
        ("createContainer", "create container hooks"),
        ("startContainer", "a startContainer hook failed"),
    ] {
        let (image, log) = (TempTree::with_guests(""), TempTree::new(""));
        let outcome = task_with_hooks(&image, &log, stage).run(&["say ran"]);
        assert_eq!(
            outcome.assert_fails_with(message).stderr.contains("failed to create shim task"),
            stage != "startContainer"
        );
        node::assert_clean();
        assert_eq!((&*outcome.stdout, calls(&log, "poststop").len()), ("", 1), "{stage}");
    }
}

#[test]
fn leftovers_of_a_killed_shim_are_removed() {
    let (image, log) = (TempTree::with_guests(""), TempTree::new(""));
    for task in [task_with_hooks(&image, &log, ""), Task::new(Guest::Native)] {
        let probe = task.start();
        node::kill(node::status_of(probe.pid(), "PPid").parse().unwrap());
        probe.wait();
        node::assert_clean();
    }
    assert_eq!(calls(&log, "poststop").len(), 1);
}

/// `ctr` writes the pid file between Create and Start, and gives up if it cannot.
#[test]
fn a_task_that_never_started_has_a_pid_and_can_be_deleted() {
    let task = Task::new(Guest::Module);
    let id = task.id.clone();
    task.detach("--null-io --pid-file /absent/pid", &["say ran"]).assert_fails_with("/absent");
    let listed = run_ok("ctr task list");
    assert!(listed.ends_with("CREATED"), "{listed}");
    let pid = listed.split_whitespace().rev().nth(1).unwrap();
    assert_eq!(node::status_of(pid, "Seccomp"), "2");

    run(["ctr", "task", "delete", "--force", &id]).assert_stderr_has("exit code 137");
    run_ok(&format!("ctr container delete {id}"));
    node::assert_clean();
}

//! OCI hooks, and what is cleaned up when a task does not end in the usual way.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Task, Tree, must, node, paths, run};

const STAGES: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

/// A task whose hooks each add their input to a file in `log`, and of which one then fails.
fn hooked(image: &Tree, log: &Tree, failing: &'static str) -> Task {
    fs::copy(paths::tool("busybox/bin/busybox"), image.path("sh")).unwrap();
    let folder = log.root().display().to_string();
    let task = Task::new(Guest::Module).rootfs(image.root()).mount(log.root(), &folder);
    task.with("fs-allow", &format!("/sh:read; {folder}:rw")).edit_spec(move |spec| {
        for stage in STAGES {
            let ending = if stage == failing { "echo no good >&2; exit 3" } else { "" };
            let script = format!("read -r state; echo \"$state\" >> {folder}/{stage}; {ending}");
            let shell = if stage == "startContainer" { "/sh" } else { "/bin/sh" };
            spec["hooks"][stage] = json!([{ "path": shell, "args": ["sh", "-c", script] }]);
        }
    })
}

fn calls(log: &Tree, stage: &str) -> Vec<Value> {
    let text = fs::read_to_string(log.path(stage)).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_hook_runs_once_with_the_state_of_its_stage() {
    let (image, log) = (Tree::with_guests(""), Tree::new(""));
    let probe = hooked(&image, &log, "").start();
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
        let (image, log) = (Tree::with_guests(""), Tree::new(""));
        let outcome = hooked(&image, &log, stage).run(&["say ran"]);
        assert_eq!(
            outcome.fails(message).stderr.contains("failed to create shim task"),
            stage != "startContainer"
        );
        node::assert_clean();
        assert_eq!((&*outcome.stdout, calls(&log, "poststop").len()), ("", 1), "{stage}");
    }
}

#[test]
fn what_a_killed_shim_left_is_removed() {
    let (image, log) = (Tree::with_guests(""), Tree::new(""));
    for task in [hooked(&image, &log, ""), Task::new(Guest::Native)] {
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
    task.detach("--null-io --pid-file /absent/pid", &["say ran"]).fails("/absent");
    let listed = must("ctr task list");
    assert!(listed.ends_with("CREATED"), "{listed}");
    let pid = listed.split_whitespace().rev().nth(1).unwrap();
    assert_eq!(node::status_of(pid, "Seccomp"), "2");

    run(["ctr", "task", "delete", "--force", &id]).says("exit code 137");
    must(&format!("ctr container delete {id}"));
    node::assert_clean();
}

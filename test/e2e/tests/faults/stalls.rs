//! On a busy node, a process can be descheduled right after it has forked init. These tests use
//! strace to cause that delay.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, eventually, node, run};

use crate::strace::Strace;
use crate::{in_pod, shim_of, zygote_of};

/// The number of forks in one container build: the worker, the intermediate process and init.
const FORKS: usize = 3;

/// Runs `task` in a new pod, where each process stalls after its first fork until `max_forks` forks
/// have been seen. Returns the number of forks seen.
fn run_with_stalls(task: Task, max_forks: usize) -> usize {
    let pod = format!("pod-of-{}", task.id);
    let first_task = in_pod(Task::new(Guest::Module), &pod).start();
    let flags = ["-f", "-etrace=clone3", "-einject=clone3:delay_exit=3s:when=1"];
    let strace = Strace::attach(zygote_of(shim_of(first_task.pid())), &flags);

    let line = in_pod(task, &pod).command_line(&["say hello"]);
    let client = std::thread::spawn(|| run(line));
    let forks = || strace.calls().matches("clone3(").count();
    eventually("the stalls are over", || forks() >= max_forks || client.is_finished());
    let forks = forks();
    drop(strace);

    assert_eq!(client.join().unwrap().ok(), "ok hello");
    first_task.finish().ok();
    node::assert_clean();
    forks
}

#[test]
fn a_task_starts_when_init_runs_ahead_of_the_process_that_forked_it() {
    assert!(run_with_stalls(Task::new(Guest::Module), usize::MAX) >= FORKS);
}

#[test]
fn a_build_is_repeated_if_init_asks_for_its_hooks_early_and_they_run_once() {
    let (image, log) = (TempTree::with_guests(""), TempTree::new(""));
    let script = format!("echo ran >>{}", log.path("hook").display());
    let task = Task::new(Guest::Module).rootfs(image.root()).edit_spec(move |spec| {
        spec["hooks"]["createRuntime"] =
            json!([{ "path": "/bin/sh", "args": ["sh", "-c", script] }])
    });
    // Init has not reported to the shim yet, so one more fork must belong to a second build.
    assert!(run_with_stalls(task, FORKS + 1) > FORKS);
    assert_eq!(fs::read_to_string(log.path("hook")).unwrap(), "ran\n");
}

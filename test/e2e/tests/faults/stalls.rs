//! A busy node holds a process back right after it has forked init. Here strace does that.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, Tree, eventually, node, run};

use crate::strace::Strace;
use crate::{in_pod, shim_of, zygote_of};

/// The forks of a build: of its worker, of the process in between, and of init.
const FORKS: usize = 3;

/// Runs `task` in a pod of its own, where each process stalls after its first fork until `last`
/// forks have been seen. Returns how many were.
fn greet_with_stalls(task: Task, last: usize) -> usize {
    let pod = format!("pod-of-{}", task.id);
    let anchor = in_pod(Task::new(Guest::Module), &pod).start();
    let flags = ["-f", "-etrace=clone3", "-einject=clone3:delay_exit=3s:when=1"];
    let strace = Strace::attach(zygote_of(shim_of(anchor.pid())), &flags);

    let line = in_pod(task, &pod).command_line(&["say hello"]);
    let client = std::thread::spawn(|| run(line));
    let forks = || strace.calls().matches("clone3(").count();
    eventually("the stalls are over", || forks() >= last || client.is_finished());
    let forks = forks();
    drop(strace);

    assert_eq!(client.join().unwrap().ok(), "ok hello");
    anchor.finish().ok();
    node::assert_clean();
    forks
}

#[test]
fn a_task_starts_though_init_overtakes_the_process_that_forked_it() {
    assert!(greet_with_stalls(Task::new(Guest::Module), usize::MAX) >= FORKS);
}

#[test]
fn a_build_is_repeated_if_init_asks_for_its_hooks_early_and_they_run_once() {
    let (image, log) = (Tree::with_guests(""), Tree::new(""));
    let script = format!("echo ran >>{}", log.path("hook").display());
    let task = Task::new(Guest::Module).rootfs(image.root()).edit_spec(move |spec| {
        spec["hooks"]["createRuntime"] =
            json!([{ "path": "/bin/sh", "args": ["sh", "-c", script] }])
    });
    // Init has not reported in, so one more fork is that of a second build.
    assert!(greet_with_stalls(task, FORKS + 1) > FORKS);
    assert_eq!(fs::read_to_string(log.path("hook")).unwrap(), "ran\n");
}

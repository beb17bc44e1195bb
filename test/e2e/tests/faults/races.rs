//! Races between the creation of a task and other events.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Stdio;
use std::thread::spawn;

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, command, eventually, node, paths, run, run_ok};

use crate::strace::Strace;
use crate::{
    compiler_pid, delete_task_and_container, in_pod, kill_shim, shim_action, shim_of, zygote_of,
};

#[test]
fn a_task_starts_though_its_code_is_pruned_or_evicted_before_it_is_mapped() {
    let data = TempTree::new("");
    for name in ["first", "second"] {
        // The cache has room for only one of the two.
        let filler = name.repeat(120_000);
        let text = format!(
            r#"(module (memory 20) (data (i32.const 0) "{filler}") (func (export "_start")))"#
        );
        fs::write(data.path(&format!("{name}.wat")), text).unwrap();
    }
    let cache = TempTree::new("");
    let config = format!("[cache]\ndir = '{}'\nmax-size = '1MiB'", cache.path("code").display());
    let _node = node::configure(&[("config.toml", &config)]);
    let module =
        |name| Task::from_entrypoint(&format!("/data/{name}.wat")).mount(data.root(), "/data");
    let first_task = in_pod(Task::new(Guest::Native), "pruned").start();

    let prune = || drop(run_ok("wasmlsm cache prune --all"));
    let evict = || assert_eq!(module("second").run(&[]).ok(), "");
    // With a cold cache the task compiles its own entry. With a warm one it finds the entry.
    for (remove, is_warm) in [(&prune as &dyn Fn(), false), (&prune, true), (&evict, true)] {
        if is_warm {
            run_ok(&format!("wasmlsm cache warm {}", data.path("first.wat").display()));
        }
        let flags = ["-f", "-etrace=openat", "-Pcode", "-einject=openat:delay_enter=300s"];
        let strace = Strace::attach(zygote_of(shim_of(first_task.pid())), &flags);
        let line = in_pod(module("first"), "pruned").command_line(&[]);
        let client = spawn(|| run(line));
        eventually("init opens its code", || strace.calls().contains("\"code\""));
        let before = run_ok("wasmlsm cache ls");
        remove();
        assert_ne!(run_ok("wasmlsm cache ls"), before);
        drop(strace);
        client.join().unwrap().ok();
        assert_eq!(run_ok(&format!("find {} -name *.new", cache.root().display())), "");
    }
    first_task.finish().ok();
    node::assert_clean();
}

fn esbuild() -> Task {
    Task::from_entrypoint("/tool/esbuild.wasm").mount_read_only(paths::tool("esbuild"), "/tool")
}

/// Sends SIGSTOP to the compiler, so that the compile cannot finish by itself.
fn stop_compiler() {
    run_ok(&format!("kill -STOP {}", compiler_pid()));
}

fn has_shim(task: &Task) -> bool {
    run(["pgrep", "--full", &format!("^[^ ]*wasmlsm-v1 .*-id {} ", task.id)]).status == 0
}

#[test]
fn ctrl_c_cancels_a_compile_and_each_wait_for_one() {
    let _node = node::configure(&[("config.toml", "[compile]\nconcurrency = 1")]);
    let data = TempTree::new("");
    fs::write(data.path("app.wat"), r#"(module (func (export "_start")))"#).unwrap();
    let tasks =
        [esbuild(), esbuild(), Task::from_entrypoint("/data/app.wat").mount(data.root(), "/data")];
    run_ok("wasmlsm cache prune --all");
    // The first task compiles, the second waits for the same code, and the third waits for a free
    // compile slot.
    let clients = tasks.each_ref().map(|task| {
        let client = command(task.command_line(&[])).stderr(Stdio::null()).spawn().unwrap();
        let pid_file = format!(
            "/run/containerd/io.containerd.runtime.v2.task/default/{}/wasmlsm/init.pid",
            task.id
        );
        eventually("its container is built", || fs::exists(&pid_file).unwrap());
        stop_compiler();
        client
    });
    for (task, mut client) in tasks.iter().zip(clients).rev() {
        run_ok(&format!("kill -INT {}", client.id()));
        assert!(!client.wait().unwrap().success());
        eventually("its shim has ended", || !has_shim(task));
        delete_task_and_container(&task.id);
    }
    node::assert_clean();
    assert_eq!(node::cache_entries().len(), 0);
}

#[test]
fn the_end_of_a_task_ends_the_compile_for_its_exec() {
    // The task is deleted only afterwards, since containerd then drops the calls to its shim.
    let task = Task::new(Guest::Native).mount_read_only(paths::tool("esbuild"), "/tool");
    task.detach("", &["sleep 1000"]).ok();
    run_ok("wasmlsm cache prune --all");
    let line = format!("ctr task exec --exec-id tool {} /tool/esbuild.wasm", task.id);
    let exec = spawn(move || run(line.split(' ')));
    stop_compiler();
    run_ok(&format!("ctr task kill --signal KILL {}", task.id));
    exec.join().unwrap().assert_fails_with("its compile was cancelled");
    delete_task_and_container(&task.id);
    node::assert_clean();
}

/// The kubelet gives up on a slow Create and retries. The retry must find the compiled code.
#[test]
fn a_compile_continues_after_its_client_times_out() {
    let task = Task::new(Guest::Module);
    run_ok("wasmlsm cache prune --all");
    // The task cannot compile while the test holds the lock of the only compile slot.
    let _node = node::configure(&[("config.toml", "[compile]\nconcurrency = 1")]);
    fs::create_dir_all("/run/wasmlsm").unwrap();
    let slot = fs::File::create("/run/wasmlsm/wasmlsm-compile-0").unwrap();
    slot.lock().unwrap();
    let mut line = task.command_line(&[]);
    line.insert(1, "--timeout=8s".into());
    run(line).assert_fails_with("deadline exceeded");
    let disconnected = format!("msg=\"shim disconnected\" id={} ", task.id);
    eventually("containerd has given up", || {
        fs::read_to_string(node::LOG).unwrap().contains(&disconnected)
    });
    drop(slot);
    eventually("its shim has ended", || !has_shim(&task));
    assert_eq!(node::cache_entries().len(), 1);
    delete_task_and_container(&task.id);
    node::assert_clean();
}

/// strace pauses the worker just before it creates its state directory and any missing parents.
#[test]
fn a_worker_of_a_killed_shim_does_not_recreate_the_bundle() {
    let first_task = in_pod(Task::new(Guest::Native), "worker").start();
    let shim = shim_of(first_task.pid());
    let flags = ["-f", "-etrace=/^mkdir", "-einject=/^mkdir:delay_enter=300s"];
    let strace = Strace::attach(zygote_of(shim), &flags);
    let task = in_pod(Task::new(Guest::Native), "worker");
    let line = task.command_line(&[]);
    let client = spawn(|| run(line));
    eventually("the worker makes a directory", || strace.calls().contains("mkdir"));
    node::kill(shim);
    client.join().unwrap().assert_fails_with("failed to create shim task");
    drop(strace);
    let id = first_task.id.clone();
    first_task.wait();
    delete_task_and_container(&id);
    delete_task_and_container(&task.id);
    node::assert_clean();
}

#[test]
fn start_replaces_a_server_that_dies_without_answering() {
    let bundle = TempTree::new("log=");
    let socket = run_start(&bundle, "replaced");
    assert!(kill_shim("replaced"));
    node::assert_clean();

    // A dying server's listener can outlast its other descriptors: it accepts a connection and then
    // closes.
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::scope(|scope| {
        let start = scope.spawn(|| run_start(&bundle, "replaced"));
        let connection = listener.accept().unwrap();
        drop((listener, connection));
        assert_eq!(start.join().unwrap(), socket);
    });
    assert!(kill_shim("replaced"));
    node::assert_clean();
}

fn run_start(bundle: &TempTree, id: &str) -> String {
    shim_action(bundle, id, "start").ok().strip_prefix("unix://").unwrap().into()
}

#[test]
fn a_server_that_start_has_chosen_outlasts_the_last_task_of_its_pod() {
    let first_task = in_pod(Task::new(Guest::Native), "reserved").start();
    let shim = shim_of(first_task.pid());
    // This imitates containerd between `start` and Create, until a Create with that id arrives.
    let (task, bundle) = (in_pod(Task::new(Guest::Native), "reserved"), TempTree::new("log="));
    let spec = json!({ "annotations": { "io.kubernetes.cri.sandbox-id": "reserved" } });
    fs::write(bundle.path("config.json"), spec.to_string()).unwrap();
    run_start(&bundle, &task.id);
    first_task.finish().ok();

    let task = task.start();
    assert_eq!(shim_of(task.pid()), shim);
    task.finish().ok();
    node::assert_clean();
}

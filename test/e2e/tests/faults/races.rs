//! Something else happens while a task is being created.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Stdio;
use std::thread::spawn;

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, Tree, command, eventually, must, node, paths, run};

use crate::strace::Strace;
use crate::{compiler, forget, in_pod, kill_shim, shim_action, shim_of, zygote_of};

#[test]
fn a_task_starts_though_its_code_is_pruned_or_evicted_before_it_is_mapped() {
    let data = Tree::new("");
    for name in ["first", "second"] {
        // The cache has room for only one of the two.
        let filler = name.repeat(120_000);
        let text = format!(
            r#"(module (memory 20) (data (i32.const 0) "{filler}") (func (export "_start")))"#
        );
        fs::write(data.path(&format!("{name}.wat")), text).unwrap();
    }
    let cache = Tree::new("");
    let config = format!("[cache]\ndir = '{}'\nmax-size = '1MiB'", cache.path("code").display());
    let _node = node::configure(&[("config.toml", &config)]);
    let module = |name| Task::of(&format!("/data/{name}.wat")).mount(data.root(), "/data");
    let anchor = in_pod(Task::new(Guest::Native), "pruned").start();

    let prune = || drop(must("wasmlsm cache prune --all"));
    let evict = || assert_eq!(module("second").run(&[]).ok(), "");
    // The task finds no entry and compiles one, or finds the one that was warmed.
    for (remove, is_warm) in [(&prune as &dyn Fn(), false), (&prune, true), (&evict, true)] {
        if is_warm {
            must(&format!("wasmlsm cache warm {}", data.path("first.wat").display()));
        }
        let flags = ["-f", "-etrace=openat", "-Pcode", "-einject=openat:delay_enter=300s"];
        let strace = Strace::attach(zygote_of(shim_of(anchor.pid())), &flags);
        let line = in_pod(module("first"), "pruned").command_line(&[]);
        let client = spawn(|| run(line));
        eventually("init opens its code", || strace.calls().contains("\"code\""));
        let before = must("wasmlsm cache ls");
        remove();
        assert_ne!(must("wasmlsm cache ls"), before);
        drop(strace);
        client.join().unwrap().ok();
        assert_eq!(must(&format!("find {} -name *.new", cache.root().display())), "");
    }
    anchor.finish().ok();
    node::assert_clean();
}

fn esbuild() -> Task {
    Task::of("/tool/esbuild.wasm").mount_read_only(paths::tool("esbuild"), "/tool")
}

/// The compiler is stopped, so the compile cannot end by itself.
fn stop_compiler() {
    must(&format!("kill -STOP {}", compiler()));
}

fn has_shim(task: &Task) -> bool {
    run(["pgrep", "--full", &format!("^[^ ]*wasmlsm-v1 .*-id {} ", task.id)]).status == 0
}

#[test]
fn ctrl_c_ends_a_compile_and_each_wait_for_one() {
    let _node = node::configure(&[("config.toml", "[compile]\nconcurrency = 1")]);
    let data = Tree::new("");
    fs::write(data.path("app.wat"), r#"(module (func (export "_start")))"#).unwrap();
    let tasks = [esbuild(), esbuild(), Task::of("/data/app.wat").mount(data.root(), "/data")];
    must("wasmlsm cache prune --all");
    // The first compiles, the second waits for that code, and the third for a turn to compile.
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
        must(&format!("kill -INT {}", client.id()));
        assert!(!client.wait().unwrap().success());
        eventually("its shim has ended", || !has_shim(task));
        forget(&task.id);
    }
    node::assert_clean();
    assert_eq!(node::cache_entries().len(), 0);
}

#[test]
fn the_end_of_a_task_ends_the_compile_for_its_exec() {
    let task = Task::new(Guest::Native).mount_read_only(paths::tool("esbuild"), "/tool").start();
    must("wasmlsm cache prune --all");
    let exec = task.exec("", "/tool/esbuild.wasm");
    stop_compiler();
    task.finish().ok();
    exec.wait().fails("its compile was cancelled");
    node::assert_clean();
}

/// The kubelet gives up on a long Create and tries again, which must then find the code.
#[test]
fn a_compile_outlasts_a_client_whose_time_runs_out() {
    let task = Task::new(Guest::Module);
    must("wasmlsm cache prune --all");
    // The task cannot compile while this is locked.
    let _node = node::configure(&[("config.toml", "[compile]\nconcurrency = 1")]);
    fs::create_dir_all("/run/wasmlsm").unwrap();
    let slot = fs::File::create("/run/wasmlsm/wasmlsm-compile-0").unwrap();
    slot.lock().unwrap();
    let mut line = task.command_line(&[]);
    line.insert(1, "--timeout=8s".into());
    run(line).fails("deadline exceeded");
    let disconnected = format!("msg=\"shim disconnected\" id={} ", task.id);
    eventually("containerd has given up", || {
        fs::read_to_string(node::LOG).unwrap().contains(&disconnected)
    });
    drop(slot);
    eventually("its shim has ended", || !has_shim(&task));
    assert_eq!(node::cache_entries().len(), 1);
    forget(&task.id);
    node::assert_clean();
}

/// The worker is held back where it makes its state directory, with that directory's parents.
#[test]
fn a_worker_of_a_killed_shim_does_not_make_the_bundle_again() {
    let anchor = in_pod(Task::new(Guest::Native), "worker").start();
    let shim = shim_of(anchor.pid());
    let flags = ["-f", "-etrace=/^mkdir", "-einject=/^mkdir:delay_enter=300s"];
    let strace = Strace::attach(zygote_of(shim), &flags);
    let task = in_pod(Task::new(Guest::Native), "worker");
    let line = task.command_line(&[]);
    let client = spawn(|| run(line));
    eventually("the worker makes a directory", || strace.calls().contains("mkdir"));
    node::kill(shim);
    client.join().unwrap().fails("failed to create shim task");
    drop(strace);
    let id = anchor.id.clone();
    anchor.wait();
    forget(&id);
    forget(&task.id);
    node::assert_clean();
}

#[test]
fn start_replaces_a_server_that_dies_without_answering() {
    let bundle = Tree::new("log=");
    let socket = run_start(&bundle, "replaced");
    assert!(kill_shim("replaced"));
    node::assert_clean();

    // A listener that outlasts its server's other descriptors takes a connection, and then closes.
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

fn run_start(bundle: &Tree, id: &str) -> String {
    shim_action(bundle, id, "start").ok().strip_prefix("unix://").unwrap().into()
}

#[test]
fn a_server_that_start_has_chosen_outlasts_the_last_task_of_its_pod() {
    let anchor = in_pod(Task::new(Guest::Native), "reserved").start();
    let shim = shim_of(anchor.pid());
    // This is containerd between `start` and Create, for as long as no Create with that id comes.
    let (task, bundle) = (in_pod(Task::new(Guest::Native), "reserved"), Tree::new("log="));
    let spec = json!({ "annotations": { "io.kubernetes.cri.sandbox-id": "reserved" } });
    fs::write(bundle.path("config.json"), spec.to_string()).unwrap();
    run_start(&bundle, &task.id);
    anchor.finish().ok();

    let task = task.start();
    assert_eq!(shim_of(task.pid()), shim);
    task.finish().ok();
    node::assert_clean();
}

//! The shim, containerd or a client dies, and nothing may be left behind.

use std::fs::{self, File};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::thread::{sleep, spawn};
use std::time::Instant;

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, command, eventually, node, paths, records, run, run_ok};

use crate::strace::Strace;
use crate::{compiler_pid, delete_task_and_container, kill_shim, shim_action, shim_of};

#[test]
fn a_shim_killed_at_each_hook_of_create_start_and_delete_leaves_nothing() {
    for stage in
        ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    {
        let (image, data, markers) =
            (TempTree::with_guests(""), TempTree::new(""), TempTree::new(""));
        fs::copy(paths::tool("busybox/bin/busybox"), image.path("sh")).unwrap();
        let directory = markers.root().display().to_string();
        let task = Task::new(Guest::Module)
            .rootfs(image.root())
            .mount(markers.root(), &directory)
            .mount(data.root(), "/data");
        let task = task
            .with("fs-allow", &format!("/sh:read; {directory}:rw"))
            .with("fs-review", "/data")
            .edit_spec(move |spec| {
                let script =
                    format!(": >{directory}/reached; until [ -e {directory}/killed ]; do :; done");
                let shell = if stage == "startContainer" { "/sh" } else { "/bin/sh" };
                spec["hooks"][stage] = json!([{ "path": shell, "args": ["sh", "-c", script] }]);
            });
        let line =
            task.command_line(&[if stage == "poststop" { "say done" } else { "sleep 1000" }]);
        let client = spawn(|| run(line));
        eventually(stage, || markers.path("reached").exists());
        assert!(kill_shim(&task.id));
        markers.add("killed=1");
        let outcome = client.join().unwrap();
        assert!(
            outcome.status != 0 || (stage, &*outcome.stdout) == ("poststop", "ok done\n"),
            "{stage}: {outcome:?}"
        );
        delete_task_and_container(&task.id);
        node::assert_clean();
        assert!(!run_ok("wasmlsm reviews").contains(&task.id), "{stage}");
    }
}

#[test]
fn a_shim_killed_while_it_compiles_leaves_nothing() {
    for _ in 0..node::scaled(2, 100) {
        let task = Task::from_entrypoint("/tool/esbuild.wasm")
            .mount_read_only(paths::tool("esbuild"), "/tool");
        run_ok("wasmlsm cache prune --all");
        let line = task.command_line(&["--version"]);
        let client = spawn(|| run(line));
        // The compiler must inherit neither a worker's socket nor the shim's listener, which would
        // then outlive the shim.
        let compiler_pid = compiler_pid();
        eventually("the compiler has only stdio open", || {
            run_ok(&format!("ls /proc/{compiler_pid}/fd")) == "0\n1\n2"
        });
        assert!(kill_shim(&task.id));
        client.join().unwrap().assert_fails_with("failed to create shim task");
        node::assert_clean();
    }
    assert_eq!(Task::new(Guest::Module).run(&["say hi"]).ok(), "ok hi");
}

#[test]
fn a_shim_killed_at_any_moment_leaves_nothing() {
    Task::new(Guest::Module).run(&["say warm"]).ok();
    let start_time = Instant::now();
    Task::new(Guest::Module).run(&["say timed"]).ok();
    let (run_duration, steps) =
        (start_time.elapsed(), u32::try_from(node::scaled(25, 400)).unwrap());
    let mut kills = 0;
    for step in 0..steps {
        let task = Task::new(Guest::Module);
        let line = task.command_line(&["say done", "exit 7"]);
        let client = spawn(|| run(line));
        sleep(run_duration * step / steps);
        kills += u32::from(kill_shim(&task.id));
        let outcome = client.join().unwrap();
        assert!([1, 137, 255].contains(&outcome.status) || outcome.status == 7, "{outcome:?}");
        delete_task_and_container(&task.id);
        node::assert_clean();
    }
    assert!(kills > 0);
}

/// containerd does not run `delete` for a shim that it never connected to.
#[test]
fn a_shim_killed_before_containerd_has_reached_it_leaves_no_socket() {
    node::ensure_ready();
    let start = |id: &str| {
        let bundle = TempTree::new("log=");
        let started = shim_action(&bundle, id, "start");
        (PathBuf::from(started.ok().strip_prefix("unix://").unwrap()), bundle)
    };
    let (socket, _bundle) = start("unreached");
    assert!(socket.exists() && kill_shim("unreached"));
    node::assert_clean();

    // After the first connection, the socket watchdog exits and leaves the socket in place.
    let (socket, _bundle) = start("reached");
    let watchdog_count =
        || run(["pgrep", "--count", "--full", "^[^ ]*wasmlsm-v1 .* start$"]).stdout;
    assert_eq!(watchdog_count(), "1\n");
    UnixStream::connect(&socket).unwrap();
    eventually("the socket watchdog has exited", || watchdog_count() == "0\n");
    assert!(kill_shim("reached"));
    fs::remove_file(socket).unwrap();
    node::assert_clean();
}

/// containerd runs `delete` as soon as Shutdown returns, and `delete` does not remove the socket of
/// a server that is still alive.
#[test]
fn a_shim_killed_after_it_has_answered_shutdown_leaves_no_socket() {
    let task = Task::new(Guest::Module);
    let id = task.id.clone();
    let session = task.start();
    // Without `-f`, strace delays only the main thread.
    let flags = ["-einject=/^unlink|^exit_group:delay_enter=60s"];
    let strace = Strace::attach(shim_of(session.pid()), &flags);
    session.finish().ok();
    assert!(kill_shim(&id));
    drop(strace);
    node::assert_clean();
}

#[test]
fn delete_removes_the_socket_of_a_dying_server_and_leaves_that_of_a_live_one() {
    node::ensure_ready();
    let bundle = TempTree::new("log=");
    let socket = bundle.path("socket");
    fs::write(bundle.path("address"), format!("unix://{}", socket.display())).unwrap();
    let listener = UnixListener::bind(&socket).unwrap();
    assert_eq!(shim_action(&bundle, "x", "delete").status, 0);
    assert!(socket.exists());
    drop(listener.accept().unwrap());

    // The listener closes only after `delete` has connected, as can happen with a dying server.
    std::thread::scope(|scope| {
        let delete = scope.spawn(|| shim_action(&bundle, "x", "delete"));
        let connection = listener.accept().unwrap();
        drop((listener, connection));
        assert_eq!(delete.join().unwrap().status, 0);
    });
    assert!(!socket.exists());
}

#[test]
fn tasks_keep_their_rules_status_and_records_across_a_restart_of_containerd() {
    let data = TempTree::new("a=1 b=2");
    let [staying, ending] = [(); 2].map(|()| {
        Task::new(Guest::Module).mount(data.root(), "/data").with("fs-allow", "/data/a:R")
    });
    staying.detach("--null-io", &["sleep 1000"]).ok();
    ending.detach("--null-io", &["sleep 1", "read /data/b"]).ok();
    node::stop_containerd();
    records::wait_for(&ending.id, json!({ "path": "/data/b" }));
    eventually("one of the two guests has exited", || {
        run(["pgrep", "-cx", "wasmlsm-guest"]).stdout == "1\n"
    });
    node::start_containerd();

    let exec = format!("ctr task exec --exec-id later {} /probe.wasm", staying.id);
    assert_eq!(run(exec.split(' ').chain(["read /data/a", "read /data/b"])).ok(), "ok 1\nEACCES");
    run_ok(&format!("ctr task kill {}", staying.id));
    eventually("the task has exited", || run_ok("ctr task list").contains("STOPPED"));
    run(["ctr", "task", "delete", &staying.id]).assert_stderr_has("exit code 143");
    // With any runtime, a restarted containerd deletes a task whose process has exited.
    [staying, ending].iter().for_each(|task| delete_task_and_container(&task.id));
    node::assert_clean();
}

#[test]
fn a_kill_that_races_the_start_ends_the_task() {
    for _ in 0..node::scaled(10, 300) {
        let task = Task::new(Guest::Module);
        let line = task.command_line(&["spin"]);
        let client = spawn(|| run(line));
        while !client.is_finished() {
            run(["ctr", "task", "kill", "-s", "KILL", &task.id]);
        }
        let outcome = client.join().unwrap();
        assert!(
            outcome.status == 137 || outcome.status == 1 && outcome.stderr.contains("ctr: "),
            "{outcome:?}"
        );
        delete_task_and_container(&task.id);
    }
    node::assert_clean();
}

#[test]
fn a_reader_of_the_output_or_the_log_that_exits_causes_no_hang() {
    let data = TempTree::new("");
    fs::write(data.path("logger"), "#!/bin/sh\nexec 5>&-\nhead -c 1 <&3 >/dev/null\n").unwrap();
    run_ok(&format!("chmod +x {}", data.path("logger").display()));
    let task = Task::new(Guest::Module)
        .flags(&format!("--log-uri binary://{}", data.path("logger").display()));
    let long = format!("say {}", "x".repeat(4000));
    assert_eq!(task.run(&[&[&*long; 100][..], &["list /", "exit 5"]].concat()).status, 5);
    assert_eq!(run(["bash", "-o", "pipefail", "-c", "wasmlsm audit | true"]).ok(), "");

    // A client that dies leaves a FIFO that nobody reads, which blocks the guest as under runc.
    let task = Task::new(Guest::Module);
    let mut client = command(task.command_line(&["flood"]))
        .stdout(Stdio::piped())
        .stderr(File::create("/dev/null").unwrap())
        .spawn()
        .unwrap();
    std::io::Read::read_exact(&mut client.stdout.take().unwrap(), &mut [0; 1 << 17]).unwrap();
    run(["pkill", "-KILL", "--parent", &client.id().to_string()]);
    client.wait().unwrap();
    run_ok(&format!("ctr task kill {}", task.id));
    eventually("the task has exited", || run_ok("ctr task list").contains("STOPPED"));
    run(["ctr", "task", "delete", &task.id]).assert_stderr_has("exit code 143");
    delete_task_and_container(&task.id);
    node::assert_clean();
}

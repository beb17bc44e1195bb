//! Processes that are started in a running task with `ctr task exec`.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::image;
use wasmlsm_e2e::{Guest, Session, Task, TempTree, eventually, node, run, run_ok};

/// Returns the host pid of the task's only exec'd process.
fn pid_of_exec(task: &Session) -> String {
    let listed = run_ok(&format!("ctr task ps {}", task.id));
    listed
        .lines()
        .find(|row| row.contains("exec"))
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .into()
}

#[test]
fn an_execd_process_has_the_tasks_rules_for_every_kind_of_guest() {
    let data = TempTree::new("a=1 b=2");
    for first in [Guest::Module, Guest::Native] {
        let task = Task::new(first)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data/a:R; /probe:read")
            .start();
        for second in Guest::ALL {
            let mut execd = task.exec("--cwd /data", second.path());
            execd.expect("read a -> ok 1 \n read b -> denied \n write a x -> denied");
            if second != Guest::Module {
                execd.expect("connect tcp 127.0.0.1:1 -> EACCES");
            }
            execd.send("exit 1");
            assert_eq!(execd.wait().status, 1);
        }
    }
    node::assert_clean();
}

#[test]
fn an_execd_process_has_the_tasks_seccomp_profile_namespaces_and_cgroups() {
    node::ensure_ready();
    let image = TempTree::with_guests("proc/ sys/ dev/ run/");
    run_ok(&format!("chown -R 100000:100000 {}", image.root().display()));
    // A user namespace may mount `/proc` only if a fully visible procfs exists, and the node's has
    // mounts on top of it.
    fs::create_dir_all("/run/whole-proc").unwrap();
    run_ok("mount -t proc none /run/whole-proc");
    // The container's root user must be able to traverse the path to the bundle.
    run_ok("chmod 711 /run/containerd /run/containerd/io.containerd.runtime.v2.task");
    let task = Task::new(Guest::Native)
        .rootfs(image.root())
        .flags("--seccomp")
        .with("bpf", if node::has_bpf() { "required" } else { "off" });
    let mut task = task
        .edit_spec(|spec| {
            let range = json!([{ "containerID": 0, "hostID": 100_000, "size": 65536 }]);
            (spec["linux"]["uidMappings"], spec["linux"]["gidMappings"]) = (range.clone(), range);
            spec["linux"]["namespaces"]
                .as_array_mut()
                .unwrap()
                .extend([json!({ "type": "user" }), json!({ "type": "cgroup" })]);
        })
        .start();
    run_ok("umount /run/whole-proc");
    let mut execd = task.exec("", "/probe");
    let capabilities = task.value("capabilities");
    execd.expect(&format!("keyctl -> EPERM \n capabilities -> ok {capabilities} \n descriptors -> ok 3 \n rulesets -> ok 1"));
    let pids = [task.pid().to_string(), pid_of_exec(&task)];
    assert!(node::status_of(&pids[1], "Uid").starts_with("100000"));
    for namespace in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let [init, execd] = pids
            .each_ref()
            .map(|pid| fs::read_link(format!("/proc/{pid}/ns/{namespace}")).unwrap());
        assert_eq!(init, execd);
        assert_ne!(init, fs::read_link(format!("/proc/self/ns/{namespace}")).unwrap());
    }
    let [init, other] =
        pids.each_ref().map(|pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap());
    assert_eq!(init, other);
    execd.finish().ok();
    task.exec("--user 7:8", "/probe.wasm").expect("say wasm -> ok");
}

#[test]
fn invalid_execs_are_refused_and_the_task_keeps_running() {
    let mut task = Task::new(Guest::Module).start();
    task.exec("", "/probe").wait().assert_fails_with("add `fs-allow=/probe:");
    task.exec("", "/absent")
        .wait()
        .assert_fails_with("the container has no such file")
        .assert_stderr_has("no such file or directory");
    task.exec("", "absent").wait().assert_fails_with("executable file not found");
    task.exec("--cwd /absent", "/probe.wasm")
        .wait()
        .assert_fails_with("cannot enter the working directory /absent");
    task.expect("say alive -> ok");
}

fn import(archive: &str) {
    node::ensure_ready();
    run_ok(&format!("ctr image import --all-platforms {archive}"));
}

fn layer_task(command: &str, image: &str) -> Task {
    Task::from_entrypoint(command).image(image).flags("--platform wasip1/wasm")
}

#[test]
fn an_exec_runs_the_wasm_layer_only_by_the_name_that_init_or_the_image_gives_it() {
    let name = "test.example/named:1";
    import(&image::probe_layer(name));
    let task = layer_task("app.wasm", name).start();
    for command in ["app.wasm", "/app.wasm", "/probe.wasm", "./probe.wasm#_start"] {
        let line = format!("ctr task exec --exec-id layer {} {command}", task.id);
        assert_eq!(run(line.split(' ').chain(["say again"])).ok(), "ok again");
    }
    task.exec("", "/bin/sh").wait().assert_fails_with("stat /bin/sh: no such file or directory");
    task.exec("", "cat").wait().assert_fails_with("executable file not found in $PATH");
}

#[test]
fn a_container_keeps_its_wasm_layer_when_the_images_tag_is_moved_or_removed() {
    let name = "test.example/moving:1";
    import(&image::probe_layer(name));
    let task = layer_task("/probe.wasm", name);
    task.detach("--null-io", &["sleep 1000"]).ok();
    let exec = format!("ctr task exec --exec-id more {} /probe.wasm", task.id);
    let exec = || assert_eq!(run(exec.split(' ').chain(["say old"])).ok(), "ok old");
    let restart = || {
        run_ok(&format!("ctr task delete --force {}", task.id));
        run_ok(&format!("ctr task start --detach --null-io {}", task.id));
    };

    import(&image::replacement_layer(name));
    assert_eq!(layer_task("/probe.wasm", name).run(&[]).status, 42);
    exec();
    restart();
    exec();
    // After this, only the container keeps containerd's garbage collector from removing the layer.
    run_ok(&format!("ctr image remove --sync {name}"));
    run_ok("wasmlsm cache prune --all");
    restart();
    exec();
    run_ok(&format!("ctr task delete --force {}", task.id));
    run_ok(&format!("ctr container delete {}", task.id));
}

#[test]
fn a_container_whose_images_tag_moved_before_its_first_start_is_refused() {
    let name = "test.example/unstarted:1";
    let start_after = |archive: &dyn Fn() -> String| {
        import(&image::probe_layer(name));
        // `ctr container create` has no platform flag, so a failed run is used to get a container
        // that has never started. The run must fail before the shim has looked at the image.
        let task = layer_task("/probe.wasm", name);
        let broken = node::configure(&[("config.toml", "version = [")]);
        task.detach("--null-io", &["say old"]).assert_fails_with("configuration is broken");
        drop(broken);
        import(&archive());
        let outcome = run(["ctr", "task", "start", &task.id]);
        run_ok(&format!("ctr container delete {}", task.id));
        outcome
    };
    assert_eq!(start_after(&|| image::probe_layer(name)).ok(), "ok old");
    start_after(&|| image::replacement_layer(name)).assert_fails_with("create the container again");
}

#[test]
fn an_execd_process_can_be_signalled_and_ends_with_init() {
    let task = Task::new(Guest::Module).start();
    let mut execd = task.exec("", "/probe.wasm");
    execd.expect("say ready -> ok");
    run_ok(&format!("ctr task kill --exec-id exec-probe.wasm {}", task.id));
    assert_eq!(execd.wait().status, 143);

    let mut execd = task.exec("", "/component.wasm");
    execd.expect("say ready -> ok");
    let pid = pid_of_exec(&task);
    task.finish().ok();
    eventually("the process has exited", || !fs::exists(format!("/proc/{pid}")).unwrap());
    execd.wait();
    node::assert_clean();
}

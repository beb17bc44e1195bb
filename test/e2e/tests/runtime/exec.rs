//! A further process in a task.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::image;
use wasmlsm_e2e::{Guest, Session, Task, Tree, eventually, must, node, run};

/// The pid, on the node, of the task's one exec'd process.
fn pid_of_exec(task: &Session) -> String {
    let listed = must(&format!("ctr task ps {}", task.id));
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
fn an_execd_process_has_the_tasks_rules_whatever_either_runs() {
    let data = Tree::new("a=1 b=2");
    for first in [Guest::Module, Guest::Native] {
        let task = Task::new(first)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data/a:R; /probe:read")
            .start();
        for second in Guest::ALL {
            let mut joined = task.exec("--cwd /data", second.path());
            joined.expect("read a -> ok 1 \n read b -> denied \n write a x -> denied");
            if second != Guest::Module {
                joined.expect("connect tcp 127.0.0.1:1 -> EACCES");
            }
            joined.tell("exit 1");
            assert_eq!(joined.wait().status, 1);
        }
    }
    node::assert_clean();
}

#[test]
fn an_execd_process_has_the_tasks_seccomp_profile_namespaces_and_cgroups() {
    node::ready();
    let image = Tree::with_guests("proc/ sys/ dev/ run/");
    must(&format!("chown -R 100000:100000 {}", image.root().display()));
    // A user namespace may mount a /proc only if one is in plain view, and the node's is not.
    fs::create_dir_all("/run/whole-proc").unwrap();
    must("mount -t proc none /run/whole-proc");
    // The container's root must be able to get to the bundle.
    must("chmod 711 /run/containerd /run/containerd/io.containerd.runtime.v2.task");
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
    must("umount /run/whole-proc");
    let mut joined = task.exec("", "/probe");
    let capabilities = task.value("capabilities");
    joined.expect(&format!("keyctl -> EPERM \n capabilities -> ok {capabilities} \n descriptors -> ok 3 \n rulesets -> ok 1"));
    let pids = [task.pid().to_string(), pid_of_exec(&task)];
    assert!(node::status_of(&pids[1], "Uid").starts_with("100000"));
    for namespace in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let [init, joined] = pids
            .each_ref()
            .map(|pid| fs::read_link(format!("/proc/{pid}/ns/{namespace}")).unwrap());
        assert_eq!(init, joined);
        assert_ne!(init, fs::read_link(format!("/proc/self/ns/{namespace}")).unwrap());
    }
    let [init, other] =
        pids.each_ref().map(|pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap());
    assert_eq!(init, other);
    joined.finish().ok();
    task.exec("--user 7:8", "/probe.wasm").expect("say wasm -> ok");
}

#[test]
fn what_cannot_be_execd_is_refused_and_the_task_goes_on() {
    let mut task = Task::new(Guest::Module).start();
    task.exec("", "/probe").wait().fails("add `fs-allow=/probe:");
    task.exec("", "/absent")
        .wait()
        .fails("the container has no such file")
        .says("no such file or directory");
    task.exec("", "absent").wait().fails("executable file not found");
    task.exec("--cwd /absent", "/probe.wasm")
        .wait()
        .fails("cannot enter the working directory /absent");
    task.expect("say alive -> ok");
}

fn import(archive: &str) {
    node::ready();
    must(&format!("ctr image import --all-platforms {archive}"));
}

fn of_layer(command: &str, image: &str) -> Task {
    Task::of(command).image(image).flags("--platform wasip1/wasm")
}

#[test]
fn an_exec_runs_the_wasm_layer_only_by_the_name_that_init_or_the_image_gives_it() {
    let name = "test.example/named:1";
    import(&image::probe_layer(name));
    let task = of_layer("app.wasm", name).start();
    for command in ["app.wasm", "/app.wasm", "/probe.wasm", "./probe.wasm#_start"] {
        let line = format!("ctr task exec --exec-id layer {} {command}", task.id);
        assert_eq!(run(line.split(' ').chain(["say again"])).ok(), "ok again");
    }
    task.exec("", "/bin/sh").wait().fails("stat /bin/sh: no such file or directory");
    task.exec("", "cat").wait().fails("executable file not found in $PATH");
}

#[test]
fn a_container_keeps_its_wasm_layer_when_the_images_name_is_moved_or_removed() {
    let name = "test.example/moving:1";
    import(&image::probe_layer(name));
    let task = of_layer("/probe.wasm", name);
    task.detach("--null-io", &["sleep 1000"]).ok();
    let exec = format!("ctr task exec --exec-id more {} /probe.wasm", task.id);
    let exec = || assert_eq!(run(exec.split(' ').chain(["say old"])).ok(), "ok old");
    let restart = || {
        must(&format!("ctr task delete --force {}", task.id));
        must(&format!("ctr task start --detach --null-io {}", task.id));
    };

    import(&image::replacement_layer(name));
    assert_eq!(of_layer("/probe.wasm", name).run(&[]).status, 42);
    exec();
    restart();
    exec();
    // Now only the container keeps the layer from containerd's garbage collector.
    must(&format!("ctr image remove --sync {name}"));
    must("wasmlsm cache prune --all");
    restart();
    exec();
    must(&format!("ctr task delete --force {}", task.id));
    must(&format!("ctr container delete {}", task.id));
}

#[test]
fn a_container_whose_images_name_moved_before_its_first_start_is_refused() {
    let name = "test.example/unstarted:1";
    let start_after = |archive: &dyn Fn() -> String| {
        import(&image::probe_layer(name));
        // `ctr container create` takes no platform. This leaves a container that has never started.
        let task = of_layer("/probe.wasm", name);
        task.detach("--log-uri binary:///absent", &["say old"]).fails("cannot start the logger");
        import(&archive());
        let outcome = run(["ctr", "task", "start", &task.id]);
        must(&format!("ctr container delete {}", task.id));
        outcome
    };
    assert_eq!(start_after(&|| image::probe_layer(name)).ok(), "ok old");
    start_after(&|| image::replacement_layer(name)).fails("create the container again");
}

#[test]
fn an_execd_process_can_be_signalled_and_ends_with_init() {
    let task = Task::new(Guest::Module).start();
    let mut joined = task.exec("", "/probe.wasm");
    joined.expect("say ready -> ok");
    must(&format!("ctr task kill --exec-id exec-probe.wasm {}", task.id));
    assert_eq!(joined.wait().status, 143);

    let mut joined = task.exec("", "/component.wasm");
    joined.expect("say ready -> ok");
    let pid = pid_of_exec(&task);
    task.finish().ok();
    eventually("it has ended", || !fs::exists(format!("/proc/{pid}")).unwrap());
    joined.wait();
    node::assert_clean();
}

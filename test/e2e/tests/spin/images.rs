//! What a component gets from its image, and the ways in which ctr can start that image.

use std::fs;

use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{RUNTIME, Server, Task, TempTree, eventually, node, paths, run, run_ok};

use crate::probe;

/// Two components with files. The probe ignores a leading `+`, so that selects the second one.
pub fn two_components(name: &str) -> SpinApp {
    let large = |line: &str| format!("{line}\n{}", "x".repeat(1000));
    let first = probe("first").route("/...").env("OWN", "1").file("empty", "");
    let first = first.file("small", "inlined").file("a/b/large", large("of-first"));
    let second = probe("second").route("/+read+/...").route("/+env+OWN").route("/+env+ONLY");
    let second = second.env("OWN", "2").env("ONLY", "2").file("large", large("of-second"));
    SpinApp::new(name).component(first).component(second)
}

/// Asserts what the components of [`two_components`] see. `get` returns the body for a path.
pub fn check_two_components(get: impl Fn(&str) -> String) {
    for (path, expected) in [
        ("read+/small", "ok inlined"),
        ("read+small", "ok inlined"),
        ("read+/empty", "ok"),
        ("read+/a/b/large", "ok of-first"),
        ("list+/", "ok 3"),
        ("+read+/large", "ok of-second"),
        ("read+/large", "ENOENT"),
        ("+read+/small", "ENOENT"),
        ("read+/.spin/second/large", "ENOENT"),
        ("env+OWN", "ok 1"),
        ("+env+OWN", "ok 2"),
        ("env+ONLY", "ENOENT"),
        ("env+OF_TASK", "ENOENT"),
    ] {
        assert_eq!(get(path), expected, "{path}");
    }
    for path in ["read+/../second/large", "replace+/small+x", "create+/new+x", "unlink+/small"] {
        assert!(["EACCES", "EPERM", "ENOENT"].contains(&&*get(path)), "{path}");
    }
    assert_eq!(get("read+/small"), "ok inlined");
}

#[test]
fn each_component_sees_its_own_files_and_environment_and_nothing_else() {
    let single = two_components("single").build();
    let bundled = two_components("bundled").bundled().build();
    // A user namespace may mount `/proc` only if the node has one with no other mounts on top of it.
    node::require_test_node();
    run_ok("mount --mkdir -t proc none /run/whole-proc");
    let user_namespace = "--uidmap 0:100000:65536 --gidmap 0:100000:65536 --remap-labels";
    for (image, flags) in [(&single, ""), (&bundled, "--read-only"), (&bundled, user_namespace)] {
        let server = Server::start(&image.task().flags("--env OF_TASK=1").flags(flags), 80);
        check_two_components(|path| server.body(path));
        server.stop().ok();
    }
    node::assert_clean();
}

#[test]
fn a_volume_is_visible_only_with_a_rule_and_no_rule_shows_another_components_files() {
    let (image, data) = (two_components("volumes").build(), TempTree::new("file=text"));
    for (rules, expected) in [("/etc:ro", "ENOENT"), ("/:*", "ok text")] {
        let task = image.task().mount(data.root(), "/data").mount(data.path("file"), "/etc/file");
        let server = Server::start(&task.with("fs-allow", rules), 80);
        assert_eq!(server.body("read+/data/file"), expected);
        check_two_components(|path| server.body(path));
    }
    let among_files = image.task().mount(data.root(), "/.spin/first/a");
    among_files.assert_refused("a volume is mounted over or among them");
}

#[test]
fn a_pulled_image_runs_with_any_command_or_none_and_again_after_it_has_stopped() {
    node::ensure_ready();
    let name = two_components("pulled").build().push();
    run_ok(&format!("ctr image pull {name}"));
    let server = Server::start(&Task::from_entrypoint("placeholder").image(&name), 80);
    assert_eq!(server.body("read+/a/b/large"), "ok of-first");
    server.stop().ok();

    run_ok(&format!("ctr container create --runtime {RUNTIME} {name} task-again"));
    for _ in 0..2 {
        run_ok("ctr task start --detach --null-io task-again");
        let tasks = run_ok("ctr task list");
        let row = tasks.lines().find(|row| row.starts_with("task-again ")).unwrap();
        let pid = row.split_whitespace().nth(1).unwrap();
        let curl = format!("nsenter --net --target {pid} curl -sS http://127.0.0.1/read+/small");
        assert_eq!(run_ok(&curl), "ok inlined");
        run("ctr task exec --exec-id again task-again missing".split(' '))
            .assert_fails_with("executable file not found");
        run_ok("ctr task delete --force task-again");
    }
    run_ok("ctr container delete task-again");
    node::assert_clean();
}

#[test]
fn an_address_other_than_port_80_of_the_tasks_own_network_needs_a_rule() {
    let image = SpinApp::new("address").component(probe("app").route("/...")).build();
    let task = || image.task().flags("--env SPIN_HTTP_LISTEN_ADDR=127.0.0.1:3000");
    task().assert_refused("add `net-allow=bind tcp 127.0.0.1:3000`");
    image.task().flags("--net-host").assert_refused("of the node's network needs a rule");
    let server = Server::start(&task().with("net-allow", "bind tcp 127.0.0.1:3000"), 3000);
    assert_eq!(server.body("say+hello"), "ok hello");
}

#[test]
fn an_application_with_the_most_components_starts() {
    let component = |number| probe(&format!("c{number}")).route(&format!("/say+{number}"));
    let image = (0..128).map(component).fold(SpinApp::new("largest"), SpinApp::component).build();
    let server = Server::start(&image.task(), 80);
    assert_eq!(["say+0", "say+127"].map(|path| server.body(path)), ["ok 0", "ok 127"]);
}

#[test]
fn components_compile_at_the_same_time_and_only_once() {
    // A custom section gives each copy of the probe a digest of its own.
    let wasm = fs::read(paths::guests().join("server.wasm")).unwrap();
    let copies = TempTree::new("");
    let copy = |id: &str, mark: u8| {
        fs::write(copies.path(id), [&wasm[..], &[0, 2, 1, mark]].concat()).unwrap();
        SpinComponent::new(id, &copies.path(id)).route(&format!("/say+{id}"))
    };
    let components = [copy("a", b'1'), copy("b", b'2'), copy("same-as-a", b'1')];
    let image = components.into_iter().fold(SpinApp::new("parallel"), SpinApp::component).build();
    let (task, before) = (image.task(), node::cache_entries());

    // While the node's two compiler slots are taken, each compile that has begun stays visible.
    fs::create_dir_all("/run/wasmlsm").unwrap();
    let slots = [0, 1].map(|slot| fs::File::create(format!("/run/wasmlsm/wasmlsm-compile-{slot}")));
    let slots = slots.map(|slot| slot.inspect(|slot| slot.lock().unwrap()).unwrap());
    let releaser = std::thread::spawn(move || {
        eventually("two compiles have begun", || {
            run(["find", node::CACHE, "-name", "*.new"]).stdout.lines().count() == 2
        });
        drop(slots);
    });
    let server = Server::start(&task, 80);
    releaser.join().unwrap();
    assert_eq!(["say+a", "say+b"].map(|path| server.body(path)), ["ok a", "ok b"]);
    server.stop().ok();
    let after = node::cache_entries();
    assert_eq!(after.difference(&before).count(), 2);

    assert_eq!(Server::start(&image.task(), 80).body("say+same-as-a"), "ok same-as-a");
    assert_eq!(node::cache_entries(), after);
}

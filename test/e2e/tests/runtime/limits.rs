//! A guest's stack, the node's bounds, and tasks under an address-space limit.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::node::{self, configure};
use wasmlsm_e2e::{Guest, Server, Task, TempTree, paths, run, run_ok};

/// Functions that recurse 100,000 calls deep, which takes between 1 and 8 MiB of stack.
const RECURSING: &str = r#"
    (func $deep (param i32) (if (local.get 0) (then (call $deep (i32.sub (local.get 0) (i32.const 1))))))
    (func (export "_start") (call $deep (i32.const 100000)))"#;

fn with_address_space(task: Task, image: &TempTree, bytes: u64) -> Task {
    task.rootfs(image.root()).edit_spec(move |spec| {
        spec["process"]["rlimits"] = json!([{ "type": "RLIMIT_AS", "soft": bytes, "hard": bytes }]);
    })
}

#[test]
fn wasm_stack_lets_a_guest_recurse_deeper_up_to_the_nodes_bound_with_the_same_code() {
    let _node = configure(&[("config.toml", "[limits]\nwasm-stack = '8Mi'")]);
    let data = TempTree::new("");
    let module = data.path("deep.wat");
    fs::write(&module, format!("(module {RECURSING})")).unwrap();
    let task = || Task::from_entrypoint("/data/deep.wat").mount(data.root(), "/data");
    assert_eq!(task().run(&[]).assert_stderr_has("raise `wasm-stack`").status, 134);
    let cache = node::cache_entries();
    task().with("wasm-stack", "8Mi").run(&[]).ok();
    assert_eq!(node::cache_entries(), cache);
    task().with("wasm-stack", "9Mi").assert_refused("this node allows at most 8Mi");

    let standalone = |size| run(["wasmlsm", "run", module.to_str().unwrap(), "--wasm-stack", size]);
    assert_eq!(["1Mi", "8Mi"].map(|size| standalone(size).status), [134, 0]);
    standalone("8").assert_fails_with("--wasm-stack");
}

#[test]
fn wasm_stack_applies_to_the_instances_of_a_server() {
    // The handler sets no response, so it gets a 500 either way, and the log tells why.
    let handler = format!(
        r#"(component
        (import "wasi:http/types@0.2.0" (instance $types
            (export "incoming-request" (type (sub resource)))
            (export "response-outparam" (type (sub resource)))))
        (alias export $types "incoming-request" (type $request))
        (alias export $types "response-outparam" (type $response))
        (core module $main {RECURSING} (func (export "handle") (param i32 i32) (call 1) unreachable))
        (core instance $main (instantiate $main))
        (func $handle (param "request" (own $request)) (param "response-out" (own $response))
            (canon lift (core func $main "handle")))
        (instance $handler (export "handle" (func $handle)))
        (export "wasi:http/incoming-handler@0.2.0" (instance $handler)))"#
    );
    let data = TempTree::new("");
    fs::write(data.path("deep.wat"), handler).unwrap();
    for (size, cause) in [("1Mi", "raise `wasm-stack`"), ("8Mi", "`unreachable`")] {
        let task = Task::from_entrypoint("/data/deep.wat").mount(data.root(), "/data");
        let server = Server::start(&task.with("wasm-stack", size), 8080);
        assert_eq!(server.get("any"), "|500|1.1");
        server.stop().assert_stderr_has(cause);
    }
}

#[test]
fn http_listen_needs_no_rule_but_cannot_get_round_the_ceiling_in_any_mode() {
    let ceiling = "{allow: {net: ['bind tcp *:9090']}, deny: {net: ['bind tcp 127.0.0.2:*']}}";
    let _node = configure(&[("config.toml", "ceiling = 'top'"), ("policies/top.yaml", ceiling)]);
    for mode in ["enforce", "audit"] {
        let task = |address| {
            Task::from_entrypoint("/server.wasm").with("mode", mode).with("http-listen", address)
        };
        let server = Server::start(&task("127.0.0.1:9090"), 9090);
        assert_eq!(server.body("count"), "ok 1");
        server.stop();
        task("127.0.0.1:9091").assert_refused("above this node's ceiling `top`");
        task("*:9090").assert_refused("`net-deny=bind tcp 127.0.0.2:*` forbids listening");
    }
}

#[test]
fn a_command_starts_under_an_address_space_limit_and_can_use_much_of_it() {
    let image = TempTree::with_guests("");
    for guest in Guest::WASM {
        let mut probe = with_address_space(Task::new(guest), &image, 1 << 30).start();
        probe.expect("eat 300 -> ok \n eat 1000 -> Out of memory \n say alive -> ok");
        let mut joined = probe.exec("", guest.path());
        joined.expect("say joined -> ok");
        joined.finish().ok();
        probe.finish().ok();
        // A task without the limit does not get the code that was compiled for it.
        Task::new(guest).rootfs(image.root()).run(&["exit 0"]).ok();
    }
    with_address_space(Task::new(Guest::Module).with("wasm-stack", "1Gi"), &image, 1 << 30)
        .assert_refused("raise RLIMIT_AS");
    assert!(!run_ok("wasmlsm cache ls").contains("another version"));
    let module = image.path("probe.wasm");
    let line = format!("prlimit --as={} wasmlsm run {} -- eat+100", 1 << 30, module.display());
    assert_eq!(run(line.split(' ').map(|word| word.replace('+', " "))).ok(), "ok");
    node::assert_clean();
}

#[test]
fn an_access_out_of_bounds_traps_under_an_address_space_limit() {
    let image = TempTree::new("");
    let load = |name: &str, address: u32| {
        format!(r#"(func (export "{name}") (drop (i32.load (i32.const {address}))))"#)
    };
    let functions = [("last", 65_532), ("next", 65_533), ("far", 1 << 31)];
    let text: String = functions.iter().map(|(name, address)| load(name, *address)).collect();
    fs::write(image.path("app.wat"), format!("(module (memory 1) {text})")).unwrap();
    let status = |(name, _)| {
        let task = Task::from_entrypoint(&format!("/app.wat#{name}"));
        with_address_space(task, &image, 1 << 30).run(&[]).status
    };
    assert_eq!(functions.map(status), [0, 134, 134]);
}

#[test]
fn a_server_answers_under_an_address_space_limit() {
    let image = TempTree::with_guests("");
    fs::copy(paths::guests().join("server.wasm"), image.path("server.wasm")).unwrap();
    let task = with_address_space(Task::from_entrypoint("/server.wasm"), &image, 2 << 30);
    let server = Server::start(&task, 8080);
    assert_eq!([server.body("count"), server.body("eat+50")], ["ok 1", "ok"]);
    server.stop();
}

//! Function rules, which apply only while a given Wasm function is on the stack.

use serde_json::json;
use wasmlsm_e2e::{Guest, Server, Task, TempTree, records, run_ok};

use crate::task_with_data;

const POLICY: &str = "
allow: {fs: ['/data/open:rw']}
functions: {check_login: {fs: ['/data/auth:rw']}}";

#[test]
fn a_functions_right_applies_at_any_call_depth_and_nowhere_else() {
    for guest in Guest::WASM {
        let data = TempTree::new("auth/passwd=secret open/a=1 other=2");
        let task = task_with_data(&data, guest).with("policy-inline", POLICY);
        let mut probe = task.start();
        probe.expect(
            "login read /data/auth/passwd -> ok secret
             read /data/auth/passwd -> denied
             list /data/auth -> denied
             login create /data/auth/new -> ok
             unlink /data/auth/new -> denied
             login read /data/open/a -> ok 1
             login read /data/other -> denied",
        );
        probe.finish().assert_stderr_has("is for another function");
        records::find(
            &task.id,
            json!({ "path": "/data/auth/passwd", "verdict": "denied", "function": "do_read" }),
        );
    }
}

/// A WASI 0.3 call that waits for another request's call is checked later, on another stack.
#[test]
fn concurrent_requests_each_have_the_rights_of_their_own_stack() {
    let data = TempTree::new("auth/passwd=secret open/");
    let task = Task::from_entrypoint("/p3-server.wasm").mount(data.root(), "/data");
    let server = Server::start(&task.with("policy-inline", POLICY), 8080);
    let requests = [
        ("login+reads+/data/auth/passwd+500", "ok"),
        ("login+reads+/data/auth/passwd+500", "ok"),
        ("creates+/data/auth/new+500", "ok 0|"),
        ("creates+/data/open/new+500", "ok 500|"),
    ];
    for (request, answer) in requests.map(|(path, answer)| (server.start_request(path), answer)) {
        let response = request.join().unwrap();
        assert!(response.starts_with(answer), "{response}: {}", server.session.stderr());
    }
    server.stop();
}

#[test]
fn no_symlink_hard_link_dot_dot_or_rename_bypasses_a_function_rule() {
    let policy = "{allow: {fs: '/data:RDir,MReg,MSym,MDir,D,DDir,Refer; /data/open:R'}, functions: {check_login: {fs: '/data/web/auth:R'}}}";
    for guest in Guest::WASM {
        let data = TempTree::new("web/auth/passwd=secret open/a=1");
        task_with_data(&data, guest).with("policy-inline", policy).start().expect(
            "symlink ../web/auth/passwd /data/open/link -> ok
             read /data/open/link -> denied
             login read /data/open/link -> ok secret
             read /data/open/../web/auth/passwd -> denied
             link /data/web/auth/passwd /data/open/hard -> denied|EXDEV
             rename /data/web/auth/passwd /data/open/moved -> denied|EXDEV
             rename /data/web/auth /data/open/auth -> denied|EXDEV
             rename /data/web /data/open/web -> denied|EXDEV
             rename /data/open/a /data/open/b -> ok
             read /data/open/b -> ok 1",
        );
    }
}

#[test]
fn a_function_rule_with_an_unknown_name_fails_create_with_a_suggestion() {
    let data = TempTree::new("auth/ open/");
    for guest in Guest::WASM {
        let misspelt = POLICY.replace("check_login", "check_logni");
        task_with_data(&data, guest)
            .with("policy-inline", &misspelt)
            .assert_refused("did you mean `check_login`?");
    }
    task_with_data(&data, Guest::Native)
        .with("policy-inline", POLICY)
        .assert_refused("a native program has no Wasm function");
}

#[test]
fn learning_by_function_gives_each_right_to_its_caller() {
    for guest in Guest::WASM {
        let data = TempTree::new("a=1 b=2");
        let task = task_with_data(&data, guest).with("mode", "audit");
        task.run(&["read /data/a", "hold /data/b"]).ok();
        let policy = run_ok(&format!("wasmlsm learn --by-function {}", task.id));
        let mut probe = task_with_data(&data, guest).with("policy-inline", &policy).start();
        probe.expect("read /data/a -> ok \n hold /data/b -> ok \n read /data/b -> denied \n hold /data/a -> denied");
    }
}

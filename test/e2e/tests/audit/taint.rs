//! `startup` rules, which apply until a `taint` rule matches.

use serde_json::json;
use wasmlsm_e2e::{Guest, Server, Task, TempTree, node, records};

use crate::{recordable_guests, task_with_data};

const BY_FILE: &str = "
allow: {fs: ['/data/input:R', '/data/a:R', '/probe:read']}
startup: {fs: ['/data/key:R', '/data/state:rw']}
taint: {fs: ['/data/input:R']}";

#[test]
fn startup_rules_end_at_the_taint_for_every_process_and_an_open_file_stays_open() {
    for &guest in recordable_guests() {
        let data = TempTree::new("key=secret input=1 a=2 state/");
        let task = task_with_data(&data, guest).with("policy-inline", BY_FILE);
        let mut probe = task.start();
        let mut earlier = probe.exec("", guest.path());
        earlier.expect("read /data/key -> ok secret");
        probe.expect(
            "read /data/a -> ok 2
             hold /data/key -> ok
             create /data/state/before x -> ok
             read /data/input -> ok 1
             read /data/key -> denied
             create /data/state/after x -> denied
             read_held -> ok secret
             read /data/a -> ok 2",
        );
        earlier.expect("read /data/key -> denied \n read /data/a -> ok 2");
        earlier.finish().ok();
        probe.exec("", guest.path()).expect("read /data/key -> denied \n read /data/a -> ok 2");
        probe.finish().assert_stderr_has("`startup.fs=/data/key:R` has ended");
        assert_eq!(
            records::count(
                &task.id,
                json!({ "op": "taint", "path": "/data/input", "rule": "taint.fs=/data/input:R" })
            ),
            1
        );
    }
}

#[test]
fn a_server_reads_its_key_binds_and_then_cannot_open_the_key() {
    let policy = "{allow: {net: 'bind tcp *:9000'}, startup: {fs: '/data/key:R', net: 'connect tcp 127.0.0.1:9'}, taint: {net: 'bind tcp *:*'}}";
    let data = TempTree::new("key=secret");
    for &guest in &recordable_guests()[1..] {
        let task = task_with_data(&data, guest).with("policy-inline", policy);
        let mut probe = task.start();
        probe.expect(
            "connect tcp 127.0.0.1:9 -> ECONNREFUSED
         bind tcp 0.0.0.0:9001 -> denied
         read /data/key -> ok secret
         listen tcp 0.0.0.0:9000 -> ok
         read /data/key -> denied
         connect tcp 127.0.0.1:9 -> denied
         listen tcp 0.0.0.0:9000 -> ok",
        );
        probe.finish().ok();
        records::find(&task.id, json!({ "op": "taint", "address": "0.0.0.0:9000" }));
    }
}

#[test]
fn neither_a_rename_nor_another_kind_of_write_evades_a_taint_rule() {
    for (rule, work) in
        [("R", "rename /data/in/new /data/taken"), ("append", "write /data/in/new/a x")]
    {
        let data = TempTree::new("in/new/a=1 in/b=2");
        let key = TempTree::new("key=secret");
        let policy = format!(
            "{{allow: {{fs: '/data:rw'}}, startup: {{fs: '/keys:R'}}, taint: {{fs: '/data/in/new/a:{rule}'}}}}"
        );
        let task = task_with_data(&data, Guest::Module).mount(key.root(), "/keys");
        let mut probe = task.with("policy-inline", &policy).start();
        probe.expect(&format!(
            "rename /data/in/b /data/b -> ok
             read /keys/key -> ok secret
             {work} -> ok
             read /keys/key -> denied"
        ));
        probe.finish().ok();
    }
}

#[test]
fn unenforceable_or_unending_startup_rules_are_refused() {
    let data = TempTree::new("key=secret input=1 a=2 state/");
    task_with_data(&data, Guest::Module)
        .with("policy-inline", "startup: {fs: '/data/key:R'}")
        .assert_refused("add a `taint` rule");
    for &guest in recordable_guests() {
        task_with_data(&data, guest)
            .with("policy-inline", "{startup: {fs: '/data/key:R'}, taint: {fs: '?/data/late:R'}}")
            .assert_refused("add a `taint` rule that matches");
    }
    let native = task_with_data(&data, Guest::Native).with("policy-inline", BY_FILE);
    if node::has_bpf() { native.with("bpf", "off") } else { native }
        .assert_refused("it needs the BPF LSM");
}

mod slow {
    use super::*;

    #[test]
    fn the_first_request_taints_an_http_component() {
        let data = TempTree::new("key=secret a=1");
        let task = Task::from_entrypoint("/early-server.wasm").mount(data.root(), "/data");
        let task = task
            .with("policy-inline", "{allow: {fs: '/data/a:R'}, startup: {fs: '/data/key:R'}}")
            .with("http-reuse", "100");
        let server = Server::start(&task, 8080);
        assert_eq!(
            ["early", "read+/data/key", "read+/data/a"].map(|path| server.body(path)),
            ["ok secret", "EACCES", "ok 1"]
        );
        server.stop();
        records::find(&task.id, json!({ "op": "taint", "note": "the first request" }));
    }

    #[test]
    fn the_first_request_taints_a_wasi_0_3_handler() {
        let data = TempTree::new("key=secret a=1");
        let task = Task::from_entrypoint("/p3-server.wasm")
            .mount(data.root(), "/data")
            .with("policy-inline", "{allow: {fs: '/data/a:R'}, startup: {fs: '/data/key:R'}}");
        let server = Server::start(&task, 8080);
        let answers = ["read+/data/key", "read+/data/a"].map(|path| server.body(path));
        assert_eq!(answers, ["EACCES", "ok 1"]);
        server.stop();
        records::find(&task.id, json!({ "op": "taint", "note": "the first request" }));
    }
}

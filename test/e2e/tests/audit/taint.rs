//! `startup` rules, which hold until a `taint` rule matches.

use serde_json::json;
use wasmlsm_e2e::{Guest, Server, Task, Tree, node, records};

use crate::{over, recordable};

const BY_FILE: &str = "
allow: {fs: ['/data/input:R', '/data/a:R', '/probe:read']}
startup: {fs: ['/data/key:R', '/data/state:rw']}
taint: {fs: ['/data/input:R']}";

#[test]
fn startup_rules_end_at_the_taint_for_every_process_and_an_open_file_stays_open() {
    for guest in recordable() {
        let data = Tree::new("key=secret input=1 a=2 state/");
        let task = over(&data, guest).with("policy-inline", BY_FILE);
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
        probe.finish().says("`startup.fs=/data/key:R` has ended");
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
    let data = Tree::new("key=secret");
    let task = over(&data, recordable()[1]).with("policy-inline", policy);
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

#[test]
fn neither_another_name_nor_another_way_to_write_slips_past_a_taint_rule() {
    for (rule, work) in
        [("R", "rename /data/in/new /data/taken"), ("append", "write /data/in/new/a x")]
    {
        let data = Tree::new("in/new/a=1 in/b=2");
        let key = Tree::new("key=secret");
        let policy = format!(
            "{{allow: {{fs: '/data:rw'}}, startup: {{fs: '/keys:R'}}, taint: {{fs: '/data/in/new/a:{rule}'}}}}"
        );
        let task = over(&data, Guest::Module).mount(key.root(), "/keys");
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
fn what_could_not_be_ended_is_refused() {
    let data = Tree::new("key=secret input=1 a=2 state/");
    over(&data, Guest::Module)
        .with("policy-inline", "startup: {fs: '/data/key:R'}")
        .refused("add a `taint` rule");
    for guest in recordable() {
        over(&data, guest)
            .with("policy-inline", "{startup: {fs: '/data/key:R'}, taint: {fs: '?/data/late:R'}}")
            .refused("add a `taint` rule that matches");
    }
    let native = over(&data, Guest::Native).with("policy-inline", BY_FILE);
    if node::has_bpf() { native.with("bpf", "off") } else { native }
        .refused("it needs the BPF LSM");
}

mod slow {
    use super::*;

    #[test]
    fn the_first_request_taints_an_http_component() {
        let data = Tree::new("key=secret a=1");
        let task = Task::of("/early-server.wasm").mount(data.root(), "/data");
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
}

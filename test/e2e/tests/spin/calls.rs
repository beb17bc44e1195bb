//! Calls from one component to another, and the server's limits while they run.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::spin::SpinApp;
use wasmlsm_e2e::{Server, Task, TempTree, eventually, records, run_ok};

use crate::probes::{HANDLERS, PORT, probe, task_of};

/// `p2` and `p3` are public and may call anything. `back-p2` and `back-p3` are private, and `narrow`
/// may call only the first of them. The task has no network rule.
fn application() -> Task {
    let mut app = SpinApp::new("calls");
    for (name, handler) in ["p2", "p3"].into_iter().zip(HANDLERS) {
        let front = probe(name, handler).route(&format!("/{name}/..."));
        app = app
            .component(front.allow_host("http://*.spin.internal").allow_host("http://self"))
            .component(probe(&format!("back-{name}"), handler).private());
    }
    let narrow = probe("narrow", HANDLERS[0]).route("/narrow");
    task_of(app.component(narrow.allow_host("http://back-p2.spin.internal")))
}

#[test]
fn a_component_calls_another_by_name_or_by_route_with_no_rule_of_the_task() {
    let server = Server::start(&application(), PORT);
    for (caller, callee) in [("p2", "p2"), ("p2", "p3"), ("p3", "p2"), ("p3", "p3")] {
        let ask = |operation: String| server.body(&format!("{caller}?do={operation}"));
        let host = format!("back-{callee}.spin.internal");
        let chained = |operation: &str| ask(format!("call+{host}+/a/b+{operation}"));
        assert_eq!(chained("env+NAME"), format!("ok 200 ok back-{callee}"));
        assert_eq!(chained("request_header+spin-path-info"), "ok 200 ok /a/b;");
        assert_eq!(chained("request_header+spin-client-addr"), "ok 200 ok 0.0.0.0:0;");
        assert_eq!(chained("abort"), "ok 500 ");
        assert_eq!(ask(format!("upload+{host}+parcel")), "ok 200 ok parcel");
        // Spin's SDKs send a relative URL with only a port as its authority.
        for host in ["self.alt", ":80"] {
            let answer = ask(format!("call+{host}+/{callee}/x+request_header+spin-matched-route"));
            assert_eq!(answer, format!("ok 200 ok /{callee}/...;"));
        }
        assert_eq!(ask(format!("call+self.alt+/back-{callee}+say+hi")), "ok 404 ");
    }
    assert_eq!(server.body("p2?do=call+absent.spin.internal+/+say+hi"), "ok 404 ");

    let narrow = |host: &str| server.body(&format!("narrow?do=call+{host}+/p2+say+hi"));
    assert_eq!(narrow("back-p2.spin.internal"), "ok 200 ok hi");
    assert_eq!(["back-p3.spin.internal", "self.alt", ":80"].map(narrow), ["EACCES"; 3]);
    assert_eq!(server.body("narrow?do=connect+tcp+127.0.0.1:80"), "EACCES");
    let denial = json!({ "component": "narrow", "address": "back-p3.spin.internal:80" });
    records::wait_for(&server.session.id, denial);
    let outcome = server.stop();
    outcome.assert_stderr_has("`narrow`, add \"http://back-p3.spin.internal:80\" to its allowed_");
    outcome.assert_stderr_has("a tcp socket; in component `narrow`, add \"tcp://HOST:PORT\" to");
    outcome.assert_stderr_has("`narrow`, add \"http://self\" to its allowed_outbound_hosts");
}

#[test]
fn calls_nest_sixteen_deep_even_if_only_one_request_may_run_and_instances_are_reused() {
    let task = application().with("http-concurrency", "1").with("http-reuse", "100");
    let server = Server::start(&task, PORT);
    let nested = |depth| {
        let hops = ["call+p3.spin.internal+/+", "call+self.alt+/p2+"].into_iter().cycle();
        server.body(&format!("p2?do={}say+bottom", String::from_iter(hops.take(depth))))
    };
    assert_eq!(nested(17), "ok 200 ".repeat(16) + "ELOOP");
    assert_eq!(nested(16), "ok 200 ".repeat(16) + "ok bottom");
    server.stop().assert_stderr_has("nested more than 16 deep");
}

#[test]
fn every_component_starts_under_the_startup_rules_and_the_first_request_ends_them_for_all() {
    let data = TempTree::new("key=early");
    let component = |name: &str| probe(name, "early-server.wasm").route(&format!("/{name}"));
    let task = task_of(SpinApp::new("early").component(component("a")).component(component("b")));
    let task = task.mount(data.root(), "/data").with("policy-inline", "startup: {fs: '/data:ro'}");
    let server = Server::start(&task, PORT);
    for name in ["a", "b"] {
        assert_eq!(server.body(&format!("{name}?do=early")), "ok early");
        assert_eq!(server.body(&format!("{name}?do=read+/data/key")), "EACCES");
    }
}

#[test]
fn a_full_server_refuses_clients_stays_healthy_and_drains_its_calls() {
    let data = TempTree::new("");
    let task = application().with("http-concurrency", "1").mount(data.root(), "/data");
    let server = Server::start(&task.with("fs-allow", "/data:rw"), PORT);
    // The callee ends its body once the file exists.
    let waiting = "p2?do=call+back-p3.spin.internal+/+stream+-+/data/go+finish";
    let mut request = server.start_request(waiting);
    eventually("the only slot is taken", || {
        // The request below can take the slot first, and the waiting one is then refused.
        if request.is_finished() {
            request = server.start_request(waiting);
        }
        server.get("p3?do=say+hi") == "|503|1.1" && !request.is_finished()
    });
    assert_eq!(server.body(".well-known/spin/health"), "OK");

    run_ok(&format!("ctr task kill {}", server.session.id));
    eventually("the server drains", || server.get(".well-known/spin/health") == "|503|1.1");
    fs::write(data.path("go"), "").unwrap();
    assert_eq!(request.join().unwrap(), "ok 200 first|200|1.1");
    assert_eq!(server.session.wait().status, 0);
}

#[test]
fn a_call_that_takes_too_long_is_stopped_but_a_callee_that_has_answered_goes_on() {
    let data = TempTree::new("");
    let task = application().with("http-timeout", "5s").mount(data.root(), "/data");
    let server = Server::start(&task.with("fs-allow", "/data:rw"), PORT);
    let is_open = |name: &str| {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", server.session.pid())).unwrap();
        let mut targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.any(|target| target.ends_with(name))
    };
    fs::write(data.path("held"), "").unwrap();
    let request =
        server.start_request("p2?do=call+back-p2.spin.internal+/+holding+/data/held+spin");
    eventually("the callee runs", || is_open("held"));
    assert!(["|504|1.1", "ok 504 |200|1.1"].contains(&&*request.join().unwrap()));
    eventually("the callee has stopped", || !is_open("held"));

    // The caller reads only the start of the body, and ends. The callee traps later.
    let glance = "p2?do=glance+back-p2.spin.internal+/+stream+-+/data/go+abort";
    assert_eq!(server.body(glance), "ok 200 first");
    fs::write(data.path("go"), "").unwrap();
    eventually("the callee has gone on", || server.session.stderr().contains("`unreachable`"));
}

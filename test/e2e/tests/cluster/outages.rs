//! What tasks get while the agent is dead, its watches are cut, or the API server is down.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;
use wasmlsm_e2e::cluster::{
    API, agent, apply, control_plane, create_namespace, get, kubectl, send,
};
use wasmlsm_e2e::eventually;

use crate::objects::*;

/// Leaves the node with an ordinary agent, even if the test fails.
struct RestoreAgent;

impl Drop for RestoreAgent {
    fn drop(&mut self) {
        if is_agent_running() {
            agent::kill();
        }
        agent::start("");
    }
}

fn is_agent_running() -> bool {
    fs::exists(format!("/proc/{}", agent::pid())).unwrap()
}

#[test]
fn an_agent_that_dies_in_the_middle_of_a_write_leaves_the_previous_policy_whole() {
    const WRITTEN_BYTES: u64 = 600_000;
    create_namespace("torn", json!({}));
    publish(&[policy("torn", "web", allowing("/data/a:R"))]);
    let files = files();
    let named = || task("torn", &files).with("policy", "web");
    let mut running = named().start();

    // The kernel kills the agent with SIGXFSZ once it has written that much of a file.
    let restore = RestoreAgent;
    for (resource, limit) in [(Resource::Core, 0), (Resource::Fsize, WRITTEN_BYTES)] {
        let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
        prlimit(Pid::from_raw(agent::pid()), resource, limit).unwrap();
    }
    let long_rule = format!("/data/b:R{}", " ".repeat(700_000));
    send("replace", &policy("torn", "web", allowing(&long_rule))).ok();
    eventually("the agent is dead", || !is_agent_running());
    assert_eq!(fs::metadata(format!("{}/staging", agent::STATE)).unwrap().len(), WRITTEN_BYTES);
    assert_eq!(readable(named()), "a");

    drop(restore);
    assert_eq!(readable(named()), "b");
    running.expect("read /data/a -> ok first\nread /data/b -> EACCES");
    kubectl("delete -n torn sandboxpolicy web").ok();
}

#[test]
fn a_new_namespace_waits_for_a_dead_agent_and_then_has_its_ceiling() {
    create_namespace("known", json!({ "outage": "true" }));
    publish(&[
        cluster_policy("outage", allowing("/probe.wasm:R; /data/a:R")),
        policy("known", "gone", json!({})),
    ]);
    publish(&[constraint("outage", json!({ "ceiling": "outage" }))]);
    let restore = RestoreAgent;
    agent::kill();

    let files = files();
    assert_eq!(readable(task("known", &files).with("fs-allow", "/data/a:R")), "a");
    task("known", &files).with("fs-allow", "/data/b:R").assert_refused("SandboxConstraint outage");
    kubectl("delete -n known sandboxpolicy gone").ok();
    apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "unseen", "labels": { "outage": "true" } } })).ok();
    // Audit mode allows whatever the ceiling does. The pod is never restarted, and must not fail.
    let command = ["/probe.wasm", "open /probe.wasm", "open /probe", "say done"];
    let audited = pod("unseen", "early", json!({ "wasmlsm.io/mode": "audit" }), &command);
    eventually("the namespace has its service account", || apply(&audited).status == 0);
    wait_for_event("unseen", "wasmlsm-agent has not seen the namespace `unseen` yet");

    drop(restore);
    assert_eq!(answers("-n unseen early"), "ok, EACCES");
    task("known", &files).with("policy", "gone").assert_refused("no policy is called `gone`");
}

#[test]
fn with_confirm_pods_a_namespace_that_is_relabelled_while_the_agent_is_dead_keeps_new_pods_waiting()
{
    create_namespace("confirmed", json!({}));
    publish(&[cluster_policy("confirmed", allowing("/probe.wasm:R"))]);
    publish(&[constraint("confirmed", json!({ "ceiling": "confirmed" }))]);
    let _restore = RestoreAgent;
    agent::kill();
    agent::start("--confirm-pods");
    let command = ["/probe.wasm", "open /probe.wasm", "open /probe", "say done"];
    let audited = |name| pod("confirmed", name, json!({ "wasmlsm.io/mode": "audit" }), &command);
    apply(&audited("before")).ok();
    assert_eq!(answers("-n confirmed before"), "ok, ok");

    agent::kill();
    kubectl("label namespace confirmed confirmed=true").ok();
    apply(&audited("after")).ok();
    wait_for_event("confirmed", "wasmlsm-agent has not seen this pod yet");
    // A container of a pod that has been confirmed can still start, as it must after a crash.
    let uid = get("-n confirmed pod before")["metadata"]["uid"].take();
    let files = files();
    let restarted =
        task("confirmed", &files).annotation(wasmlsm_policy::POD_UID, uid.as_str().unwrap());
    assert_eq!(readable(restarted), "");

    agent::start("--confirm-pods");
    assert_eq!(answers("-n confirmed after"), "ok, EACCES");
}

#[test]
fn a_damaged_file_stops_only_the_tasks_that_need_it_until_the_agent_starts() {
    for name in ["intact", "damaged"] {
        create_namespace(name, json!({}));
    }
    publish(&["web", "other"].map(|name| policy("intact", name, allowing("/data/a:R"))));
    let restore = RestoreAgent;
    agent::kill();
    // A power failure can leave a file empty.
    for file in ["namespaces/damaged", "policies/intact/other", "constraints"] {
        fs::write(format!("{}/{file}.json", agent::STATE), "").unwrap();
    }
    let files = files();
    let named = |name| task("intact", &files).with("policy", name);
    assert_eq!(readable(named("web")), "a");
    named("other").assert_refused("the document is empty");
    task("damaged", &files).assert_refused("the file is damaged");

    drop(restore);
    assert_eq!([named("other"), task("damaged", &files)].map(readable), ["a", ""]);
}

/// Forwards TCP connections to the API server, until it is cut.
struct Proxy {
    port: u16,
    /// The open connections, or `None` while the proxy is cut.
    connections: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Proxy {
    fn start() -> Self {
        let listener = TcpListener::bind((API, 0)).unwrap();
        let connections = Arc::new(Mutex::new(Some(Vec::new())));
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), connections: connections.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(open) = &mut *connections.lock().unwrap() else { continue };
                let server = TcpStream::connect((API, control_plane::PORT)).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || {
                        (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                    });
                }
                open.push(client);
            }
        });
        proxy
    }

    fn cut(&self) {
        for connection in self.connections.lock().unwrap().take().unwrap() {
            _ = connection.shutdown(Shutdown::Both);
        }
    }

    fn restore(&self) {
        *self.connections.lock().unwrap() = Some(Vec::new());
    }
}

#[test]
fn the_changes_that_are_made_while_the_watches_are_cut_arrive_afterwards() {
    create_namespace("cut", json!({}));
    publish(&[
        policy("cut", "changed", allowing("/data/a:R")),
        policy("cut", "deleted", json!({})),
    ]);
    let (proxy, _restore) = (Proxy::start(), RestoreAgent);
    agent::kill();
    agent::start_with(agent::command(&agent::program(), proxy.port), "");

    proxy.cut();
    kubectl("delete -n cut sandboxpolicy deleted").ok();
    let changes = [
        policy("cut", "changed", allowing("/data/b:R")),
        constraint("cut", json!({ "ceiling": "none" })),
    ];
    apply(&list(&changes)).ok();
    apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "cut-new", "labels": { "cut": "true" } } })).ok();
    let files = files();
    let named = |name| task("cut", &files).with("policy", name);
    let asking = || task("cut-new", &files).with("fs-allow", "/data/a:R");
    assert_eq!(readable(named("changed")), "a");
    asking().assert_refused("has not seen the namespace `cut-new`");

    proxy.restore();
    eventually("the new namespace has its ceiling", || {
        let outcome = asking().run(&["say ran"]);
        outcome
            .assert_fails_with("failed to create shim task")
            .stderr
            .contains("SandboxConstraint cut")
    });
    wait_for_status(&changes);
    assert_eq!(readable(named("changed")), "b");
    named("deleted").assert_refused("no policy is called `deleted`");
}

#[test]
fn tasks_run_and_start_under_their_ceiling_while_the_api_server_is_down() {
    create_namespace("down", json!({ "down": "true" }));
    publish(&[
        cluster_policy("down", allowing("/data/a:R; /data/b:R")),
        policy("down", "web", allowing("/data/a:R")),
    ]);
    publish(&[constraint("down", json!({ "ceiling": "down" }))]);
    let files = files();
    let named = || task("down", &files).with("policy", "web");
    let mut running = named().start();

    // An agent that starts during the outage must not take the cluster for empty.
    let restarted = agent::command(&agent::program(), control_plane::PORT);
    let failures =
        || fs::read_to_string(agent::LOG).unwrap().matches("cannot watch namespaces").count();
    control_plane::stop_api_server();
    agent::kill();
    let before = failures();
    thread::scope(|scope| {
        scope.spawn(|| agent::start_with(restarted, ""));
        eventually("the agent has tried to list", || failures() > before);
        let outcomes = [named(), task("down", &files).with("fs-allow", "/data/c:R")]
            .map(|task| task.run(&["read /data/a"]));
        control_plane::start_api_server();
        assert_eq!(outcomes[0].ok(), "ok first");
        outcomes[1].assert_fails_with("SandboxConstraint down");
    });
    publish(&[policy("down", "web", allowing("/data/b:R"))]);
    assert_eq!(readable(named()), "b");
    running.expect("read /data/a -> ok first\nread /data/b -> EACCES");
}

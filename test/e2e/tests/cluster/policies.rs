//! SandboxPolicy and ClusterSandboxPolicy: their lookup, schema and status.

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use wasmlsm_e2e::cluster::{self, agent, control_plane, create_namespace, get, kubectl, send};
use wasmlsm_e2e::{eventually, node, paths};
use wasmlsm_policy::document::{self, Format, Style};

use crate::objects::*;

#[test]
fn a_name_is_looked_up_on_the_node_then_in_the_namespace_and_then_in_the_cluster() {
    for name in ["lookup", "lookup-other"] {
        create_namespace(name, json!({}));
    }
    publish(&[
        policy("lookup", "shared", allowing("/data/b:R")),
        policy("lookup", "private", allowing("/data/b:R")),
        cluster_policy("shared", allowing("/data/c:R")),
    ]);
    let files = files();
    let named = |namespace, name| task(namespace, &files).with("policy", name);
    let config = node::configure(&[("policies/shared.yaml", "allow: {fs: ['/data/a:R']}")]);
    assert_eq!(readable(named("lookup", "shared")), "a");
    drop(config);
    assert_eq!(readable(named("lookup", "shared")), "b");
    assert_eq!(readable(named("lookup-other", "shared")), "c");
    named("lookup-other", "private").assert_refused("no policy is called `private`");
    named("lookup", "privat").assert_refused("did you mean `private`?");

    kubectl("delete -n lookup sandboxpolicy shared").ok();
    eventually("the deletion reaches new tasks", || readable(named("lookup", "shared")) == "c");
}

#[test]
fn a_faulty_policy_has_its_error_in_its_status_and_stops_only_the_new_tasks_that_name_it() {
    create_namespace("faulty", json!({}));
    let valid = |name| policy("faulty", name, allowing("/data/a:R"));
    publish(&[valid("edited"), valid("sound"), cluster_policy("edited", allowing("/data:ro"))]);
    assert_eq!(row("-n faulty sandboxpolicy edited", 3), "edited True 1");
    let files = files();
    let named = |name| task("faulty", &files).with("policy", name);
    let mut running = named("edited").start();

    publish(&[policy("faulty", "edited", json!({ "allow": { "net": ["connect tcp *:99999"] } }))]);
    let error = "`99999` is not a port or a range of ports";
    let shown = row("-n faulty sandboxpolicy edited", 2);
    assert!(
        shown.starts_with(&format!("edited False \"connect tcp *:99999\": {error}")),
        "{shown}"
    );
    named("edited").assert_refused("SandboxPolicy faulty/edited");
    named("edited").assert_refused(error);
    assert_eq!(readable(named("sound")), "a");
    running.expect("read /data/a -> ok first\nread /data/b -> EACCES");

    publish(&[valid("edited")]);
    assert_eq!(readable(named("edited")), "a");
}

#[test]
fn the_schemas_refuse_mistakes_at_apply() {
    cluster::ensure_ready();
    let with = |spec| policy("default", "mistake", spec);
    let allow = |key: &str, rule: Value| with(json!({ "allow": { key: [rule] } }));
    let selecting = |requirement: Value| {
        let mut constraint = constraint("mistake", json!({}));
        constraint["spec"]["namespaceSelector"] = json!({ "matchExpressions": [requirement] });
        constraint
    };
    for (object, message) in [
        (with(json!({ "dney": { "fs": ["/a:*"] } })), "unknown field \"spec.dney\""),
        (with(json!({ "audit": { "dev": ["random"] } })), "unknown field \"spec.audit.dev\""),
        (with(json!({ "version": 2 })), "spec.version"),
        (with(json!({ "name": "a b" })), "spec.name"),
        (with(json!({ "capabilities": ["NET_BIND"] })), "spec.capabilities[0]"),
        (with(json!({ "allow": { "fs": "/a:ro" } })), "must be of type array"),
        (allow("fs", "/data".into()), "spec.allow.fs[0]"),
        (allow("fs", "/data:Wrte".into()), "spec.allow.fs[0]"),
        (allow("net", "connect 10.0.0.1:80".into()), "spec.allow.net[0]"),
        (allow("net", "connect tcp example.com".into()), "spec.allow.net[0]"),
        (allow("dev", "tty".into()), "spec.allow.dev[0]"),
        (allow("dev", Value::Null), "spec.allow.dev[0]"),
        (allow("ipc", "kill web".into()), "spec.allow.ipc[0]"),
        (cluster_policy("container", json!({})), "the name of a built-in policy"),
        (cluster_policy(&"n".repeat(64), json!({})), "at most 63 characters"),
        (constraint("mistake", json!({ "celing": "a" })), "unknown field \"spec.celing\""),
        (constraint("mistake", json!({ "ceiling": "team/a" })), "spec.ceiling"),
        (constraint("mistake", json!({ "imagePolicy": "deny" })), "spec.imagePolicy"),
        (constraint("mistake", json!({ "native": "no" })), "must be of type boolean"),
        (selecting(json!({ "key": "a", "operator": "in", "values": ["b"] })), "Unsupported value"),
        (selecting(json!({ "key": "a", "operator": "In" })), "give values for In and NotIn"),
    ] {
        send("create --dry-run=server", &object).assert_fails_with(message);
    }
}

#[test]
fn the_schema_accepts_every_spelling_that_the_parser_does_and_the_projects_policies() {
    cluster::ensure_ready();
    let spellings = json!({
        "version": "1", "name": "Web_1", "capabilities": ["cap_net_raw", "CHOWN"],
        "allow": {
            "fs": ["?/a : RO ,", "/b:rw, -MSym; /c:*;", r#""/d;:e":R"#, "/e:R\n/f:W\n", ""],
            "net": ["CONNECT Tcp [fd00::/8]:1 - 2", "bind any *:*; connect udp *.example.com:53\n"],
            "dev": ["null", "C 10:200 rw; random"], "ipc": ["all", "Signal web TERM,HUP"],
        },
        "taint": { "net": ["bind tcp *:*"] }, "functions": { "main": { "fs": ["/key:R"] } },
    });
    let mut specs = vec![spellings, json!({}), json!({ "version": 1, "capabilities": [] })];
    for entry in paths::repository().join("policies").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "yaml") {
            let text = std::fs::read_to_string(path).unwrap();
            let parsed = document::parse("policy", &text, Format::Yaml, None).unwrap();
            specs.push(serde_json::from_str(&document::write(&parsed, Style::Json)).unwrap());
        }
    }
    for spec in specs {
        wasmlsm_policy::cluster::parse_policy(None, "valid", &spec).unwrap();
        send("create --dry-run=server", &cluster_policy("valid", spec)).ok();
    }
}

/// How many requests to change the status of a SandboxPolicy the API server has answered.
fn status_requests() -> usize {
    let metrics = kubectl("get --raw /metrics");
    let lines = metrics.ok().lines().filter(|line| {
        line.starts_with("apiserver_request_total{")
            && [r#""sandboxpolicies""#, r#"subresource="status""#]
                .iter()
                .all(|label| line.contains(label))
    });
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

#[test]
fn many_agents_write_a_status_about_once_and_do_not_fight_one_that_disagrees() {
    const AGENTS: usize = 5;
    const POLICIES: usize = 10;
    create_namespace("crowd", json!({}));
    let others = Vec::from_iter((1..AGENTS).map(|index| {
        let flags =
            format!("--node other-{index} --metrics 127.0.0.1:0 --state-dir /run/crowd/{index}");
        let mut command = agent::command(&agent::program(), control_plane::PORT);
        let child = command.args(flags.split(' ')).stdout(Stdio::null()).spawn().unwrap();
        let file = format!("/run/crowd/{index}/namespaces/crowd.json");
        eventually("the agent is up to date", || std::fs::exists(&file).unwrap());
        child
    }));
    let before = status_requests();
    let policies = (0..POLICIES).map(|index| policy("crowd", &format!("p{index}"), json!({})));
    publish(&Vec::from_iter(policies));

    // This is what the agent of another release might write.
    let mut disputed = get("-n crowd sandboxpolicy p0");
    disputed["status"]["conditions"][0]["message"] = "another opinion".into();
    send("replace --subresource status", &disputed).ok();
    std::thread::sleep(Duration::from_secs(3));
    let status = get("-n crowd sandboxpolicy p0")["status"].take();
    let requests = status_requests() - before;

    // A status that has been removed is written again.
    disputed["status"] = json!({});
    disputed["metadata"]["resourceVersion"] =
        get("-n crowd sandboxpolicy p0")["metadata"]["resourceVersion"].take();
    send("replace --subresource status", &disputed).ok();
    wait_for_status(&[policy("crowd", "p0", json!({}))]);
    for mut other in others {
        other.kill().unwrap();
        other.wait().unwrap();
    }
    assert_eq!(status["conditions"][0]["message"], "another opinion");
    assert!((POLICIES..AGENTS * POLICIES / 2).contains(&requests), "{requests} requests");
}

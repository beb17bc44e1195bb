//! Measures the agent's memory, and the start of a task, in a cluster with many policies.

use std::fs;
use std::time::Instant;

use serde_json::{Value, json};
use wasmlsm_e2e::cluster::{agent, control_plane, kubectl, send};
use wasmlsm_e2e::{eventually, node};
use wasmlsm_policy::POD_NAMESPACE;
use wasmlsm_policy::cluster::API_VERSION;

use crate::row::Target::AtMost;
use crate::row::{Row, Series, sampler, timed};
use crate::runtimes::*;

const POLICIES_PER_NAMESPACE: usize = 5;
const MAX_MIB: f64 = 50.0;

fn resource(kind: &str, metadata: Value, spec: &Value) -> Value {
    json!({ "apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec })
}

/// The most resident memory that the agent has had.
fn peak_mib() -> f64 {
    let peak = node::status_of(agent::pid(), "VmHWM");
    peak.trim_end_matches(" kB").parse::<f64>().expect("a number") / 1024.0
}

fn memory_row(size: &str) -> Row {
    let series = [("agent", peak_mib()), ("target", MAX_MIB)]
        .map(|(name, mib)| Series::new(name, vec![mib]));
    Row::new(&format!("Peak resident memory, with {size}"), "MiB", series.into()).ratio(
        "agent",
        "target",
        AtMost(1.0),
    )
}

fn create_resources(namespaces: usize, policy: &Value, ceiling: &Value) {
    let constraint =
        json!({ "namespaceSelector": { "matchLabels": { "tenant": "true" } }, "ceiling": "limit" });
    let mut objects = vec![
        resource("ClusterSandboxPolicy", json!({ "name": "limit" }), ceiling),
        resource("SandboxConstraint", json!({ "name": "tenants" }), &constraint),
    ];
    for namespace in (0..namespaces).map(|index| format!("team-{index}")) {
        objects.push(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": namespace, "labels": { "tenant": "true" } } }));
        objects.extend((0..POLICIES_PER_NAMESPACE).map(|index| {
            resource(
                "SandboxPolicy",
                json!({ "namespace": namespace, "name": format!("app-{index}") }),
                policy,
            )
        }));
    }
    // The saved configuration is what makes an object from `kubectl apply` twice as large.
    for batch in objects.chunks(500) {
        send(
            "create --save-config --validate=false",
            &json!({ "apiVersion": "v1", "kind": "List", "items": batch }),
        )
        .ok();
    }
}

pub fn many_policies(setup: &BenchSetup) -> Vec<Row> {
    const FILES: &str = "the node's files";
    const RESOURCES: &str = "resources";
    let namespaces =
        std::env::var("NAMESPACES").map_or(1000, |count| count.parse().expect("a number"));
    let size =
        format!("{} policies in {namespaces} namespaces", namespaces * POLICIES_PER_NAMESPACE);
    let policy = json!({ "allow": { "fs": Vec::from_iter(ten_rules("/data").split(';')) } });
    let ceiling = json!({ "allow": { "fs": ["/data:rw"] } });
    control_plane::start();
    agent::install();
    create_resources(namespaces, &policy, &ceiling);

    let (command, start_time) = (agent::command(&setup.agent, control_plane::PORT), Instant::now());
    agent::start_with(command, "");
    let seconds = Series::new("agent", vec![start_time.elapsed().as_secs_f64()]);
    eventually("every policy has its status", || {
        std::thread::sleep(std::time::Duration::from_secs(5));
        kubectl("get sandboxpolicies -A --no-headers").ok().lines().all(|row| row.contains("True"))
    });
    let memory = memory_row(&size);

    // The same policy and ceiling come from the node's files or from the agent's, while the other
    // directory is moved aside.
    let config = node::configure(&[
        ("config.toml", "namespaces.team-0.ceiling = 'limit'"),
        ("policies/limit.json", &ceiling.to_string()),
        ("policies/app-0.json", &policy.to_string()),
    ]);
    let runtime =
        setup.wasmlsm().with(WASMLSM, "policy", "app-0").annotated(POD_NAMESPACE, "team-0");
    let start_without = |directory: &str| {
        let aside = format!("{directory}.aside");
        fs::rename(directory, &aside).expect("the directory exists");
        let (elapsed, output) = timed(&runtime.run(PROBE, "read /data/1"));
        fs::rename(aside, directory).expect("the directory is aside");
        assert_eq!(output, "ok text");
        elapsed
    };
    let both = vec![
        sampler(FILES, || start_without(agent::STATE)),
        sampler(RESOURCES, || start_without("/etc/wasmlsm")),
    ];
    let start = Row::warm(&format!("Start, with {size}"), "ms", 41, both).ratio(
        RESOURCES,
        FILES,
        AtMost(1.05),
    );
    drop(config);
    agent::kill();

    let rules = Vec::from_iter((0..50_000).map(|index| format!("/data/{index:014}:*")));
    for index in 0..20 {
        let metadata = json!({ "namespace": "team-0", "name": format!("large-{index}") });
        let large = resource("SandboxPolicy", metadata, &json!({ "deny": { "fs": rules } }));
        send("create --validate=false", &large).ok();
    }
    agent::start_with(agent::command(&setup.agent, control_plane::PORT), "");
    let large = Series::new("agent", vec![peak_mib()]);
    agent::kill();
    vec![
        memory,
        Row::new("The same, with 20 more of 50,000 rules each", "MiB", vec![large]),
        Row::new(&format!("First copy of {size}"), "s", vec![seconds]),
        start,
    ]
}

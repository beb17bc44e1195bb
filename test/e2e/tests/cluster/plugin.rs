//! `kubectl wasmlsm`, as a tenant who has the `edit` role in one namespace.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::cluster::{self, HOME, KUBECONFIG, agent, apply, control_plane, get, kubectl};
use wasmlsm_e2e::{Outcome, eventually, node, paths, run, run_ok};

/// Creates the namespace `name`, which the user of the same name may edit.
fn create_tenant(name: &str) {
    cluster::create_namespace(name, json!({ "tenant": name }));
    let roles = cluster::helm("template --show-only templates/tenant-rbac.yaml wasmlsm");
    fs::write(format!("{HOME}/roles.yaml"), roles).unwrap();
    kubectl(&format!("apply -f {HOME}/roles.yaml")).ok();
    kubectl(&format!("create rolebinding -n {name} edit --clusterrole edit --user {name}")).ok();
    eventually("the roles are aggregated", || {
        kubectl(&format!("auth can-i -n {name} --as {name} create sandboxqueries.wasmlsm.io"))
            .status
            == 0
    });
}

/// Runs the plugin through kubectl, as `user`.
fn plugin(user: &str, line: &str) -> Outcome {
    let kubectl = cluster::program("kubectl");
    run(format!("{kubectl} wasmlsm {line} --kubeconfig {KUBECONFIG} --as {user}").split(' '))
}

fn resource(kind: &str, metadata: Value, spec: Value) -> Value {
    json!({ "apiVersion": "wasmlsm.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec })
}

fn pod_spec(containers: &[&str], command: &[&str]) -> Value {
    let container = |name| json!({ "name": name, "image": node::PROBES, "command": command });
    let containers = Vec::from_iter(containers.iter().map(container));
    json!({ "runtimeClassName": "wasmlsm", "containers": containers, "terminationGracePeriodSeconds": 0 })
}

#[test]
fn a_pods_rules_are_shown_as_they_were_at_its_start_with_their_origins_and_only_to_its_tenant() {
    create_tenant("shown");
    create_tenant("stranger");
    let own = |rule| {
        resource(
            "SandboxPolicy",
            json!({ "name": "own", "namespace": "shown" }),
            json!({ "allow": { "fs": [rule] } }),
        )
    };
    let shared = |name, spec| resource("ClusterSandboxPolicy", json!({ "name": name }), spec);
    let constraint = json!({ "namespaceSelector": { "matchLabels": { "tenant": "shown" } }, "ceiling": "shown-most", "defaultPolicy": "shown-usual" });
    let resources = [
        own("/probe:R"),
        shared(
            "shown-most",
            json!({ "allow": { "fs": ["/:R"] }, "deny": { "net": ["connect tcp *:25"] } }),
        ),
        shared("shown-usual", json!({ "allow": { "fs": ["/server.wasm:R"] } })),
        resource("SandboxConstraint", json!({ "name": "shown" }), constraint),
    ];
    resources.iter().for_each(|resource| _ = apply(resource).ok());
    let stored =
        |file: &str| fs::read_to_string(format!("{}/{file}", agent::STATE)).unwrap_or_default();
    eventually("the node has the resources", || {
        let files = [
            "policies/shown/own.json",
            "cluster-policies/shown-most.json",
            "cluster-policies/shown-usual.json",
        ];
        files.iter().all(|file| !stored(file).is_empty())
            && stored("namespaces/shown.json").contains("shown-most")
    });
    let _config = node::configure(&[("policies/local.yaml", "allow: {fs: ['/probe.wasm:R']}")]);
    let annotations = json!({
        "wasmlsm.io/net-deny": "connect tcp *:25", "wasmlsm.io/wasm-stack.named": "1Mi",
        "wasmlsm.io/policy.named": "own", "wasmlsm.io/fs-allow.named": "/etc:R", "wasmlsm.io/policy.local": "local",
    });
    let metadata = json!({ "name": "app", "namespace": "shown", "annotations": annotations });
    let spec = pod_spec(&["named", "local", "plain"], &["/probe.wasm", "sleep 1000"]);
    apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })).ok();
    kubectl("wait -n shown --for condition=Ready --timeout 100s pod/app").ok();
    apply(&own("/changed:R")).ok();
    eventually("the node has the change", || {
        stored("policies/shown/own.json").contains("/changed")
    });

    let rows = |container: &str| {
        let table = plugin("shown", &format!("policy -n shown pod/app -c {container}"));
        let cells = |line: &str| Vec::from_iter(line.split_whitespace().skip(1)).join(" ");
        Vec::from_iter(table.ok().lines().skip(1).map(cells))
    };
    let ceiling = "ClusterSandboxPolicy shown-most, the ceiling of SandboxConstraint shown";
    let expected = [
        "mode enforce default",
        "wasm-stack 1Mi annotation wasmlsm.io/wasm-stack.named",
        "fs-allow /probe:R SandboxPolicy shown/own",
        "fs-allow /etc:R annotation wasmlsm.io/fs-allow.named",
        "net-deny connect tcp *:25 annotation wasmlsm.io/net-deny",
        &format!("net-deny connect tcp *:25 {ceiling}"),
        &format!("ceiling.fs-allow ?/:R {ceiling}"),
    ];
    assert_eq!(rows("named"), expected);
    assert_eq!(rows("local")[1], "fs-allow /probe.wasm:R the node's policy local");
    let all: Value =
        serde_json::from_str(plugin("shown", "policy -n shown app --json").ok()).unwrap();
    let origin = "ClusterSandboxPolicy shown-usual, the default policy of SandboxConstraint shown";
    assert_eq!(
        all["plain"][1],
        json!({ "key": "fs-allow", "value": "/server.wasm:R", "origin": origin })
    );
    plugin("shown", "policy -n shown app -c other").assert_fails_with("it has local, named, plain");
    assert_eq!(get("sandboxqueries -n shown")["items"], json!([]));

    // Reading the pod is not enough, and neither is a query for its task from another namespace.
    kubectl("create rolebinding -n shown view --clusterrole view --user stranger").ok();
    eventually("the stranger can read the pod", || {
        kubectl("get -n shown --as stranger pod app").status == 0
    });
    plugin("stranger", "policy -n shown app")
        .assert_fails_with(r#"cannot create resource "sandboxqueries""#);
    let id = get("pod -n shown app")["status"]["containerStatuses"][0]["containerID"].take();
    let question =
        json!({ "policy": { "task": id.as_str().unwrap().strip_prefix("containerd://") } });
    let answer_in = |namespace: &str| {
        let metadata = json!({ "name": "by-hand", "namespace": namespace, "labels": { "wasmlsm.io/node": "node" } });
        let query =
            resource("SandboxQuery", metadata, json!({ "node": "node", "question": question }));
        cluster::send(&format!("create --as {namespace}"), &query).ok();
        let status = || get(&format!("sandboxquery -n {namespace} by-hand"))["status"].take();
        eventually("the agent answers", || !status().is_null());
        status()
    };
    assert_ne!(answer_in("shown")["items"], "");
    let refusal = answer_in("stranger");
    assert!(
        refusal["items"] == "" && refusal["error"].as_str().unwrap().contains("no such container")
    );
    kubectl("delete -n shown pod app").ok();
}

/// Waits for a pod of the Deployment `web`, has it read `path`, and returns the pod's name.
fn read_in_new_pod(path: &str) -> String {
    let mut pod = Value::Null;
    eventually("a pod runs", || {
        pod = get("pods -n learned --field-selector status.phase=Running")["items"][0].clone();
        !pod.is_null()
    });
    let address = pod["status"]["podIP"].as_str().unwrap();
    assert_eq!(run_ok(&format!("curl -sS http://{address}:8080/open+{path}")), "ok");
    let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
    eventually("the read is logged", || run_ok(&format!("wasmlsm audit {name}")).contains(path));
    name
}

/// The cluster has one kubelet. A second node is therefore an agent with directories of its own, to
/// which the log of a real pod is moved.
#[test]
fn a_policy_is_learned_from_all_nodes_and_a_node_that_does_not_answer_is_an_error() {
    create_tenant("learned");
    let labels = json!({ "app": "web" });
    let template = json!({ "metadata": { "labels": labels, "annotations": { "wasmlsm.io/mode": "audit" } }, "spec": pod_spec(&["app"], &["/server.wasm"]) });
    let spec = json!({ "selector": { "matchLabels": labels }, "template": template });
    apply(&json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": "web", "namespace": "learned" }, "spec": spec })).ok();
    let move_log = |pod: &str, to: &str| {
        let found = run_ok(&format!("grep -rl --include 0.jsonl {pod} /var/log/wasmlsm"));
        run_ok(&format!("mkdir -p {to}/v1"));
        run_ok(&format!("mv {} {to}/v1", found.strip_suffix("/0.jsonl").unwrap()));
    };
    let first = read_in_new_pod("/probe.wasm");
    kubectl(&format!("delete -n learned pod {first}")).ok();
    let second = read_in_new_pod("/server.wasm");
    move_log(&first, "/var/log/second");
    let metadata = json!({ "name": "second", "labels": { "wasmlsm.io/runtime": "true" } });
    apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": { "unschedulable": true } })).ok();

    let learn = |flags: &str| plugin("learned", &format!("learn -n learned deployment/web{flags}"));
    let rules = |learned: &Outcome| {
        fs::write(format!("{HOME}/learned.yaml"), learned.ok()).unwrap();
        kubectl(&format!("apply --as learned -f {HOME}/learned.yaml")).ok();
        get("sandboxpolicy -n learned web")["spec"]["allow"]["fs"].take()
    };
    let unanswered = learn(" --timeout 5s");
    unanswered.assert_fails_with("the node second has not answered within 5s");
    assert_eq!(unanswered.stdout, "");
    let partial = learn(" --skip-node second");
    assert_eq!(
        rules(partial.assert_stderr_has("on the node second is left out")),
        json!(["/server.wasm:R"])
    );

    let mut command = agent::command(&paths::programs().join("wasmlsm-agent"), control_plane::PORT);
    let flags =
        "--node second --state-dir /var/lib/second --logs /var/log/second --tasks /run/second";
    let mut second_agent = command.args(flags.split(' ')).spawn().unwrap();
    assert_eq!(rules(&learn("")), json!(["/probe.wasm:R", "/server.wasm:R"]));
    assert_eq!(rules(&learn(" --current-pods")), json!(["/server.wasm:R"]));
    learn(" -c other").assert_fails_with("with a container `other` has run in audit mode");
    plugin("nobody", "learn -n learned deployment/web").assert_fails_with("forbidden");
    move_log(&second, "/var/log/elsewhere");
    learn("").assert_fails_with(&format!("the node of {second} has no audit log of it"));

    second_agent.kill().and_then(|()| second_agent.wait()).unwrap();
    kubectl("delete node second").ok();
    kubectl("delete -n learned deployment web --cascade=foreground").ok();
}

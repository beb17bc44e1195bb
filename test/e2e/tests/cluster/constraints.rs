//! SandboxConstraint: what it sets for a namespace, and that a tenant cannot get around it.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::cluster::{agent, apply, create_namespace, get, kubectl};
use wasmlsm_e2e::{Guest, Task, eventually, image, node, run, run_ok};
use wasmlsm_policy::POD_NAMESPACE;

use crate::objects::*;

#[test]
fn all_matching_constraints_and_the_nodes_ceiling_apply() {
    create_namespace("both", json!({ "not-a": "true", "not-b": "true" }));
    create_namespace("one", json!({ "not-a": "true" }));
    publish(&[
        cluster_policy("not-a", allowing("/data/b:R; /data/c:R")),
        cluster_policy("not-b", allowing("/data/a:R; /data/c:R")),
    ]);
    publish(&["not-a", "not-b"].map(|name| constraint(name, json!({ "ceiling": name }))));
    let files = files();
    let asking = |namespace, rule| task(namespace, &files).with("fs-allow", rule);
    asking("both", "/data/a:R")
        .assert_refused("above the ceiling `not-a` of SandboxConstraint not-a");
    asking("both", "/data/b:R")
        .assert_refused("above the ceiling `not-b` of SandboxConstraint not-b");
    assert_eq!(readable(asking("both", "/data/c:R")), "c");
    assert_eq!(readable(asking("one", "/data/b:R")), "b");
    assert_eq!(readable(asking("default", "/data:ro")), "abc");

    let _config = node::configure(&[
        ("config.toml", "ceiling = 'not-c'"),
        ("policies/not-c.yaml", "allow: {fs: ['/data/a:R', '/data/b:R']}"),
    ]);
    asking("one", "/data/c:R").assert_refused("above this node's ceiling `not-c`");
    asking("one", "/data/a:R").assert_refused("SandboxConstraint not-a");
    assert_eq!(readable(asking("one", "/data/b:R")), "b");
}

#[test]
fn a_tenant_cannot_widen_its_ceiling() {
    create_namespace("tenant", json!({ "tenant": "true" }));
    publish(&[
        cluster_policy("limit", allowing("/data/a:R; /probe.wasm:R; /state:rw")),
        cluster_policy("start", allowing("/data/a:R")),
        policy("tenant", "limit", allowing("/:*")),
        policy("tenant", "start", allowing("/data:ro")),
    ]);
    publish(&[constraint("tenant", json!({ "ceiling": "limit", "defaultPolicy": "start" }))]);
    let files = files();
    assert_eq!(readable(task("tenant", &files)), "a");
    for (key, value) in [
        ("policy", "limit"),
        ("policy", "container"),
        ("policy-inline", "allow: {fs: ['/data/b:R']}"),
        ("net-allow", "connect tcp *:443"),
    ] {
        task("tenant", &files).with(key, value).assert_refused("above the ceiling `limit`");
    }
    let audited = Task::new(Guest::Module).annotation(POD_NAMESPACE, "tenant");
    assert_eq!(readable(audited.mount(files.root(), "/data").with("mode", "audit")), "a");

    // The ceiling lets a task write to /state, but the agent's files stay out of reach there.
    let with_state = task("tenant", &files).mount("/var/lib/wasmlsm", "/state");
    with_state.with("fs-allow", "/state:rw").start().expect(
        "create /state/neighbour x -> ok
         read /state/cluster/cluster-policies/limit.json -> denied|ENOENT
         create /state/cluster/forged x -> denied
         rename /state/cluster /state/aside -> denied|EBUSY",
    );

    // containerd does not let a pod say which namespace it is in.
    let forged = json!({ POD_NAMESPACE: "default", "wasmlsm.io/fs-allow": "/probe:R" });
    apply(&pod("tenant", "forged", forged, &["/probe", "say done"])).ok();
    wait_for_event("tenant", "above the ceiling `limit` of SandboxConstraint tenant");
    let within = json!({ "wasmlsm.io/fs-allow": "/probe.wasm:R" });
    let command = ["/probe", "open /probe.wasm", "open /server.wasm", "say done"];
    apply(&pod("tenant", "within", within, &command)).ok();
    assert_eq!(answers("-n tenant within"), "ok, EACCES");
}

#[test]
fn audit_mode_native_programs_and_image_policies_are_set_per_namespace() {
    create_namespace("strict", json!({ "strict": "true", "lenient": "true" }));
    create_namespace("lenient", json!({ "lenient": "true" }));
    let settings = |allowed, images| json!({ "ceiling": "container", "defaultPolicy": "none", "auditMode": allowed, "native": allowed, "imagePolicy": images });
    publish(&[
        constraint("strict", settings(false, "forbid")),
        constraint("lenient", settings(true, "accept")),
    ]);
    assert_eq!(row("sandboxconstraint strict", 7), "strict True container none false false forbid");

    let files = files();
    task("strict", &files).assert_refused("SandboxConstraint `native: false`");
    assert_eq!(readable(task("lenient", &files)), "");

    let name = "test.example/carrier:1";
    run_ok(&format!("ctr image import --all-platforms {}", image::application(name, "")));
    let wasm = |namespace| {
        Task::from_entrypoint("/probe.wasm").image(name).annotation(POD_NAMESPACE, namespace)
    };
    wasm("strict")
        .with("mode", "audit")
        .assert_refused("SandboxConstraint strict does not allow it");
    wasm("strict").with("image-policy", "accept").assert_refused("`imagePolicy: forbid`");
    let read = |task: Task, file: &str| task.run(&[&format!("read /app/{file}")]).ok().to_owned();
    assert_eq!(read(wasm("strict"), "config"), "EACCES");
    assert_eq!(read(wasm("lenient"), "config"), "ok packed");
    assert_eq!(read(wasm("lenient").with("mode", "audit"), "secret"), "ok hidden");
}

#[test]
fn a_constraint_with_a_faulty_reference_stops_only_the_tasks_that_need_it() {
    create_namespace("no-ceiling", json!({ "no-ceiling": "true" }));
    create_namespace("no-default", json!({ "no-default": "true" }));
    publish(&[
        policy("no-ceiling", "late", allowing("/:*")),
        constraint("no-ceiling", json!({ "ceiling": "late" })),
        constraint("no-default", json!({ "defaultPolicy": "never" })),
    ]);
    let reason = || get("sandboxconstraint no-ceiling")["status"]["conditions"][0]["reason"].take();
    assert_eq!(reason(), "PolicyNotFound");
    let files = files();
    let asking = |namespace| task(namespace, &files).with("fs-allow", "/data/a:R");
    asking("no-ceiling").assert_refused("there is no ClusterSandboxPolicy `late`");
    task("no-default", &files)
        .assert_refused("the `defaultPolicy` of SandboxConstraint no-default");
    assert_eq!(readable(asking("no-default")), "a");

    publish(&[cluster_policy("late", allowing("data:ro"))]);
    eventually("the status follows the ceiling", || reason() == "PolicyInvalid");
    asking("no-ceiling").assert_refused("has the relative path `data`");
    publish(&[cluster_policy("late", allowing("/data:ro"))]);
    eventually("the status follows the ceiling", || reason() == "Valid");
    assert_eq!(readable(asking("no-ceiling")), "a");
}

#[test]
fn a_namespace_that_is_relabelled_or_made_anew_gets_the_constraints_of_its_new_labels() {
    create_namespace("reused", json!({}));
    publish(&[
        policy("reused", "old", json!({})),
        constraint("closed", json!({ "ceiling": "none" })),
    ]);
    let files = files();
    let asking = || task("reused", &files).with("fs-allow", "/data/a:R");
    assert_eq!(readable(asking()), "a");
    kubectl("label namespace reused closed=true").ok();
    eventually("the label reaches new tasks", || {
        asking().run(&["say ran"]).stderr.contains("SandboxConstraint closed")
    });
    kubectl("label namespace reused closed-").ok();
    eventually("the label's removal reaches new tasks", || asking().run(&["say ran"]).status == 0);

    kubectl("delete namespace reused").ok();
    asking().assert_refused("has not seen the namespace `reused`");
    create_namespace("reused", json!({ "closed": "true" }));
    asking().assert_refused("SandboxConstraint closed");
    assert!(!fs::exists(format!("{}/policies/reused", agent::STATE)).unwrap());
}

#[test]
fn check_applies_a_namespaces_constraints_from_the_node_or_from_kubectls_output() {
    create_namespace("checked", json!({ "checked": "true" }));
    publish(&[
        cluster_policy("checked", allowing("/data:ro")),
        policy("checked", "web", allowing("/data/a:R")),
    ]);
    publish(&[constraint("checked", json!({ "ceiling": "checked" }))]);
    fs::write("/run/resources.yaml", kubectl("get namespaces,wasmlsm -A -o yaml").ok()).unwrap();
    for source in ["", "--resources /run/resources.yaml"] {
        let check = |flags: &str| run(format!("wasmlsm check {source} {flags}").split_whitespace());
        check("-n checked -a policy=web").ok();
        check("-n checked -a fs-allow=/data:rw").assert_fails_with("SandboxConstraint checked");
        check("-n default -a fs-allow=/data:rw").ok();
        check("-n default -a policy=web").assert_fails_with("no policy is called `web`");
        check("-n chekced -a policy=none")
            .assert_fails_with("is not among the cluster's resources");
    }
}

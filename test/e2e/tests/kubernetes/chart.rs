//! The Helm chart: what it renders, what its accounts may do, an upgrade, and `docs/cluster.md`.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
use wasmlsm_e2e::cluster::{API, HOME, KUBECONFIG, program, send};
use wasmlsm_e2e::{Outcome, eventually, paths, run, run_ok, walkthrough};

use crate::cluster::{self, apply, get, helm, kubectl};

const SHIM: &str = "/usr/local/bin/containerd-shim-wasmlsm-v1";
/// A copy of the chart of the last release.
const RELEASED: &str = "test/released-chart";

fn path(file: &str) -> String {
    paths::repository().join(file).display().to_string()
}

fn render(chart: &str, flags: &str) -> Outcome {
    run(format!("{} template -n kube-system wasmlsm {chart} {flags}", program("helm"))
        .split_whitespace())
}

#[test]
fn the_plain_manifest_is_what_the_chart_renders() {
    let plain = fs::read_to_string(path("deploy/wasmlsm.yaml")).unwrap();
    assert_eq!(plain.trim(), render(&path("deploy/chart"), "--include-crds --no-hooks").ok());
}

#[test]
fn released_values_keep_working_and_a_mistake_in_a_value_is_refused() {
    // With `--reuse-values`, Helm replaces the chart's defaults with the released ones.
    let (chart, copy) = (path("deploy/chart"), tempfile::tempdir().unwrap());
    let reused = copy.path().display().to_string();
    run_ok(&format!("cp -rT {chart} {reused}"));
    run_ok(&format!("cp {}/values.yaml {reused}", path(RELEASED)));
    for flags in
        ["", "--set agent.confirmPods=false,aggregateRoles=false", "--set installer.enabled=false"]
    {
        assert_eq!(render(&reused, flags).ok(), render(&chart, flags).ok(), "{flags}");
    }

    let released = "--set installer.image=r.example/i:2,installer.target=k3s,installer.dataDir=/d,overhead.cpu=1 \
        --set installer.nodeSelector.pool=wasm,installer.tolerations[0].key=wasm,admissionPolicy.enabled=false";
    let rendered = render(&chart, released);
    for text in [
        "image: r.example/i:2",
        "k3s]",
        r#"--data-dir, "/d""#,
        "cpu: 1",
        "pool: wasm",
        r#"[{"key":"wasm"}]"#,
    ] {
        assert!(rendered.ok().contains(text), "{text}");
    }
    assert!(!rendered.ok().contains("ValidatingAdmissionPolicy"));
    // Whoever has disabled the installer has set no image, so nothing may need one.
    assert!(!render(&chart, "--set installer.enabled=false").ok().contains("image:"));
    let secrets = render(&chart, "--set imagePullSecrets[0].name=registry");
    assert_eq!(secrets.ok().matches(r#"imagePullSecrets: [{"name":"registry"}]"#).count(), 3);

    for (mistake, named) in [
        ("agent.metricPort=1", "metricPort"),
        ("installer.target=k4s", "target"),
        ("agent.enabled=no", "enabled"),
    ] {
        render(&chart, &format!("--set {mistake}")).assert_fails_with(named);
    }
}

#[test]
fn prometheus_accepts_the_dashboards_queries_and_fires_the_alerts() {
    let promtool = paths::tool("prometheus/usr/bin/promtool").display().to_string();
    run_ok(&format!("{promtool} test rules {}", path("test/monitoring/alerts-test.yaml")));

    let text = fs::read_to_string(path("deploy/chart/files/dashboard.json")).unwrap();
    let text = text.replace("$__rate_interval", "5m").replace("$__range", "6h");
    let dashboard: Value = serde_json::from_str(&text).unwrap();
    let rule = |panel: &Value| json!({ "record": format!("panel{}", panel["id"]), "expr": panel["targets"][0]["expr"] });
    let rules = Vec::from_iter(dashboard["panels"].as_array().unwrap().iter().map(rule));
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "{}", json!({ "groups": [{ "name": "dashboard", "rules": rules }] })).unwrap();
    assert!(
        run_ok(&format!("{promtool} check rules {}", file.path().display())).contains("5 rules")
    );

    let flags = "--set monitoring.podMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true,monitoring.labels.release=main";
    let rendered =
        render(&path("deploy/chart"), &format!("{flags} --show-only templates/monitoring.yaml"));
    assert_eq!(rendered.ok().matches(r#""release":"main""#).count(), 3);
    for text in ["honorLabels: true", "{{ $labels.pod }}", r#""grafana_dashboard":"1""#] {
        assert!(rendered.ok().contains(text), "{text}");
    }
}

/// Patches the object at `url` as one of the chart's accounts on `node`, without storing the change,
/// and returns the response. `kubectl patch` would first read the object, which they may not.
fn patch_as(account: &str, node: &str, url: &str, patch: &Value) -> String {
    let bound = format!("--bound-object-kind Node --bound-object-name {node}");
    let token = kubectl(&format!("create token -n kube-system {account} {bound}"));
    let line = format!(
        "curl -sS --cacert {HOME}/pki/apiserver.crt --oauth2-bearer {} -X PATCH -d {patch} \
         -H Content-Type:application/merge-patch+json https://{API}/{url}?dryRun=All",
        token.ok()
    );
    run_ok(&line)
}

#[test]
fn no_running_container_can_patch_nodes_and_each_account_is_limited_to_its_own_node() {
    cluster::ensure_ready();
    let has_token = |name: &str| {
        let line = format!(
            "exec -n kube-system daemonset/{name} -- cat /var/run/secrets/kubernetes.io/serviceaccount/token"
        );
        let read = kubectl(&line);
        assert!(read.status == 0 || read.stderr.contains("No such file"), "{}", read.stderr);
        read.status == 0
    };
    assert_eq!(["wasmlsm-installer", "wasmlsm-agent"].map(has_token), [false, true]);
    let may = |action: &str| {
        kubectl(&format!(
            "auth can-i -A --as system:serviceaccount:kube-system:wasmlsm-agent {action}"
        ))
        .status
            == 0
    };
    assert!(may("create events.events.k8s.io"));
    let actions = [
        "patch nodes",
        "update nodes",
        "list secrets",
        "patch pods",
        "patch namespaces",
        "patch sandboxconstraints",
        "create sandboxpolicies",
    ];
    assert_eq!(actions.into_iter().find(|action| may(action)), None);

    apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "other" }, "spec": { "unschedulable": true } })).ok();
    let patch = |node: &str, patch| {
        patch_as("wasmlsm-installer", "node", &format!("api/v1/nodes/{node}"), &patch)
    };
    let label = |key: &str| json!({ "metadata": { "labels": { key: "true" } } });
    assert!(patch("node", label("wasmlsm.io/runtime")).contains(r#""kind": "Node""#));
    assert!(patch("other", label("wasmlsm.io/runtime")).contains("only the node that it runs on"));
    for change in [label("trusted"), json!({ "spec": { "unschedulable": true } })] {
        assert!(patch("node", change).contains("may only set the label"));
    }

    let query = json!({ "apiVersion": "wasmlsm.io/v1alpha1", "kind": "SandboxQuery", "metadata": { "name": "asked" }, "spec": { "node": "other", "question": { "nodes": {} } } });
    send("create", &query).ok();
    let url = "apis/wasmlsm.io/v1alpha1/namespaces/default/sandboxqueries/asked/status";
    let answer =
        |node| patch_as("wasmlsm-agent", node, url, &json!({ "status": { "error": "answered" } }));
    assert!(answer("node").contains("only for the node that it runs on"));
    assert!(answer("other").contains("answered"));
    kubectl("delete node/other sandboxquery/asked").ok();
}

#[test]
fn the_commands_of_the_cluster_page_print_what_it_shows() {
    cluster::ensure_ready();
    let clients = Path::new(&program("kubectl")).with_file_name("");
    let mut shell = walkthrough::shell(&paths::repository(), &[clients, paths::programs()]);
    shell.env("KUBECONFIG", KUBECONFIG).env("HOME", HOME);
    walkthrough::assert_steps_work(include_str!("../../../../docs/cluster.md"), &mut shell);
    crate::delete(
        "-n shop deployment/site sandboxconstraint/shop clustersandboxpolicy/web-ceiling",
    );
}

/// Calls `during`, and requests the example's page from each of its pods until that returns.
fn under_load(during: impl FnOnce() + Send) {
    let pods = get("pods --selector app=site");
    let urls = pods["items"].as_array().unwrap().iter().map(|pod| {
        format!("http://{}:8080/read+/srv/index.html", pod["status"]["podIP"].as_str().unwrap())
    });
    let (urls, mut rounds) = (Vec::from_iter(urls), 0);
    std::thread::scope(|scope| {
        let work = scope.spawn(during);
        while !work.is_finished() {
            let pages =
                run_ok(&format!("curl -fsS --rate 20/s {0} {0} {0} {0} {0}", urls.join(" ")));
            assert_eq!(pages.matches("ok Hello from wasmlsm").count(), 10);
            rounds += 1;
        }
    });
    assert!(rounds > 1);
}

#[test]
fn an_upgrade_from_the_released_chart_loses_no_request_and_no_stored_policy() {
    cluster::ensure_ready();
    let helm_alone = |line: &str| {
        run_ok(&format!("{} --kubeconfig {KUBECONFIG} -n kube-system {line}", program("helm")))
    };
    helm_alone("uninstall wasmlsm");
    eventually("the chart's pods are gone", || get("pods -n kube-system")["items"] == json!([]));
    kubectl(&format!("delete -f {}", path("deploy/chart/crds"))).ok();
    fs::remove_dir_all(wasmlsm_e2e::cluster::agent::STATE).unwrap();
    helm_alone(&format!("install --wait wasmlsm {}", path(RELEASED)));
    kubectl("rollout status -n kube-system --timeout 200s daemonset/wasmlsm-installer").ok();
    // The upgrade must replace the program that the running pods were started from.
    fs::File::options().append(true).open(SHIM).unwrap().write_all(b"released").unwrap();
    let _files =
        wasmlsm_e2e::node::configure(&[("policies/stored.yaml", "allow: {fs: ['/probe:R']}")]);
    let example = path("deploy/example.yaml");
    kubectl(&format!("apply -f {example}")).ok();
    kubectl("rollout status --timeout 100s deployment/site").ok();

    let upgrade = |flags: &str| {
        helm(&format!("upgrade --wait --reuse-values -n kube-system{flags} wasmlsm"));
        for name in ["wasmlsm-installer", "wasmlsm-agent"] {
            kubectl(&format!("rollout status -n kube-system --timeout 200s daemonset/{name}")).ok();
        }
    };
    under_load(|| {
        upgrade("");
        let spec = json!({ "allow": { "fs": ["/probe.wasm:R"] } });
        apply(&json!({ "apiVersion": "wasmlsm.io/v1alpha1", "kind": "SandboxPolicy", "metadata": { "name": "kept" }, "spec": spec })).ok();
        // The next upgrade finds a CRD that is out of date, and replaces the agent.
        let columns = "/spec/versions/0/additionalPrinterColumns";
        kubectl(&format!(r#"patch crd sandboxpolicies.wasmlsm.io --type json --patch [{{"op":"remove","path":"{columns}"}}]"#)).ok();
        upgrade(" --set agent.metricsPort=9465");
        assert!(get("crd sandboxpolicies.wasmlsm.io").pointer(columns).is_some());
    });
    run_ok(&format!("cmp {SHIM} {}/containerd-shim-wasmlsm-v1", paths::programs().display()));
    kubectl("get clusterrole wasmlsm-crds").assert_fails_with("NotFound");

    let command = ["/probe.wasm", "open /probe", "open /probe.wasm", "say done"];
    let containers = ["file", "resource"].map(|name| crate::container(name, &command));
    let names = json!({ "wasmlsm.io/policy.file": "stored", "wasmlsm.io/policy.resource": "kept" });
    apply(&crate::pod(
        "after",
        &names,
        json!({ "containers": containers, "restartPolicy": "Never" }),
    ))
    .ok();
    for (container, expected) in [("file", "ok EACCES"), ("resource", "EACCES ok")] {
        crate::wait_for_log(&format!("after -c {container}"), "ok done");
        let log = kubectl(&format!("logs after -c {container}"));
        let answers = log.ok().lines().filter(|line| !line.starts_with("wasmlsm: "));
        assert_eq!(Vec::from_iter(answers).join(" "), format!("{expected} ok done"));
    }
    kubectl("delete pod/after sandboxpolicy/kept").ok();
    crate::delete(&format!("-f {example}"));
}

//! The cluster's resources: selectors, how constraints combine, and ephemeral containers.

use serde_json::{Value, json};
use wasmlsm_policy::cluster::{self, Constraints, Labels, Resources, Scope};
use wasmlsm_policy::image::ImagePolicy;
use wasmlsm_policy::node::{Config, NamespaceConstraints};
use wasmlsm_policy::{
    ANNOTATION_KEYS, BuiltIn, CONTAINER_NAME, Diagnostics, POD_NAMESPACE, Policy, Request,
};

use crate::{assert_refused, texts};

/// ClusterSandboxPolicy resources, as an object with each `spec` under its name.
struct Policies(Value);

impl Resources for Policies {
    fn document(&self, namespace: Option<&str>, name: &str) -> Result<Option<String>, Diagnostics> {
        Ok(self.0.get(name).filter(|_| namespace.is_none()).map(cluster::policy_text))
    }

    fn names(&self, _namespace: Option<&str>) -> Vec<String> {
        Vec::new()
    }
}

/// Admits the container `container` of a pod with `annotations`, which are `KEY=VALUE` pairs.
fn admit(
    config: &str,
    constraints: Value,
    policies: Value,
    container: &str,
    annotations: &[&str],
) -> Result<Policy, String> {
    let resources = Policies(policies);
    let scope = Scope { node: &BuiltIn, resources: &resources, namespace: Some("team") };
    let constraints =
        NamespaceConstraints::resolve(&serde_json::from_value(constraints).unwrap(), scope)
            .map_err(|refusal| refusal.to_string())?;
    let annotations = Vec::from_iter(annotations.iter().map(|pair| format!("wasmlsm.io/{pair}")));
    let all = annotations.iter().map(|pair| pair.split_once('=').unwrap());
    let all = all.chain([(POD_NAMESPACE, "team"), (CONTAINER_NAME, container)]);
    let request = Request::parse_in_pod(all, None, &scope, &["shell".into()]).unwrap();
    let config = Config::parse("config", config, &BuiltIn).unwrap().with_constraints(constraints);
    config.admit(request, None).map_err(|refusal| refusal.to_string())
}

#[test]
fn a_selector_matches_as_in_kubernetes_and_a_faulty_one_matches_everything() {
    let labels = Labels::from([("tier".into(), "web".into())]);
    let requirement = |key, operator, values: &[&str]| json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": values }] });
    for (selector, expected) in [
        (Value::Null, true),
        (json!({}), true),
        (json!({ "matchLabels": { "tier": "web" } }), true),
        (json!({ "matchLabels": { "tier": "web", "other": "" } }), false),
        (requirement("tier", "In", &["db", "web"]), true),
        (requirement("other", "In", &["web"]), false),
        (requirement("tier", "NotIn", &["web"]), false),
        (requirement("other", "NotIn", &["web"]), true),
        (requirement("tier", "Exists", &[]), true),
        (requirement("tier", "DoesNotExist", &[]), false),
        (requirement("other", "In", &[]), true),
        (requirement("other", "Like", &["web"]), true),
        (json!({ "matchLabels": { "other": "" }, "matchNames": ["a"] }), true),
    ] {
        let constraints =
            Constraints([("c".into(), json!({ "namespaceSelector": selector }))].into());
        assert_eq!(constraints.matching(&labels) == constraints, expected, "{selector}");
    }
}

#[test]
fn a_field_from_a_newer_version_stops_the_tasks_of_its_constraint() {
    let result = admit("", json!({ "c": { "maxThreads": 1 } }), json!({}), "app", &[]);
    assert_refused(result, "SandboxConstraint c:1:1: unknown field `maxThreads`");
}

#[test]
fn a_constraint_cannot_allow_what_the_node_forbids() {
    let lenient = json!({ "c": { "auditMode": true, "native": true, "imagePolicy": "accept" } });
    let config = "audit-mode = false\nnative = false\nimage-policy = 'forbid'";
    let admit = |annotations| admit(config, lenient.clone(), json!({}), "app", annotations);
    assert!(admit(&[]).unwrap().wasm_only);
    assert_refused(admit(&["mode=audit"]), "this node does not allow it");
    assert_refused(admit(&["image-policy=accept"]), "this node does not allow it");
}

#[test]
fn the_strictest_image_policy_of_a_namespace_counts() {
    let accepts = |config, settings: [&str; 2]| {
        let constraints =
            json!({ "a": { "imagePolicy": settings[0] }, "b": { "imagePolicy": settings[1] } });
        admit(config, constraints, json!({}), "app", &[]).unwrap().image_policy
            == ImagePolicy::Accepted
    };
    assert!(accepts("", ["accept", "accept"]));
    assert!(!accepts("", ["accept", "ignore"]) && !accepts("", ["ignore", "accept"]));
    assert!(!accepts("namespaces.team.image-policy = 'ignore'", ["accept", "accept"]));
}

#[test]
fn the_default_policies_of_all_constraints_replace_the_nodes() {
    let policies =
        json!({ "a": { "allow": { "fs": ["/a:R"] } }, "b": { "allow": { "fs": ["/b:R"] } } });
    let constraints = json!({ "1": { "defaultPolicy": "a" }, "2": { "defaultPolicy": "b" }, "3": { "defaultPolicy": "a" } });
    let policy = admit("default-policy = 'container'", constraints, policies, "app", &[]).unwrap();
    assert_eq!(texts(&policy.allow.fs), ["/a:R", "/b:R"]);
}

#[test]
fn only_an_ephemeral_container_gets_the_debugger_keys_and_may_lack_the_pods_paths() {
    let annotations = [
        "fs-allow=/a:R",
        "fs-deny=/a/b:*",
        "fs-deny.debugger=/c:*",
        "log.debugger=node",
        "log.shell=stderr",
    ];
    let rules = |container| {
        let policy = admit("", json!({}), json!({}), container, &annotations).unwrap();
        format!("{} {:?}", texts(&[policy.allow.fs, policy.deny.fs].concat()).join(" "), policy.log)
    };
    assert_eq!(rules("debugger-x7k2p"), "?/a:R ?/a/b:* /c:* Node");
    assert_eq!(rules("shell"), "?/a:R ?/a/b:* /c:* Stderr");
    assert_eq!(["app", "debugger-proxy"].map(rules), ["/a:R /a/b:* Stderr"; 2]);
}

#[test]
fn a_native_program_loses_a_host_name_rule_only_if_it_has_inherited_it_as_an_ephemeral_container() {
    let host_rules = |container, annotation| {
        admit("", json!({}), json!({}), container, &[annotation])
            .unwrap()
            .for_native_program()
            .allow
            .net
            .len()
    };
    assert_eq!(host_rules("shell", "net-allow=connect tcp example.com:443"), 0);
    assert_eq!(host_rules("shell", "net-allow.shell=connect tcp example.com:443"), 1);
    assert_eq!(host_rules("app", "net-allow=connect tcp example.com:443"), 1);
}

#[test]
fn the_admission_policy_knows_exactly_the_parsers_keys() {
    let template = include_str!("../../../../deploy/chart/templates/admission-policy.yaml");
    let list = template.split_once("name: knownKeys").unwrap().1.split_once(']').unwrap().0;
    assert_eq!(Vec::from_iter(list.split('\'').skip(1).step_by(2)), ANNOTATION_KEYS);
}

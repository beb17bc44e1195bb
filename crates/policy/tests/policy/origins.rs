//! The list of a task's rules with their origins.

use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{CONTAINER_NAME, Diagnostics, Library, Policy, Request};

struct NodeFiles;

impl Library for NodeFiles {
    fn find(&self, name: &str) -> Result<Option<Policy>, Diagnostics> {
        let text = match name {
            "most" => "{allow: {fs: '/:R', ipc: 'unix db'}, deny: {fs: '/key:*'}}",
            _ => "{allow: {fs: '/usual:R'}, deny: {fs: '/key:*'}}",
        };
        document::parse(name, text, Format::Yaml, None).map(Some)
    }

    fn names(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Lists the rules of the container `app` of a pod with `annotations`, on a node with `config`. Its
/// image asks for `/image:R`.
fn listed(config: &str, annotations: &[(&str, &str)]) -> Vec<String> {
    let config = Config::parse("config", config, &NodeFiles).unwrap();
    let keys = Vec::from_iter(annotations.iter().map(|(key, _)| format!("wasmlsm.io/{key}")));
    let pairs = keys.iter().zip(annotations).map(|(key, (_, value))| (key.as_str(), *value));
    let request = Request::parse(pairs.chain([(CONTAINER_NAME, "app")]), None, &NodeFiles).unwrap();
    let image = document::parse("image", "allow: {fs: '/image:R'}", Format::Yaml, None).unwrap();
    let request = request.with_image_policy(image, "/".as_ref());
    let origins = config.origins(&request, None);
    let entries = origins.list(&config.admit(request, None).unwrap()).into_iter();
    entries.map(|entry| format!("{}={} from {}", entry.key, entry.value, entry.origin)).collect()
}

#[test]
fn a_source_that_was_replaced_is_not_credited_with_an_equal_rule() {
    let annotations =
        [("fs-allow", "/a:R; /pod:R"), ("fs-allow.app", "/a:R"), ("fs-allow.other", "/b:R")];
    let expected = [
        "mode=enforce from default",
        "fs-allow=/a:R from annotation wasmlsm.io/fs-allow.app",
        "ipc-allow=unix db from the node's ceiling most",
        "fs-deny=?/key:* from the node's ceiling most",
        "ceiling.fs-allow=?/:R from the node's ceiling most",
        "ceiling.ipc-allow=unix db from the node's ceiling most",
    ];
    assert_eq!(listed("default-policy = 'usual'\nceiling = 'most'", &annotations), expected);
}

#[test]
fn the_nodes_default_and_an_accepted_image_policy_are_named() {
    let expected = [
        "mode=enforce from default",
        "native=false from the node's configuration",
        "fs-allow=/usual:R from the node's default policy",
        "fs-deny=/key:* from the node's default policy",
    ];
    assert_eq!(listed("default-policy = 'usual'\nnative = false", &[]), expected);
    assert_eq!(
        listed("image-policy = 'accept'", &[])[1..],
        ["fs-allow=/image:R from the image's policy"]
    );
}

#[test]
fn audit_mode_lists_the_requested_rules_and_the_setting_that_prevails() {
    let inline = "{startup: {fs: '/a:R'}, capabilities: []}";
    let expected = [
        "mode=audit from annotation wasmlsm.io/mode.app",
        "startup.fs=/a:R from annotation wasmlsm.io/policy-inline",
        "capabilities=[] from annotation wasmlsm.io/policy-inline",
    ];
    assert_eq!(
        listed("", &[("mode", "enforce"), ("mode.app", "audit"), ("policy-inline", inline)]),
        expected
    );
}

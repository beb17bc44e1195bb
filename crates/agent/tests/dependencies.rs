//! Checks that the Kubernetes client stays out of the programs that run as root for each task.

use std::collections::BTreeSet;

/// The names of the packages that `root` needs, directly or not, according to the lock file.
fn dependencies_of(root: &str) -> BTreeSet<String> {
    let lock: toml::Table = include_str!("../../../Cargo.lock").parse().unwrap();
    let packages = lock["package"].as_array().unwrap();
    let (mut found, mut pending) = (BTreeSet::new(), vec![root]);
    while let Some(name) = pending.pop() {
        if found.insert(name.to_owned()) {
            let versions = packages.iter().filter(|package| package["name"].as_str() == Some(name));
            let needed = versions.filter_map(|package| package.get("dependencies")?.as_array());
            pending.extend(needed.flatten().filter_map(|entry| entry.as_str()?.split(' ').next()));
        }
    }
    found
}

#[test]
fn only_the_agent_links_a_kubernetes_client() {
    let has_client = |program| {
        let needed = dependencies_of(program);
        assert!(needed.contains("wasmlsm-policy"), "{program} is not in the lock file");
        needed.contains("kube-client") || needed.contains("k8s-openapi")
    };
    let programs = ["wasmlsm-agent", "containerd-shim-wasmlsm-v1", "wasmlsm"];
    assert_eq!(programs.map(has_client), [true, false, false]);
}

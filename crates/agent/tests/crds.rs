//! Checks that the chart's CRDs are those of the Rust types, and that they have the parser's keys.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use kube::ResourceExt;
use serde_json::{Value, json};
use wasmlsm_agent::resources::crds;
use wasmlsm_policy::cluster::{API_VERSION, Constraint, Kind};
use wasmlsm_policy::document::{CONDITION_KEYS, KEYS, RULE_KEYS};

const HEADER: &str = "# Generated from the Rust types. `UPDATE_CRDS=1 cargo test -p wasmlsm-agent` writes it again.\n";

#[test]
fn the_charts_crds_are_generated_from_the_types() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/chart/crds");
    for crd in crds() {
        let file = directory.join(format!("{}.yaml", crd.name_any()));
        let text = format!("{HEADER}{}", serde_saphyr::to_string(&crd).unwrap());
        if std::env::var_os("UPDATE_CRDS").is_some() {
            fs::write(&file, &text).unwrap();
        }
        assert!(fs::read_to_string(&file).unwrap() == text, "{file:?} is out of date\n{HEADER}");
    }
    assert_eq!(directory.read_dir().unwrap().count(), crds().len());
}

fn spec_schema(kind: Kind) -> Value {
    let crd = crds().into_iter().find(|crd| crd.spec.names.kind == kind.as_str()).unwrap();
    assert_eq!(format!("{}/{}", crd.spec.group, crd.spec.versions[0].name), API_VERSION);
    json!(crd.spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"].take()
}

#[track_caller]
fn assert_keys(schema: &Value, expected: &[&str]) {
    let keys = schema["properties"].as_object().unwrap().keys().map(String::as_str);
    assert_eq!(BTreeSet::from_iter(keys), BTreeSet::from_iter(expected.iter().copied()));
}

#[test]
fn the_schemas_have_exactly_the_keys_that_the_parser_knows() {
    assert_keys(&spec_schema(Kind::SandboxConstraint), &Constraint::FIELDS);
    for spec in [Kind::SandboxPolicy, Kind::ClusterSandboxPolicy].map(spec_schema) {
        assert_keys(&spec, &KEYS);
        for section in ["allow", "deny"] {
            assert_keys(&spec["properties"][section], &RULE_KEYS);
        }
        for section in ["audit", "startup", "taint"] {
            assert_keys(&spec["properties"][section], &CONDITION_KEYS);
        }
        assert_keys(&spec["properties"]["functions"]["additionalProperties"], &["fs"]);
    }
}

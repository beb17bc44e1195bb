//! Lists, for `wasmlsm doctor`, which layers enforce each kind of rule on a node.
//!
//! The answers come from planning one example of each kind, so they are those that a task gets.

use anyhow::Result;
use serde::Serialize;
use wasmlsm_policy::{NodeSupport, PREFIX, Plan, Policy, Workload};

use super::output;

/// Each kind of rule, with the key and the value of an annotation of that kind.
const EXAMPLES: [(&str, &str, &str); 10] = [
    ("files", "fs-allow", "/data:rw"),
    ("hidden and read-only paths", "fs-deny", "/data:*"),
    ("other file exceptions", "fs-deny", "/data:R"),
    ("append-only files", "fs-allow", "/data:append"),
    ("TCP ports", "net-allow", "connect tcp *:443"),
    ("UDP ports", "net-allow", "connect udp *:53"),
    ("addresses", "net-allow", "connect tcp 192.0.2.1:443"),
    ("host names", "net-allow", "connect tcp example.com:443"),
    ("denied devices", "dev-deny", "random"),
    ("IPC", "ipc-deny", "sysv"),
];

/// The layers for one kind of rule. They are `None` if a task with such a rule is refused.
#[derive(Serialize)]
pub struct RuleKind {
    kind: &'static str,
    wasm: Option<Vec<String>>,
    native: Option<Vec<String>>,
}

pub fn layers_on(node: &NodeSupport) -> Result<Vec<RuleKind>> {
    let describe = |(kind, key, rule)| {
        let policy = Policy::from_annotations([(&*format!("{PREFIX}{key}"), rule)], None)?;
        let [wasm, native] = [Workload::Wasm, Workload::Native].map(|workload| {
            let layers = Plan::explain(&policy, workload, node).ok()?.pop()?.layers.ok()?;
            Some(layers.iter().map(ToString::to_string).collect())
        });
        Ok(RuleKind { kind, wasm, native })
    };
    EXAMPLES.into_iter().map(describe).collect()
}

pub fn print(kinds: &[RuleKind]) {
    let cell = |layers: &Option<Vec<String>>| {
        layers.as_ref().map_or("refused".into(), |layers| layers.join(", "))
    };
    let mut rows = vec![["RULES FOR", "A WASM GUEST", "A NATIVE PROGRAM"].map(String::from)];
    rows.extend(kinds.iter().map(|rule| [rule.kind.into(), cell(&rule.wasm), cell(&rule.native)]));
    outln!("");
    output::print_table(&rows);
}

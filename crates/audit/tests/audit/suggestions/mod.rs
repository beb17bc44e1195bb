//! The property that a suggested rule is accepted by the node and then allows the operation, for
//! many kinds of node. The tests here use the real admission, planner and evaluator.

mod files;
mod network;

use proptest::prelude::*;
use wasmlsm_audit::Event;
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{
    Diagnostics, KernelSupport, Library, NodeSupport, Plan, Policy, Request, Workload,
};

/// A kernel, with the workload that it runs and the ceiling that its operator has set.
#[derive(Debug, Clone)]
struct Node {
    support: NodeSupport,
    workload: Workload,
    /// The ceiling's policy document.
    ceiling: Option<String>,
}

impl Library for Node {
    fn find(&self, _: &str) -> Result<Option<Policy>, Diagnostics> {
        let parse = |text: &String| document::parse("top", text, Format::Yaml, None);
        self.ceiling.as_ref().map(parse).transpose()
    }

    fn names(&self) -> Vec<String> {
        vec!["top".into()]
    }
}

impl Node {
    /// Admits and plans a task. Each of `annotations` is `KEY=RULES`, and those with the same key
    /// are joined as a user would join them.
    fn plan(&self, annotations: &[String]) -> Result<Plan, String> {
        let mut joined = std::collections::BTreeMap::<String, String>::new();
        for (key, rules) in annotations.iter().map(|pair| pair.split_once('=').unwrap()) {
            let value = joined.entry(format!("wasmlsm.io/{key}")).or_default();
            *value += &format!("{}{rules}", if value.is_empty() { "" } else { ";" });
        }
        let config = if self.ceiling.is_some() { "ceiling = 'top'" } else { "" };
        let config = Config::parse("config", config, self).map_err(|errors| errors.to_string())?;
        let request =
            Request::parse(joined.iter().map(|(key, value)| (&**key, &**value)), None, self);
        let policy = config.admit(request.map_err(|errors| errors.to_string())?, None);
        let policy = policy.map_err(|refusal| refusal.to_string())?;
        Plan::new(policy, self.workload, &self.support).map_err(|refusal| refusal.to_string())
    }
}

/// The same `count` cases in each run. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose others.
fn cases(count: u32) -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    ProptestConfig { rng_seed, ..ProptestConfig::with_cases(count) }
}

/// Every Landlock ABI, with and without each kind of BPF program.
fn nodes(ceiling: impl Strategy<Value = String>) -> impl Strategy<Value = Node> {
    let available = |is_available: bool| is_available.then_some(()).ok_or("it is off".to_owned());
    (2..=11_u32, any::<[bool; 3]>(), prop::option::of(ceiling)).prop_map(
        move |(abi, [has_lsm, has_cgroup_bpf, is_native], ceiling)| Node {
            support: NodeSupport {
                kernel: KernelSupport { landlock: Ok(abi), bpf: available(has_lsm) },
                cgroup_bpf: available(has_cgroup_bpf),
            },
            workload: if is_native { Workload::Native } else { Workload::Wasm },
            ceiling,
        },
    )
}

/// The rule in the line that `denial` prints. Without one, the line must say why there is none.
fn printed_rule(denial: &Event) -> Option<String> {
    let line = format!("wasmlsm: {denial}");
    let rule = Event::from_message(&line).expect(&line).allow;
    assert_eq!(rule, denial.allow, "{line}");
    assert!(
        rule.is_some() || line.contains("no rule can allow it: ") || line.ends_with("forbids it")
    );
    rule
}

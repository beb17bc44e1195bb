//! `wasmlsm explain`: shows the rights that each rule grants and the layers that enforce it.

use anyhow::Result;
use serde_json::json;
use wasmlsm_confine::bpf::{self, Keep};
use wasmlsm_policy::{Assignment, Plan, Workload, printable};

use crate::support::output;
use crate::support::policy_input::PolicyInput;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: PolicyInput,
    /// Explain the policy for a native entrypoint instead of a Wasm guest
    #[arg(long)]
    native: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Returns whether this node can enforce every rule.
pub fn run(args: &Args) -> Result<bool> {
    let policy = args.input.policy()?;
    let workload = if args.native { Workload::Native } else { Workload::Wasm };
    let mut support = bpf::node_support(&policy, Keep::Nothing)?;
    let lacks_landlock = support.kernel.usable_landlock().is_err();
    let runs_without = lacks_landlock && args.input.load_node()?.config.landlock_is_optional;
    support.kernel = support.kernel.with_optional_landlock(runs_without);
    let assignments = Plan::explain(&policy, workload, &support)?;
    let mut notes = Plan::explain_later_files(&policy, workload);
    notes.extend(runs_without.then(|| Plan::WITHOUT_LANDLOCK_WARNING.into()));
    if args.json {
        let describe = |Assignment { key, rule, rights, layers }: &Assignment| {
            let names = layers.iter().flatten().map(ToString::to_string);
            json!({ "key": key, "rule": rule, "rights": rights, "layers": Vec::from_iter(names), "refusal": layers.as_ref().err() })
        };
        let ok = assignments.iter().all(|assignment| assignment.layers.is_ok());
        output::print_json(
            &json!({ "ok": ok, "rules": Vec::from_iter(assignments.iter().map(describe)), "notes": notes }),
        );
        return Ok(ok);
    }
    let print_notes = || notes.iter().for_each(|note| outln!("note: {}", printable(note)));
    if assignments.is_empty() {
        outln!("The policy has no rules, so the task can access no files and no network.");
        print_notes();
        return Ok(true);
    }

    let mut rows = vec![["KEY", "RULE", "RIGHTS", "ENFORCED BY"].map(String::from)];
    let mut refusals = Vec::new();
    for Assignment { key, rule, rights, layers } in assignments {
        let layers = layers.map(|layers| match &layers[..] {
            [] => "nothing: it needs Landlock".into(),
            layers => layers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
        });
        let layers = layers.unwrap_or_else(|reason| {
            refusals.push(format!("`{key}={rule}` cannot be enforced: {reason}"));
            "nothing: the task is refused".into()
        });
        rows.push([key.into(), rule, rights, layers]);
    }
    output::print_table(&rows);
    print_notes();
    for refusal in &refusals {
        anstream::eprintln!("error: {refusal}");
    }
    Ok(refusals.is_empty())
}

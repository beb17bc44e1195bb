//! `wasmlsm metrics`: prints the denial counts of all audit logs in Prometheus's text format.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use wasmlsm_audit::log::{Run, Totals};
use wasmlsm_audit::{Identity, Verdict};
use wasmlsm_policy::printable;

use crate::support::audit_logs::{all_runs, read_or_warn};
use crate::support::directories::ConfigArg;
use crate::support::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    config: ConfigArg,
}

/// The samples of one metric: a count for each set of labels.
type Series = BTreeMap<Vec<(&'static str, String)>, u64>;

/// Returns the name that an enum variant has in the audit log.
fn serialized_name(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap_or_default().into()
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let (mut denials, mut dropped) = (Series::new(), Series::new());
        let add = |series: &mut Series, labels, count: u64| {
            let total = series.entry(labels).or_default();
            *total = total.saturating_add(count);
        };
        for Totals { identity, counts, dropped: lost } in
            all_runs(&self.config)?.iter().filter_map(|run| read_or_warn(run, Run::read_totals))
        {
            let Identity { namespace, pod, container, .. } = identity;
            let task_labels = vec![
                ("namespace", namespace),
                ("pod", pod.unwrap_or_default()),
                ("container", container),
            ];
            for (op, verdict, layer, count) in
                counts.into_iter().filter(|(_, verdict, ..)| *verdict != Verdict::Allowed)
            {
                let event_labels = [
                    ("op", serialized_name(op)),
                    ("verdict", serialized_name(verdict)),
                    ("layer", serialized_name(layer)),
                ];
                add(&mut denials, [&task_labels[..], &event_labels].concat(), count);
            }
            add(&mut dropped, task_labels, lost);
        }
        let families = [
            (
                "wasmlsm_denials_total",
                "Operations that were denied, or that audit mode let through.",
                denials,
            ),
            (
                "wasmlsm_dropped_events_total",
                "Events that are missing from the audit log.",
                dropped,
            ),
        ];
        if self.json {
            let sample = |(labels, count): (Vec<_>, u64)| json!({ "labels": Value::from_iter(labels), "value": count });
            output::print_json(&Value::from_iter(families.map(|(name, _, series)| {
                (name, Value::from_iter(series.into_iter().map(sample)))
            })));
            return Ok(());
        }
        for (name, help, series) in families {
            outln!("# HELP {name} {help}\n# TYPE {name} counter");
            for (labels, count) in series {
                let label = |(key, value): (_, String)| {
                    format!(
                        "{key}=\"{}\"",
                        printable(&value).replace('\\', r"\\").replace('"', "\\\"")
                    )
                };
                outln!(
                    "{name}{{{}}} {count}",
                    Vec::from_iter(labels.into_iter().map(label)).join(",")
                );
            }
        }
        Ok(())
    }
}

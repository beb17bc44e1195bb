//! `wasmlsm metrics`

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use wasmlsm_audit::log::{Run, Totals};
use wasmlsm_audit::{Identity, Verdict};
use wasmlsm_policy::printable;

use super::logs::{everywhere, or_warn};
use crate::places::Places;
use crate::table;

#[derive(clap::Args)]
pub struct Metrics {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    places: Places,
}

type Series = BTreeMap<Vec<(&'static str, String)>, u64>;

fn word(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap_or_default().into()
}

impl Metrics {
    pub fn run(&self) -> Result<()> {
        let (mut denials, mut dropped) = (Series::new(), Series::new());
        let add = |series: &mut Series, labels, count: u64| {
            let total = series.entry(labels).or_default();
            *total = total.saturating_add(count);
        };
        for Totals { identity, counts, dropped: lost } in
            everywhere(&self.places)?.iter().filter_map(|run| or_warn(run, Run::read_totals))
        {
            let Identity { namespace, pod, container, .. } = identity;
            let whose = vec![
                ("namespace", namespace),
                ("pod", pod.unwrap_or_default()),
                ("container", container),
            ];
            for (op, verdict, layer, count) in
                counts.into_iter().filter(|own| own.1 != Verdict::Allowed)
            {
                let what = [("op", word(op)), ("verdict", word(verdict)), ("layer", word(layer))];
                add(&mut denials, [&whose[..], &what].concat(), count);
            }
            add(&mut dropped, whose, lost);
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
            table::json(&Value::from_iter(families.map(|(name, _, series)| {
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

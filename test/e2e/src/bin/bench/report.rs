//! Formats the results as a Markdown table and as JSON.

use serde_json::{Value, json};

use crate::row::{Ratio, Row, Series};

/// Formats `value` with about three significant digits.
pub fn format_number(value: f64) -> String {
    let decimals =
        [100.0, 10.0, 1.0, 0.1].iter().take_while(|threshold| value < **threshold).count();
    format!("{value:.decimals$}")
}

pub fn table(rows: &[Row]) -> String {
    let mut text = "| Work | Median (quartiles) | Ratio | Target |\n|---|---|---|---|\n".to_owned();
    let spread = |series: &Series| {
        let [low, median, high] =
            [1, 2, 3].map(|quarters| format_number(series.quantile(quarters)));
        let spread =
            if series.samples.len() > 1 { format!(" ({low}–{high})") } else { String::new() };
        format!("{}: {median}{spread}", series.name)
    };
    let ratio =
        |ratio: &Ratio| format!("{} ÷ {} = {}", ratio.of, ratio.to, format_number(ratio.value));
    let verdict = |ratio: &Ratio| match ratio.is_met() {
        Some(true) => format!("{}: met", ratio.target),
        Some(false) => format!("{}: **missed**", ratio.target),
        None => "none".into(),
    };
    for Row { work, unit, series, ratios, .. } in rows {
        let cells = [
            Vec::from_iter(series.iter().map(spread)),
            Vec::from_iter(ratios.iter().map(ratio)),
            Vec::from_iter(ratios.iter().map(verdict)),
        ];
        text +=
            &format!("| {work} ({unit}) | {} |\n", cells.map(|cell| cell.join("<br>")).join(" | "));
    }
    text
}

pub fn json(rows: &[Row]) -> Value {
    let series = |series: &Series| {
        let [low, median, high] = [1, 2, 3].map(|quarters| series.quantile(quarters));
        json!({ "name": series.name, "median": median, "quartiles": [low, high], "samples": series.samples })
    };
    let ratio = |ratio: &Ratio| {
        let target = ratio.is_met().map(|_| ratio.target.to_string());
        json!({ "of": ratio.of, "to": ratio.to, "value": ratio.value, "target": target, "met": ratio.is_met() })
    };
    let row = |row: &Row| {
        let series = Value::from_iter(row.series.iter().map(series));
        let ratios = Value::from_iter(row.ratios.iter().map(ratio));
        json!({ "work": row.work, "unit": row.unit, "contenders": series, "ratios": ratios })
    };
    rows.iter().map(row).collect()
}

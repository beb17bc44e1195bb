//! The results as a table and as JSON.

use serde_json::{Value, json};

use crate::row::{Ratio, Row, Series};

/// With about three digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().take_while(|least| value < **least).count();
    format!("{value:.decimals$}")
}

pub fn table(rows: &[Row]) -> String {
    let mut text = "| Work | Median (quartiles) | Ratio | Target |\n|---|---|---|---|\n".to_owned();
    let spread = |own: &Series| {
        let [low, median, high] = [1, 2, 3].map(|quarters| figure(own.quantile(quarters)));
        let spread =
            if own.samples.len() > 1 { format!(" ({low}–{high})") } else { String::new() };
        format!("{}: {median}{spread}", own.name)
    };
    let ratio = |own: &Ratio| format!("{} ÷ {} = {}", own.of, own.to, figure(own.value));
    let verdict = |own: &Ratio| match own.is_met() {
        Some(true) => format!("{}: met", own.target),
        Some(false) => format!("{}: **missed**", own.target),
        None => "none".into(),
    };
    for Row { work, unit, series, ratios, .. } in rows {
        let cells = [
            Vec::from_iter(series.iter().map(spread)),
            Vec::from_iter(ratios.iter().map(ratio)),
            Vec::from_iter(ratios.iter().map(verdict)),
        ];
        text +=
            &format!("| {work} ({unit}) | {} |\n", cells.map(|own| own.join("<br>")).join(" | "));
    }
    text
}

pub fn json(rows: &[Row]) -> Value {
    let series = |own: &Series| {
        let [low, median, high] = [1, 2, 3].map(|quarters| own.quantile(quarters));
        json!({ "name": own.name, "median": median, "quartiles": [low, high], "samples": own.samples })
    };
    let ratio = |own: &Ratio| {
        let target = own.is_met().map(|_| own.target.to_string());
        json!({ "of": own.of, "to": own.to, "value": own.value, "target": target, "met": own.is_met() })
    };
    let row = |own: &Row| {
        let series = Value::from_iter(own.series.iter().map(series));
        let ratios = Value::from_iter(own.ratios.iter().map(ratio));
        json!({ "work": own.work, "unit": own.unit, "contenders": series, "ratios": ratios })
    };
    rows.iter().map(row).collect()
}

//! The main results as bars, a panel for each kind of work.

use crate::contender::OURS;
use crate::report::figure;
use crate::row::Row;

const PANEL: (usize, usize) = (430, 150);
const LINE: usize = 19;
const LABEL: f64 = 140.0;
const LONGEST_BAR: f64 = 220.0;

fn panel(place: usize, Row { work, unit, series, .. }: &Row) -> String {
    let better = if *unit == "a second" { "more" } else { "less" };
    let (x, y) = (10 + place % 2 * PANEL.0, 24 + place / 2 * PANEL.1);
    let mut lines = vec![
        format!(r#"<g transform="translate({x} {y})">"#),
        format!(r#"<text font-weight="bold">{work} ({unit}; {better} is better)</text>"#),
    ];
    let most = series.iter().map(|own| own.quantile(2)).fold(0.0, f64::max);
    for (index, own) in series.iter().enumerate() {
        let (name, median, y) = (&own.name, own.quantile(2), LINE * (index + 1));
        let (width, top) = (median / most * LONGEST_BAR, y - 11);
        let fill = if name.starts_with(OURS) { "#0b6bcb" } else { "#9aa4ae" };
        lines.extend([
            format!(r#"<text y="{y}">{name}</text>"#),
            format!(
                r#"<rect x="{LABEL}" y="{top}" width="{width:.1}" height="14" fill="{fill}"/>"#
            ),
            format!(r#"<text x="{:.1}" y="{y}">{}</text>"#, LABEL + width + 5.0, figure(median)),
        ]);
    }
    lines.join("\n") + "\n</g>\n"
}

pub fn svg(rows: &[Row]) -> String {
    let charted = rows.iter().filter(|row| row.is_charted);
    let panels = Vec::from_iter(charted.enumerate().map(|(place, row)| panel(place, row)));
    let (width, height) = (2 * PANEL.0 + 10, panels.len().div_ceil(2) * PANEL.1 + 10);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{}</svg>
"#,
        panels.concat()
    )
}

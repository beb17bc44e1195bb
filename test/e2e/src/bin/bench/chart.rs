//! Draws the main results as an SVG bar chart, with one panel for each workload.

use crate::report::format_number;
use crate::row::Row;
use crate::runtimes::WASMLSM;

const PANEL_SIZE: (usize, usize) = (470, 170);
const LINE_HEIGHT: usize = 19;
const LABEL_WIDTH: f64 = 180.0;
const MAX_BAR_WIDTH: f64 = 220.0;

fn panel(position: usize, Row { work, unit, series, .. }: &Row) -> String {
    let better = if *unit == "a second" { "more" } else { "less" };
    let (x, y) = (10 + position % 2 * PANEL_SIZE.0, 24 + position / 2 * PANEL_SIZE.1);
    let mut lines = vec![
        format!(r#"<g transform="translate({x} {y})">"#),
        format!(r#"<text font-weight="bold">{work} ({unit}; {better} is better)</text>"#),
    ];
    let max_median = series.iter().map(|result| result.quantile(2)).fold(0.0, f64::max);
    for (index, result) in series.iter().enumerate() {
        let (name, median, y) = (&result.name, result.quantile(2), LINE_HEIGHT * (index + 1));
        let (width, top) = (median / max_median * MAX_BAR_WIDTH, y - 11);
        let fill = if name.starts_with(WASMLSM) { "#0b6bcb" } else { "#9aa4ae" };
        lines.extend([
            format!(r#"<text y="{y}">{name}</text>"#),
            format!(
                r#"<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.1}" height="14" fill="{fill}"/>"#
            ),
            format!(r#"<text x="{:.1}" y="{y}">{}</text>"#, LABEL_WIDTH + width + 5.0, format_number(median)),
        ]);
    }
    lines.join("\n") + "\n</g>\n"
}

pub fn svg(rows: &[Row]) -> String {
    let charted = rows.iter().filter(|row| row.is_charted);
    let panels = Vec::from_iter(charted.enumerate().map(|(position, row)| panel(position, row)));
    let (width, height) = (2 * PANEL_SIZE.0 + 10, panels.len().div_ceil(2) * PANEL_SIZE.1 + 10);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{}</svg>
"#,
        panels.concat()
    )
}

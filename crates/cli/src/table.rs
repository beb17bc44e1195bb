//! Aligned columns, and the other forms of a report.

use std::time::SystemTime;

use clap::builder::styling::AnsiColor;
use wasmlsm_policy::printable;

/// Prints `rows`, with two spaces between the columns.
pub fn print<const N: usize>(rows: &[[String; N]]) {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in rows {
        let line: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        outln!("{}", line.trim_end());
    }
}

/// Prints `report`, with nothing in it that a terminal would act on.
pub fn json(report: &serde_json::Value) {
    format!("{report:#}").lines().for_each(|line| outln!("{}", printable(line)));
}

/// `text` in `colour`, which `anstream` takes out again unless it writes to a terminal.
pub fn painted(colour: AnsiColor, text: impl std::fmt::Display) -> String {
    let style = colour.on_default();
    format!("{style}{text}{style:#}")
}

pub fn size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// `count` and `noun`, in the plural if need be.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

//! Formats command output: tables, JSON, colours, sizes and times.

use std::time::SystemTime;

use anyhow::Result;
use clap::builder::styling::AnsiColor;
use wasmlsm_policy::document::{self, Style};
use wasmlsm_policy::{Policy, printable};

/// Prints `rows` in aligned columns, with two spaces between the columns.
pub fn print_table<const N: usize>(rows: &[[String; N]]) {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in rows {
        let line: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        outln!("{}", line.trim_end());
    }
}

/// Prints `report` as JSON, and escapes the characters that a terminal would interpret.
pub fn print_json(report: &serde_json::Value) {
    format!("{report:#}").lines().for_each(|line| outln!("{}", printable(line)));
}

/// Returns the JSON document for `policy`, for embedding in a larger report.
pub fn policy_to_json(policy: &Policy) -> Result<serde_json::Value> {
    Ok(serde_json::from_str(&document::write(policy, Style::Json))?)
}

/// Wraps `text` in ANSI colour codes. `anstream` strips them unless it writes to a terminal.
pub fn colorize(colour: AnsiColor, text: impl std::fmt::Display) -> String {
    let style = colour.on_default();
    format!("{style}{text}{style:#}")
}

pub fn format_size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

pub fn format_time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// Formats a count with its noun, as in `1 rule` or `2 rules`.
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

//! Formats reviews and their changes as text and as JSON.
//!
//! File names and contents come from the task and are untrusted, so they are escaped before they
//! reach a terminal.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::styling::AnsiColor;
use serde_json::{Value, json};
use similar::TextDiff;
use wasmlsm_policy::printable;
use wasmlsm_policy::rule::RulePath;
use wasmlsm_review::{Change, ChangeKind, Content, Layer, Obstacle, Review};

use super::output::colorize;

/// The size of the largest file for which a text diff is shown.
const MAX_DIFF_FILE_SIZE: u64 = 4 << 20;
/// How long to search for a minimal diff. After this time, a longer diff is accepted.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns `TASK@SUFFIX`, which distinguishes a review from those of other runs of its task.
pub fn full_id(review: &Review) -> String {
    let name = review.path().file_name().unwrap_or_default().to_string_lossy();
    printable(&format!("{}@{}", review.about.identity.task, name.get(5..14).unwrap_or_default()))
}

/// Returns the task id if no other of `reviews` has the same task, and otherwise the full id.
pub fn shortest_id(reviews: &[Review], review: &Review) -> String {
    let task = &review.about.identity.task;
    let is_unique = reviews.iter().filter(|other| other.about.identity.task == *task).count() == 1;
    if is_unique { printable(task) } else { full_id(review) }
}

/// Returns the path of the changed file as the task sees it.
fn path_in_task(layer: &Layer, change: &Change) -> PathBuf {
    layer.folder.name.iter().chain(&change.path).collect()
}

/// Formats a change as one line, with the reason if it cannot be committed.
pub fn change_line(layer: &Layer, change: &Change) -> String {
    let kind = match change.kind {
        ChangeKind::New => colorize(AnsiColor::Green, "new    "),
        ChangeKind::Changed => colorize(AnsiColor::Yellow, "changed"),
        ChangeKind::Deleted => colorize(AnsiColor::Red, "deleted"),
    };
    let mut line = format!(
        "{kind}  {}{}",
        RulePath::of(&path_in_task(layer, change)),
        if change.is_folder { "/" } else { "" }
    );
    line.extend(change.modes.map(|(old, new)| format!("  (mode {old:o} to {new:o})")));
    line.extend(change.obstacle.map(|obstacle| match obstacle {
        Obstacle::ChangedOutside => "  (the original has changed meanwhile)".into(),
        Obstacle::Special => "  (a device or a socket, which is never committed)".into(),
        Obstacle::Waiting => "  (it may be half of a rename; commit it by its path)".into(),
        Obstacle::Failed(number) => {
            let cause = std::io::Error::from_raw_os_error(number);
            format!("  ({cause}; fix that and commit again)")
        }
    }));
    line
}

pub fn change_json(layer: &Layer, change: &Change) -> Value {
    let Change { path, kind, is_folder, modes, obstacle } = change;
    let original: PathBuf = layer.folder.source.iter().chain(path).collect();
    let modes = modes.map(|(old, new)| [old, new].map(|mode| format!("{mode:o}")));
    json!({
        "path": path_in_task(layer, change).to_string_lossy(), "original": original.to_string_lossy(),
        "change": kind, "folder": is_folder, "modes": modes, "obstacle": obstacle,
    })
}

/// Returns the lines of a unified diff, or a single line that says why there is no diff.
pub fn diff_lines(layer: &Layer, change: &Change) -> Result<Vec<String>> {
    let text = |content| match content {
        Content::None => Some(String::new()),
        Content::Link(target) => Some(format!("a symlink to {}\n", RulePath::of(&target))),
        Content::Bytes(bytes) => String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')),
        Content::Large => None,
    };
    let [Some(old), Some(new)] = layer.contents(change, MAX_DIFF_FILE_SIZE)?.map(text) else {
        return Ok(vec!["(binary, or too large to show)".into()]);
    };
    let diff = TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(&old, &new)
        .unified_diff()
        .to_string();
    let escape_except_tabs =
        |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Ok(diff.split_terminator('\n').map(escape_except_tabs).collect())
}

pub fn print_diff(lines: &[String]) {
    for line in lines {
        match line.as_bytes().first() {
            Some(b'+') => outln!("{}", colorize(AnsiColor::Green, line)),
            Some(b'-') => outln!("{}", colorize(AnsiColor::Red, line)),
            _ => outln!("{line}"),
        }
    }
}

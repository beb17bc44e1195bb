//! A change, for people and as JSON. Its names and its text are the task's, and so hostile.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::styling::AnsiColor;
use serde_json::{Value, json};
use similar::TextDiff;
use wasmlsm_policy::printable;
use wasmlsm_policy::rule::RulePath;
use wasmlsm_review::{Change, Content, Kind, Layer, Obstacle};

use crate::table::painted;

/// Of a larger file, no text is shown.
const LARGEST_TEXT: u64 = 4 << 20;
/// After this, a longer diff will do.
const PATIENCE: Duration = Duration::from_secs(1);

fn name(layer: &Layer, change: &Change) -> PathBuf {
    layer.folder.name.iter().chain(&change.path).collect()
}

pub fn line(layer: &Layer, change: &Change) -> String {
    let kind = match change.kind {
        Kind::New => painted(AnsiColor::Green, "new    "),
        Kind::Changed => painted(AnsiColor::Yellow, "changed"),
        Kind::Deleted => painted(AnsiColor::Red, "deleted"),
    };
    let mut line = format!(
        "{kind}  {}{}",
        RulePath::of(&name(layer, change)),
        if change.is_folder { "/" } else { "" }
    );
    line.extend(change.modes.map(|(old, new)| format!("  (mode {old:o} to {new:o})")));
    line.extend(change.obstacle.map(|obstacle| match obstacle {
        Obstacle::ChangedOutside => "  (the original has changed meanwhile)".into(),
        Obstacle::Special => "  (a device or a socket, which is never committed)".into(),
        Obstacle::Waiting => "  (it may be half of a rename; commit it by its path)".into(),
        Obstacle::Failed(number) => {
            let cause = std::io::Error::from_raw_os_error(number);
            format!("  ({cause}; put that right, and commit again)")
        }
    }));
    line
}

pub fn json(layer: &Layer, change: &Change) -> Value {
    let Change { path, kind, is_folder, modes, obstacle } = change;
    let original: PathBuf = layer.folder.source.iter().chain(path).collect();
    let modes = modes.map(|(old, new)| [old, new].map(|own| format!("{own:o}")));
    json!({
        "path": name(layer, change).to_string_lossy(), "original": original.to_string_lossy(),
        "change": kind, "folder": is_folder, "modes": modes, "obstacle": obstacle,
    })
}

/// The lines of a unified diff, or one that says why there is none.
pub fn diff(layer: &Layer, change: &Change) -> Result<Vec<String>> {
    let text = |content| match content {
        Content::None => Some(String::new()),
        Content::Link(target) => Some(format!("a link to {}\n", RulePath::of(&target))),
        Content::Bytes(bytes) => String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')),
        Content::Large => None,
    };
    let [Some(old), Some(new)] = layer.contents(change, LARGEST_TEXT)?.map(text) else {
        return Ok(vec!["(binary, or too large to show)".into()]);
    };
    let diff =
        TextDiff::configure().timeout(PATIENCE).diff_lines(&old, &new).unified_diff().to_string();
    let shown = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Ok(diff.split_terminator('\n').map(shown).collect())
}

pub fn print_diff(lines: &[String]) {
    for line in lines {
        match line.as_bytes().first() {
            Some(b'+') => outln!("{}", painted(AnsiColor::Green, line)),
            Some(b'-') => outln!("{}", painted(AnsiColor::Red, line)),
            _ => outln!("{line}"),
        }
    }
}

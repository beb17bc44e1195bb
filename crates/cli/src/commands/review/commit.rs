//! `wasmlsm commit`: applies the changes that are held for review to the original directories.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use wasmlsm_review::{Change, ChangeKind, Layer, Obstacle};

use super::cleanup::CleanupProcess;
use super::selection::{ReviewSelector, select_changes, warn_if_incomplete};
use crate::support::{output, review_output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: ReviewSelector,
    /// Commit only these files and directories, given by their paths in the task or on the node
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Show each change, and ask whether to apply it
    #[arg(long, short, conflicts_with = "json")]
    interactive: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Returns whether every selected change was applied. Devices and sockets do not count, because
    /// they are never committed.
    pub fn run(&self) -> Result<bool> {
        let review = self.selector.find()?;
        // The cleanup process is forked first, so that it does not inherit the review's lock.
        let cleanup = CleanupProcess::fork(&review)?;
        let _lock = review.lock()?;
        cleanup.arm()?;
        warn_if_incomplete(&review, false);
        let (mut committed, mut refused, mut remaining, mut all_applied) =
            (Vec::new(), Vec::new(), 0, true);
        for (mut layer, mut changes) in select_changes(&review, &self.paths)? {
            if self.interactive {
                changes = confirm_changes(&layer, changes)?;
            }
            let obstructed = layer.commit(changes.clone())?;
            let obstructed_keys: HashSet<_> = obstructed
                .iter()
                .map(|change| (&change.path, change.kind == ChangeKind::Deleted))
                .collect();
            for change in changes.iter().filter(|change| {
                !obstructed_keys.contains(&(&change.path, change.kind == ChangeKind::Deleted))
            }) {
                let change = Change { obstacle: None, ..change.clone() };
                if self.json {
                    committed.push(review_output::change_json(&layer, &change))
                } else {
                    outln!("{}", review_output::change_line(&layer, &change))
                }
            }
            for change in &obstructed {
                all_applied &= change.obstacle == Some(Obstacle::Special);
                refused.push(review_output::change_json(&layer, change));
                anstream::eprintln!(
                    "not committed: {}",
                    review_output::change_line(&layer, change)
                );
            }
            remaining += layer
                .changes()?
                .iter()
                .filter(|change| change.obstacle != Some(Obstacle::Special))
                .count();
        }
        cleanup.disarm()?;
        if remaining == 0 {
            review.discard()?;
        }
        if self.json {
            output::print_json(
                &json!({ "committed": committed, "refused": refused, "still_held": remaining }),
            );
        } else if remaining > 0 {
            let advice = format!("the task's files are in {}", review.path().display());
            anstream::eprintln!(
                "Still held: {}. `wasmlsm discard` drops them; {advice}.",
                output::format_count(remaining, "change")
            );
        }
        Ok(all_applied)
    }
}

/// Asks the user about each change. Returns the accepted changes, without those that depend on a
/// declined change.
fn confirm_changes(layer: &Layer, changes: Vec<Change>) -> Result<Vec<Change>> {
    let (mut accepted, mut declined) = (Vec::<Change>::new(), Vec::<Change>::new());
    let mut answer_for_remaining = None;
    for change in changes {
        let blocks_change = |other: &Change| {
            change.kind != ChangeKind::Deleted
                && other.kind != ChangeKind::Changed
                && change.path.starts_with(&other.path)
        };
        let mut answer =
            answer_for_remaining.or(declined.iter().any(blocks_change).then_some(false));
        if answer.is_none() {
            outln!("{}", review_output::change_line(layer, &change));
            review_output::print_diff(&review_output::diff_lines(layer, &change)?);
        }
        while answer.is_none() {
            anstream::eprint!("Commit it? [y]es, [n]o, [a]ll the rest, [q]uit: ");
            let mut line = String::new();
            let at_eof = std::io::stdin().read_line(&mut line)? == 0;
            match &*line.trim().to_lowercase() {
                "y" | "yes" => answer = Some(true),
                "n" | "no" => answer = Some(false),
                "a" | "all" => answer_for_remaining = Some(true),
                word if at_eof || word == "q" || word == "quit" => {
                    answer_for_remaining = Some(false)
                }
                _ => {}
            }
            answer = answer.or(answer_for_remaining);
        }
        if answer == Some(true) { &mut accepted } else { &mut declined }.push(change);
    }
    // A directory cannot be deleted or replaced if the user declined to delete something in it.
    let has_kept_entry = |directory: &Change| {
        declined
            .iter()
            .any(|kept| kept.kind == ChangeKind::Deleted && kept.path.starts_with(&directory.path))
    };
    accepted.retain(|change| change.kind == ChangeKind::Changed || !has_kept_entry(change));
    Ok(accepted)
}

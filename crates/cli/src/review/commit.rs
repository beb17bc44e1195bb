//! `wasmlsm commit`

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use wasmlsm_review::{Change, Kind, Layer, Obstacle};

use super::cleaner::Cleaner;
use super::{Held, select, show, warn_if_cut_short};
use crate::table;

#[derive(clap::Args)]
pub struct Commit {
    #[command(flatten)]
    held: Held,
    /// Only these files and folders, as the task or the node names them
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Show each change, and ask whether to apply it
    #[arg(long, short, conflicts_with = "json")]
    interactive: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Commit {
    /// Returns whether all that was asked for could be applied.
    pub fn run(&self) -> Result<bool> {
        let review = self.held.find()?;
        // It is forked first, so that it does not inherit the lock.
        let cleaner = Cleaner::fork(&review)?;
        let _lock = review.lock()?;
        cleaner.arm()?;
        warn_if_cut_short(&review, false);
        let (mut committed, mut refused, mut left, mut is_whole) =
            (Vec::new(), Vec::new(), 0, true);
        for (mut layer, mut changes) in select(&review, &self.paths)? {
            if self.interactive {
                changes = ask(&layer, changes)?;
            }
            let obstructed = layer.commit(changes.clone())?;
            let places: HashSet<_> =
                obstructed.iter().map(|own| (&own.path, own.kind == Kind::Deleted)).collect();
            for change in changes
                .iter()
                .filter(|own| !places.contains(&(&own.path, own.kind == Kind::Deleted)))
            {
                let change = Change { obstacle: None, ..change.clone() };
                if self.json {
                    committed.push(show::json(&layer, &change))
                } else {
                    outln!("{}", show::line(&layer, &change))
                }
            }
            for change in &obstructed {
                is_whole &= change.obstacle == Some(Obstacle::Special);
                refused.push(show::json(&layer, change));
                anstream::eprintln!("not committed: {}", show::line(&layer, change));
            }
            left += layer
                .changes()?
                .iter()
                .filter(|own| own.obstacle != Some(Obstacle::Special))
                .count();
        }
        cleaner.dismiss()?;
        if left == 0 {
            review.discard()?;
        }
        if self.json {
            table::json(&json!({ "committed": committed, "refused": refused, "still_held": left }));
        } else if left > 0 {
            let advice = format!("the task's files are in {}", review.path().display());
            anstream::eprintln!(
                "Still held: {}. `wasmlsm discard` drops what is held; {advice}.",
                table::counted(left, "change")
            );
        }
        Ok(is_whole)
    }
}

/// Those of `changes` that the user agrees to, and that need none of the others.
fn ask(layer: &Layer, changes: Vec<Change>) -> Result<Vec<Change>> {
    let (mut agreed, mut declined) = (Vec::<Change>::new(), Vec::<Change>::new());
    let mut for_the_rest = None;
    for change in changes {
        let is_in_the_way = |own: &Change| {
            change.kind != Kind::Deleted
                && own.kind != Kind::Changed
                && change.path.starts_with(&own.path)
        };
        let mut answer = for_the_rest.or(declined.iter().any(is_in_the_way).then_some(false));
        if answer.is_none() {
            outln!("{}", show::line(layer, &change));
            show::print_diff(&show::diff(layer, &change)?);
        }
        while answer.is_none() {
            anstream::eprint!("Commit it? [y]es, [n]o, [a]ll the rest, [q]uit: ");
            let mut line = String::new();
            let is_over = std::io::stdin().read_line(&mut line)? == 0;
            match &*line.trim().to_lowercase() {
                "y" | "yes" => answer = Some(true),
                "n" | "no" => answer = Some(false),
                "a" | "all" => for_the_rest = Some(true),
                word if is_over || word == "q" || word == "quit" => for_the_rest = Some(false),
                _ => {}
            }
            answer = answer.or(for_the_rest);
        }
        if answer == Some(true) { &mut agreed } else { &mut declined }.push(change);
    }
    // A folder stays, and is not replaced, for as long as something in it does.
    let holds = |folder: &Change| {
        declined
            .iter()
            .any(|kept| kept.kind == Kind::Deleted && kept.path.starts_with(&folder.path))
    };
    agreed.retain(|own| own.kind == Kind::Changed || !holds(own));
    Ok(agreed)
}

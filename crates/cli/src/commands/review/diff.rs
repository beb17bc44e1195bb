//! `wasmlsm diff`: shows the file changes of a task that are held for review.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::selection::{ReviewSelector, select_changes, warn_if_incomplete};
use crate::support::{output, review_output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: ReviewSelector,
    /// Show only these files and directories, given by their paths in the task or on the node
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// List the changed paths without their text diffs
    #[arg(long)]
    name_only: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let review = self.selector.find()?;
        warn_if_incomplete(&review, review.is_in_use());
        let mut objects = Vec::new();
        for (layer, changes) in select_changes(&review, &self.paths)? {
            for change in &changes {
                let diff = (!self.name_only)
                    .then(|| review_output::diff_lines(&layer, change))
                    .transpose()?;
                if self.json {
                    let mut object = review_output::change_json(&layer, change);
                    object["diff"] = diff.map(|lines| lines.join("\n")).into();
                    objects.push(object);
                } else {
                    outln!("{}", review_output::change_line(&layer, change));
                    review_output::print_diff(&diff.unwrap_or_default());
                }
            }
        }
        if self.json {
            output::print_json(&json!({ "changes": Value::from(objects) }));
        }
        Ok(())
    }
}

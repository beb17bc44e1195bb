//! `wasmlsm reviews`: lists the tasks whose file changes are held for review.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use serde_json::json;
use wasmlsm_policy::printable;
use wasmlsm_review::ReviewMetadata;

use super::selection::all_reviews;
use crate::support::directories::ConfigArg;
use crate::support::{output, review_output, task_selector};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    config: ConfigArg,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let reviews = all_reviews(&self.config)?;
        let (mut rows, mut objects) = (
            vec![["ID", "CONTAINER", "STARTED", "STATE", "SIZE", "DIRECTORIES"].map(String::from)],
            Vec::new(),
        );
        for review in &reviews {
            let ReviewMetadata { identity, created, folders, .. } = &review.about;
            let id = review_output::shortest_id(&reviews, review);
            let state = if review.is_in_use() {
                "running"
            } else if review.has_overflowed() {
                "too-large"
            } else {
                "held"
            };
            let (started, size) = (
                output::format_time(UNIX_EPOCH + Duration::from_secs((*created).min(1 << 37))),
                review.size().ok(),
            );
            objects.push(json!({ "id": id, "identity": identity, "started": started, "state": state, "size": size, "folders": folders }));
            let sources = Vec::from_iter(
                folders.iter().map(|directory| printable(&directory.source.to_string_lossy())),
            )
            .join(", ");
            rows.push([
                id,
                task_selector::display_name(identity),
                started,
                state.into(),
                size.map_or("unknown".into(), output::format_size),
                sources,
            ]);
        }
        if self.json {
            output::print_json(&json!({ "reviews": objects }))
        } else {
            output::print_table(&rows)
        }
        Ok(())
    }
}

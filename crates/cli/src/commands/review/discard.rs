//! `wasmlsm discard`: deletes a task's held changes without applying them.

use anyhow::Result;

use super::selection::ReviewSelector;
use crate::support::task_selector;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: ReviewSelector,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let review = self.selector.find()?;
        let _lock = review.lock()?;
        review.discard()?;
        outln!("Discarded the changes of {}.", task_selector::display_name(&review.about.identity));
        Ok(())
    }
}

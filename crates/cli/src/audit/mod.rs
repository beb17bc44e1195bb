//! `wasmlsm audit`, `trace` and `metrics`.

mod logs;
mod metrics;
mod summary;
mod trace;
mod view;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
pub use logs::{Logs, Tail};
pub use metrics::Metrics;
pub use summary::Summary;
pub use trace::Trace;
use view::Form;
use wasmlsm_policy::printable;

/// How often a log that is followed is looked at.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// A task's id, a container's name, POD or POD/CONTAINER
    id: Option<String>,
    /// Go on showing records as they come, until the task has ended
    #[arg(long, short, conflicts_with = "summary")]
    follow: bool,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    logs: Logs,
}

pub fn run(args: &Args) -> Result<()> {
    let (id, mut view) = (args.id.as_deref(), args.form.view());
    let mut tails = BTreeMap::new();
    if !args.follow {
        for run in id.map_or_else(|| args.logs.every(), |id| args.logs.require(id))? {
            // A later run that was denied nothing has no log, and a summary has no times.
            if id.is_some() && args.form.summary {
                let (task, started) = (printable(&run.task), crate::table::time(run.started()));
                anstream::eprintln!("The run of {task} that started at {started}");
            }
            Tail::of(&run).read(|record| view.show(record))?;
        }
        return view.finish();
    }
    loop {
        let runs = id.map_or_else(|| args.logs.every(), |id| args.logs.find(id))?;
        tails.retain(|run, _| runs.binary_search(run).is_ok());
        let mut is_over = id.is_some() && !runs.is_empty();
        for run in runs {
            // First, so that nothing is written between the last reading and the end.
            let is_live = run.is_live();
            let tail = tails.entry(run).or_insert_with_key(|run| Some(Tail::of(run)));
            tail.iter_mut().try_for_each(|tail| tail.read(|record| view.show(record)))?;
            tail.take_if(|_| !is_live);
            is_over &= !is_live;
        }
        view.flush()?;
        if is_over {
            return Ok(());
        }
        std::thread::sleep(PAUSE);
    }
}

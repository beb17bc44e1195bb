//! `wasmlsm audit`: prints the audit records of one task or of all tasks.

use std::collections::BTreeMap;

use anyhow::Result;
use wasmlsm_policy::printable;

use super::printer::{POLL_INTERVAL, PrintOptions};
use crate::support::audit_logs::{LogReader, LogSelector};
use crate::support::output;

#[derive(clap::Args)]
pub struct Args {
    /// A task id, a container name, POD or POD/CONTAINER. The default is all tasks
    id: Option<String>,
    /// Keep printing new records until the task exits
    #[arg(long, short, conflicts_with = "summary")]
    follow: bool,
    #[command(flatten)]
    print_options: PrintOptions,
    #[command(flatten)]
    logs: LogSelector,
}

pub fn run(args: &Args) -> Result<()> {
    let (id, mut printer) = (args.id.as_deref(), args.print_options.printer());
    let mut readers = BTreeMap::new();
    if !args.follow {
        for run in id.map_or_else(|| args.logs.list(), |id| args.logs.require(id))? {
            // The start time shows which run this is: a summary has no timestamps, and a later run
            // that had no denial leaves no log.
            if id.is_some() && args.print_options.summary {
                let (task, started) = (printable(&run.task), output::format_time(run.started()));
                anstream::eprintln!("The run of {task} that started at {started}");
            }
            LogReader::new(&run).read(|record| printer.print(record))?;
        }
        return printer.finish();
    }
    loop {
        let runs = id.map_or_else(|| args.logs.list(), |id| args.logs.find(id))?;
        readers.retain(|run, _| runs.binary_search(run).is_ok());
        let mut all_exited = id.is_some() && !runs.is_empty();
        for run in runs {
            // Check this before reading. In the other order, the task could write a record and exit
            // between the read and the check.
            let is_live = run.is_live();
            let reader = readers.entry(run).or_insert_with_key(|run| Some(LogReader::new(run)));
            reader.iter_mut().try_for_each(|reader| reader.read(|record| printer.print(record)))?;
            reader.take_if(|_| !is_live);
            all_exited &= !is_live;
        }
        printer.flush()?;
        if all_exited {
            return Ok(());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

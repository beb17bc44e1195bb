//! `wasmlsm audit`: prints the audit records of one task or of all tasks.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use wasmlsm_audit::Record;
use wasmlsm_policy::printable;

use super::printer::{POLL_INTERVAL, PrintOptions, RecordPrinter};
use super::trace::parse_duration;
use crate::support::audit_logs::{LogReader, LogSelector};
use crate::support::output;

#[derive(clap::Args)]
pub struct Args {
    /// A task id, a container name, POD or POD/CONTAINER. The default is all tasks
    id: Option<String>,
    /// Keep printing new records until the task exits
    #[arg(long, short, conflicts_with = "summary")]
    follow: bool,
    /// Print only the records of this last period, such as `10m`, or since this time, such as
    /// `2026-01-31T09:00:00Z`
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<Timestamp>,
    #[command(flatten)]
    print_options: PrintOptions,
    #[command(flatten)]
    logs: LogSelector,
}

/// Parses a period that ends now, or a time. A time needs its offset, because the records are in
/// UTC and the user may mean local time.
fn parse_since(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    match parse_duration(text) {
        Ok(period) => Ok(Timestamp::now().checked_sub(period).unwrap_or(Timestamp::MIN)),
        Err(_) => text.parse().map_err(|_| {
            "give a period such as `90s`, `10m` or `2d`, or a time with its offset, such as \
             `2026-01-31T09:00:00Z` or `2026-01-31T10:00:00+01:00`"
        }),
    }
}

impl Args {
    /// Prints `record`, unless it is known to be older than `--since`.
    fn print(&self, printer: &mut RecordPrinter, record: Record) -> Result<()> {
        let is_before = |since| record.time.parse::<Timestamp>().is_ok_and(|time| time < since);
        if self.since.is_some_and(is_before) { Ok(()) } else { printer.print(record) }
    }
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
            LogReader::new(&run).read(|record| args.print(&mut printer, record))?;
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
            reader
                .iter_mut()
                .try_for_each(|reader| reader.read(|record| args.print(&mut printer, record)))?;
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

//! Prints audit records as text, as JSON or as a summary, for `audit` and `trace`.

use std::io::{BufWriter, Stdout, Write};
use std::time::Duration;

use anstream::AutoStream;
use anyhow::Result;
use clap::builder::styling::AnsiColor;
use wasmlsm_audit::{Op, Record, Verdict};
use wasmlsm_policy::printable;

use crate::support::access_summary::Summary;
use crate::support::{output, task_selector};

/// How often a log that is still growing is checked for new records to print.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct PrintOptions {
    /// Print JSON: one record per line, or a single object with `--summary`
    #[arg(long)]
    json: bool,
    /// Print a summary: a tree of the accessed files with their rights, and the network peers
    #[arg(long)]
    pub summary: bool,
}

pub struct RecordPrinter {
    json: bool,
    summary: Option<Summary>,
    out: BufWriter<AutoStream<Stdout>>,
}

impl PrintOptions {
    pub fn printer(&self) -> RecordPrinter {
        RecordPrinter {
            json: self.json,
            summary: self.summary.then(Summary::default),
            out: BufWriter::new(anstream::stdout()),
        }
    }
}

impl RecordPrinter {
    /// Prints one record, or adds it to the summary that [`Self::finish`] prints.
    pub fn print(&mut self, record: Record) -> Result<()> {
        if let Some(summary) = &mut self.summary {
            summary.add(&record.event);
            return Ok(());
        } else if self.json {
            return Ok(writeln!(self.out, "{}", record.json())?);
        }
        let Record { time, identity, event, .. } = record;
        let mut line = match event.verdict {
            Some(Verdict::Denied) => output::colorize(AnsiColor::Red, &event),
            Some(Verdict::WouldDeny) => output::colorize(AnsiColor::Yellow, &event),
            _ => event.to_string(),
        };
        line.extend(event.function.map(|name| format!(" (in {})", printable(&name))));
        line.extend(
            (event.count > 1 && event.op != Op::Drop).then(|| format!(" ({} times)", event.count)),
        );
        let time = printable(time.split('.').next().unwrap_or_default());
        Ok(writeln!(self.out, "{time}Z {}: {line}", task_selector::display_name(&identity))?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    pub fn finish(mut self) -> Result<()> {
        match &self.summary {
            Some(summary) if self.json => output::print_json(&summary.json()),
            Some(summary) => write!(self.out, "{summary}")?,
            None => {}
        }
        self.flush()
    }
}

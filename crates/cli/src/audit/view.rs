//! The forms in which records are shown.

use std::io::{BufWriter, Stdout, Write};

use anstream::AutoStream;
use anyhow::Result;
use clap::builder::styling::AnsiColor;
use wasmlsm_audit::{Op, Record, Verdict};
use wasmlsm_policy::printable;

use super::Summary;
use crate::{pick, table};

#[derive(clap::Args)]
pub struct Form {
    /// Print JSON: a record on each line, or with `--summary` one object
    #[arg(long)]
    json: bool,
    /// Show the files as a tree with their rights, and the network peers
    #[arg(long)]
    pub summary: bool,
}

pub struct View {
    json: bool,
    summary: Option<Summary>,
    out: BufWriter<AutoStream<Stdout>>,
}

impl Form {
    pub fn view(&self) -> View {
        View {
            json: self.json,
            summary: self.summary.then(Summary::default),
            out: BufWriter::new(anstream::stdout()),
        }
    }
}

impl View {
    pub fn show(&mut self, record: Record) -> Result<()> {
        if let Some(summary) = &mut self.summary {
            summary.add(&record.event);
            return Ok(());
        } else if self.json {
            return Ok(writeln!(self.out, "{}", record.json())?);
        }
        let Record { time, identity, event, .. } = record;
        let mut line = match event.verdict {
            Some(Verdict::Denied) => table::painted(AnsiColor::Red, &event),
            Some(Verdict::WouldDeny) => table::painted(AnsiColor::Yellow, &event),
            _ => event.to_string(),
        };
        line.extend(event.function.map(|name| format!(" (in {})", printable(&name))));
        line.extend(
            (event.count > 1 && event.op != Op::Drop).then(|| format!(" ({} times)", event.count)),
        );
        let time = printable(time.split('.').next().unwrap_or_default());
        Ok(writeln!(self.out, "{time}Z {}: {line}", pick::title(&identity))?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    pub fn finish(mut self) -> Result<()> {
        match &self.summary {
            Some(summary) if self.json => table::json(&summary.json()),
            Some(summary) => write!(self.out, "{summary}")?,
            None => {}
        }
        self.flush()
    }
}

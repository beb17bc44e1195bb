//! Finds and reads the logs that a command is about.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use wasmlsm_audit::log::{self, Cursor, Entry, Run};
use wasmlsm_audit::{Record, VERSION};
use wasmlsm_policy::printable;

use crate::pick::Scope;
use crate::places::{Places, unless_root};

#[derive(clap::Args)]
pub struct Logs {
    /// Where an id has been used again, every run of it and not only the last
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    places: Places,
}

impl Logs {
    /// The oldest first.
    pub fn every(&self) -> Result<Vec<Run>> {
        let mut runs = everywhere(&self.places)?;
        runs.retain(|run| {
            self.scope.namespace.is_none()
                || or_warn(run, Run::read_identity)
                    .is_some_and(|identity| self.scope.includes(&identity))
        });
        Ok(runs)
    }

    pub fn find(&self, name: &str) -> Result<Vec<Run>> {
        let mut runs = everywhere(&self.places)?;
        // That spares opening every log.
        if runs.iter().any(|run| run.task == name) {
            runs.retain(|run| run.task == name);
        }
        let known = runs
            .into_iter()
            .filter_map(|run| Some((or_warn(&run, Run::read_identity)?, run)))
            .collect();
        let (picked, mut seen) = (self.scope.pick(name, known)?.into_iter(), HashSet::new());
        let mut runs: Vec<_> = picked
            .rev()
            .map(|(_, run)| run)
            .filter(|run| self.all || seen.insert(run.task.clone()))
            .collect();
        runs.reverse();
        Ok(runs)
    }

    pub fn require(&self, name: &str) -> Result<Vec<Run>> {
        let runs = self.find(name)?;
        ensure!(
            !runs.is_empty(),
            "there is no record of `{}`{}; a task has records once it is denied something, or runs in audit mode",
            printable(name),
            unless_root()
        );
        Ok(runs)
    }
}

/// What `read` gives for `run`. A log that cannot be read must not hide the others, so it is left out
/// with a warning, which `--follow` does not repeat.
pub fn or_warn<T>(run: &Run, read: fn(&Run) -> io::Result<Option<T>>) -> Option<T> {
    static REPORTED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    read(run).unwrap_or_else(|error| {
        if REPORTED.lock().unwrap_or_else(PoisonError::into_inner).insert(run.folder().into()) {
            let warning =
                format!("{} is left out, since it cannot be read: {error}", run.folder().display());
            anstream::eprintln!("warning: {}", printable(&warning));
        }
        None
    })
}

pub fn everywhere(places: &Places) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for dir in places.both(|config| config.logs)? {
        runs.extend(
            log::runs(&dir)
                .with_context(|| format!("cannot read the logs in {}", dir.display()))?,
        );
    }
    runs.sort();
    runs.dedup();
    Ok(runs)
}

/// A place in one log.
pub struct Tail {
    task: String,
    cursor: Cursor,
    /// Whether some of the log is gone, or cannot be read.
    pub has_gaps: bool,
}

impl Tail {
    pub fn of(run: &Run) -> Self {
        Self { task: printable(&run.task), cursor: run.cursor(), has_gaps: false }
    }

    /// Passes on the records that have come.
    pub fn read(&mut self, each: impl FnMut(Record) -> Result<()>) -> Result<()> {
        self.read_as(each)
    }

    /// The same, for a caller that needs only some of their fields.
    pub fn read_as<T: DeserializeOwned>(
        &mut self,
        mut each: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let start = format!("{{\"version\":{VERSION},");
        loop {
            let why = match self
                .cursor
                .next_entry()
                .with_context(|| format!("cannot read the log of {}", self.task))?
            {
                Entry::End => return Ok(()),
                Entry::Gap => "have been rotated out",
                Entry::Line(line) => match serde_json::from_slice(line)
                    .ok()
                    .filter(|_| line.starts_with(start.as_bytes()))
                {
                    Some(record) => {
                        each(record)?;
                        continue;
                    }
                    None => "are damaged, or of a later version of wasmlsm",
                },
            };
            if !std::mem::replace(&mut self.has_gaps, true) {
                anstream::eprintln!("warning: some records of {} {why}", self.task);
            }
        }
    }
}

//! Finds the audit logs of tasks, and reads their records.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use wasmlsm_audit::log::{self, Cursor, Entry, Run};
use wasmlsm_audit::{Identity, Record, VERSION};
use wasmlsm_policy::printable;

use super::directories::{ConfigArg, non_root_hint};
use super::task_selector::TaskSelector;

/// The flags that select which runs' logs a command reads.
#[derive(clap::Args)]
pub struct LogSelector {
    /// If a task id has been reused, include every run with that id instead of only the last
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    tasks: TaskSelector,
    #[command(flatten)]
    config: ConfigArg,
}

impl LogSelector {
    /// Returns every run in the selected namespace, oldest first.
    pub fn list(&self) -> Result<Vec<Run>> {
        let mut runs = all_runs(&self.config)?;
        runs.retain(|run| {
            self.tasks.namespace.is_none()
                || read_or_warn(run, Run::read_identity)
                    .is_some_and(|identity| self.tasks.includes(&identity))
        });
        Ok(runs)
    }

    /// Returns the runs that `name` matches, oldest first. Without `--all`, only the last run of
    /// each task is returned.
    pub fn find(&self, name: &str) -> Result<Vec<Run>> {
        let mut runs = all_runs(&self.config)?;
        // An exact match on the task id avoids opening every log to read its identity.
        if runs.iter().any(|run| run.task == name) {
            runs.retain(|run| run.task == name);
        }
        let known = runs
            .iter()
            .filter_map(|run| Some((read_or_warn(run, Run::read_identity)?, run.clone())));
        let mut selected = self.tasks.select(name, known.collect())?;
        if selected.is_empty() {
            selected = self.of_compose_service(name, runs)?;
        }
        // A container that is made anew under the same name gets another id.
        let key = |identity: Identity| match identity.pod {
            Some(_) => identity.task,
            None => identity.container,
        };
        let mut seen = HashSet::new();
        let latest = selected
            .into_iter()
            .rev()
            .filter_map(|(identity, run)| (self.all || seen.insert(key(identity))).then_some(run));
        let mut runs = Vec::from_iter(latest);
        runs.reverse();
        Ok(runs)
    }

    /// Returns those of `runs` that belong to the Compose service `SERVICE` or `PROJECT/SERVICE`.
    fn of_compose_service(&self, name: &str, runs: Vec<Run>) -> Result<Vec<(Identity, Run)>> {
        let mut services = BTreeSet::new();
        let matching = Vec::from_iter(runs.into_iter().filter_map(|run| {
            let Record { identity, event, .. } = read_or_warn(&run, Run::read_start)?;
            let service = event.service.filter(|service| {
                let is_named = service == name || service.split_once('/').unzip().1 == Some(name);
                is_named && self.tasks.includes(&identity)
            })?;
            services.insert(printable(&service));
            Some((identity, run))
        }));
        ensure!(
            services.len() <= 1,
            "`{}` is a service of several Compose projects; name one: {}",
            printable(name),
            Vec::from_iter(services).join(", ")
        );
        Ok(matching)
    }

    /// Like [`Self::find`], but fails if no run matches.
    pub fn require(&self, name: &str) -> Result<Vec<Run>> {
        let runs = self.find(name)?;
        ensure!(
            !runs.is_empty(),
            "there is no record of `{}`{}; a task has records once it is denied something, or runs in audit mode",
            printable(name),
            non_root_hint()
        );
        Ok(runs)
    }
}

/// Calls `read` on `run`, and turns an error into a warning, because one unreadable log must not
/// hide the others. Each log is warned about only once, so that `--follow` does not repeat it.
pub fn read_or_warn<T>(run: &Run, read: fn(&Run) -> io::Result<Option<T>>) -> Option<T> {
    static REPORTED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    read(run).unwrap_or_else(|error| {
        if REPORTED.lock().unwrap_or_else(PoisonError::into_inner).insert(run.directory().into()) {
            let warning = format!(
                "{} is left out, since it cannot be read: {error}",
                run.directory().display()
            );
            anstream::eprintln!("warning: {}", printable(&warning));
        }
        None
    })
}

/// Returns the runs in the node's and the user's log directories, oldest first.
pub fn all_runs(config: &ConfigArg) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for dir in config.storage_directories(|config| config.logs)? {
        runs.extend(
            log::runs(&dir)
                .with_context(|| format!("cannot read the logs in {}", dir.display()))?,
        );
    }
    runs.sort();
    runs.dedup();
    Ok(runs)
}

/// Reads the log of one run. Each call continues where the previous call stopped.
pub struct LogReader {
    task: String,
    cursor: Cursor,
    /// Whether some records were rotated out or could not be parsed.
    pub has_gaps: bool,
}

impl LogReader {
    pub fn new(run: &Run) -> Self {
        Self { task: printable(&run.task), cursor: run.cursor(), has_gaps: false }
    }

    /// Calls `on_record` for each record that was written since the previous call.
    pub fn read(&mut self, on_record: impl FnMut(Record) -> Result<()>) -> Result<()> {
        self.read_as(on_record)
    }

    /// Like [`Self::read`], but parses each record as `T`, for a caller that needs only some
    /// fields.
    pub fn read_as<T: DeserializeOwned>(
        &mut self,
        mut on_record: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let version_prefix = format!("{{\"version\":{VERSION},");
        loop {
            let reason = match self
                .cursor
                .next_entry()
                .with_context(|| format!("cannot read the log of {}", self.task))?
            {
                Entry::End => return Ok(()),
                Entry::Gap => "have been rotated out",
                Entry::Line(line) => match serde_json::from_slice(line)
                    .ok()
                    .filter(|_| line.starts_with(version_prefix.as_bytes()))
                {
                    Some(record) => {
                        on_record(record)?;
                        continue;
                    }
                    None => "are damaged, or of a later version of wasmlsm",
                },
            };
            if !std::mem::replace(&mut self.has_gaps, true) {
                anstream::eprintln!("warning: some records of {} {reason}", self.task);
            }
        }
    }
}

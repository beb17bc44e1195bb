//! Follows the audit logs of all pods on the node, and returns each denial once.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wasmlsm_audit::log::{self, Entry, Position, Run};
use wasmlsm_audit::{Event, Op, Record};

use super::positions::Positions;

/// One poll reads about this much of each log, so that a flood in one does not delay the others.
const MAX_BYTES_PER_POLL: usize = 256 << 10;

pub struct Follower {
    logs: PathBuf,
    positions: Positions,
    runs: BTreeMap<Run, State>,
    /// The last failure to list the logs, which is logged only when it changes.
    listing_error: Option<String>,
}

enum State {
    /// The run's start record has not been read yet.
    New,
    Following(Box<Record>, Position),
    /// The run has ended and has been read, or is not followed.
    Done,
}

impl Follower {
    /// Follows the logs in `logs`, and keeps its positions in the directory `positions`.
    pub fn open(logs: &Path, positions: &Path) -> Result<Self> {
        let runs = log::runs(logs)
            .with_context(|| format!("cannot read the audit logs in {}", logs.display()))?;
        let positions = Positions::open(positions, &runs)
            .with_context(|| format!("cannot write to {}", positions.display()))?;
        Ok(Self { logs: logs.into(), positions, runs: BTreeMap::new(), listing_error: None })
    }

    /// Calls `report` for each task that is running or has new records, with its start record and
    /// its new denial and drop records. Returns whether more records are waiting.
    pub fn poll(&mut self, mut report: impl FnMut(&Record, &[Record])) -> bool {
        self.update_runs();
        let mut has_more = false;
        for (run, state) in &mut self.runs {
            match advance(run, state, &self.positions, &mut report) {
                Ok(more) => has_more |= more,
                Err(error) => {
                    let directory = run.directory().display();
                    tracing::warn!("the denials in {directory} are not reported: {error}");
                    *state = State::Done;
                }
            }
        }
        has_more
    }

    fn update_runs(&mut self) {
        let runs = match log::runs(&self.logs) {
            Ok(runs) => runs,
            Err(error) => {
                if self.listing_error.replace(error.to_string()) != Some(error.to_string()) {
                    tracing::warn!("cannot list the logs in {}: {error}", self.logs.display());
                }
                return;
            }
        };
        self.listing_error = None;
        let pruned = self.runs.extract_if(.., |run, _| runs.binary_search(run).is_err());
        pruned.for_each(|(run, _)| self.positions.remove(&run));
        for run in runs {
            self.runs.entry(run).or_insert(State::New);
        }
    }
}

/// Reports the next records of one run, and returns whether it has more.
fn advance(
    run: &Run,
    state: &mut State,
    positions: &Positions,
    report: &mut impl FnMut(&Record, &[Record]),
) -> io::Result<bool> {
    if matches!(state, State::New) {
        *state = match run.read_start()? {
            None => State::New,
            // Outside a pod, the record's namespace is containerd's, and means nothing to Kubernetes.
            Some(start) if start.identity.pod.is_none() => State::Done,
            Some(start) => State::Following(start.into(), positions.load(run)?),
        };
    }
    let State::Following(start, position) = state else { return Ok(false) };
    // This is checked before reading. In the other order, the task could write a record and exit
    // between the read and the check.
    let is_live = run.is_live();
    let (mut cursor, mut records, mut bytes) = (run.cursor_at(*position)?, Vec::new(), 0);
    while bytes < MAX_BYTES_PER_POLL {
        let record = match cursor.next_entry()? {
            Entry::End => break,
            Entry::Gap => None,
            Entry::Line(line) => {
                bytes += line.len();
                serde_json::from_slice::<Record>(line).ok()
            }
        };
        let record = record.unwrap_or_else(|| unread_records(start));
        if record.event.is_denial() || record.event.op == Op::Drop {
            records.push(record);
        }
    }
    // The position is saved first, so that a kill loses these records rather than repeats them.
    let reached = cursor.position()?;
    if std::mem::replace(position, reached) != reached
        && let Err(error) = positions.save(run, reached)
    {
        tracing::warn!("a restart would repeat some denials of task {}: {error}", run.task);
    }
    if is_live || !records.is_empty() {
        report(start, &records);
    }
    let has_more = bytes >= MAX_BYTES_PER_POLL;
    if !is_live && !has_more {
        *state = State::Done;
    }
    Ok(has_more)
}

/// Stands for a damaged line, or for the unknown number of records that rotation has removed.
fn unread_records(start: &Record) -> Record {
    let note = Some("records were damaged, or rotated out before the agent read them".into());
    Record::new(start.identity.clone(), Event { note, ..Event::dropped(1) })
}

//! Writes the log of one run, and rotates its files.
//!
//! A disk error never affects the task. The records that it loses are counted, and the count is
//! written once the disk works again.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use wasmlsm_policy::node::Storage;

use super::layout::{LAYOUT_VERSION, TIME_DIGITS, TOTALS_FILE, file_numbers, log_file};
use super::prune::{prune_if_due, prune_now};
use super::totals::Totals;
use crate::{Event, Identity, Op, Record};

/// A file is rotated when it reaches `max-size` divided by this number.
const FILE_SIZE_DIVISOR: u64 = 64;
/// How many files a run keeps in addition to its first file.
const MAX_RECENT_FILES: usize = 3;
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Writes the log of one run.
#[derive(Debug)]
pub struct Writer {
    storage: Storage,
    directory: PathBuf,
    /// The serialized start record, which becomes the first line of the log.
    start_line: String,
    open: Option<OpenLog>,
    buffer: String,
    /// The sum of the counts of the events in `buffer`.
    buffered_events: u64,
    /// The number of events that could not be written, and that no drop record mentions yet.
    lost_events: u64,
    has_warned_of_loss: bool,
    has_warned_of_stale_totals: bool,
    totals: Totals,
}

#[derive(Debug)]
struct OpenLog {
    /// The locked directory of the run. The lock shows other processes that the run has not ended.
    _lock: File,
    file: File,
    number: u64,
    size: u64,
}

impl Writer {
    /// Prepares a log in `storage` whose first record will be `start`. Nothing is written to disk
    /// yet.
    pub fn new(storage: Storage, identity: Identity, start: Event) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let name = format!("{now:0TIME_DIGITS$}-{}", identity.task.replace('/', "_"));
        Self {
            directory: storage.dir.join(LAYOUT_VERSION).join(name),
            storage,
            start_line: Record::new(identity.clone(), start).json() + "\n",
            open: None,
            buffer: String::new(),
            buffered_events: 0,
            lost_events: 0,
            has_warned_of_loss: false,
            has_warned_of_stale_totals: false,
            totals: Totals { identity, ..Totals::default() },
        }
    }

    /// Creates the log now and returns its directory. This is for a task that must not run without
    /// a log.
    pub fn create(&mut self) -> io::Result<&std::path::Path> {
        self.ensure_open()?;
        Ok(&self.directory)
    }

    fn ensure_open(&mut self) -> io::Result<&mut OpenLog> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self
                .create_first_file()
                .inspect_err(|_| drop(fs::remove_dir_all(&self.directory)))?,
        };
        Ok(self.open.insert(open))
    }

    fn create_first_file(&self) -> io::Result<OpenLog> {
        prune_if_due(&self.storage);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let lock = File::open(&self.directory)?;
        lock.lock()?;
        let mut file =
            File::options().append(true).create_new(true).open(log_file(&self.directory, 0))?;
        file.write_all(self.start_line.as_bytes())?;
        Ok(OpenLog { _lock: lock, file, number: 0, size: self.start_line.len() as u64 })
    }

    pub(crate) fn write(&mut self, event: Event) {
        let Totals { counts, dropped, .. } = &mut self.totals;
        if let Some((verdict, layer)) = event.verdict.zip(event.layer) {
            let key = (event.op, verdict, layer);
            match counts.iter_mut().find(|(op, verdict, layer, _)| (*op, *verdict, *layer) == key) {
                Some((.., count)) => *count = count.saturating_add(event.count),
                None => counts.push((event.op, verdict, layer, event.count)),
            }
        } else if event.op == Op::Drop {
            *dropped = dropped.saturating_add(event.count);
        }
        self.buffered_events = self.buffered_events.saturating_add(event.count);
        self.buffer += &self.record_line(event);
        if self.buffer.len() as u64
            >= (MAX_BUFFER_BYTES as u64).min(self.storage.max_size / FILE_SIZE_DIVISOR)
        {
            self.flush();
        }
    }

    fn record_line(&self, event: Event) -> String {
        Record::new(self.totals.identity.clone(), event).json() + "\n"
    }

    pub(crate) fn flush(&mut self) {
        let (mut lines, count) =
            (std::mem::take(&mut self.buffer), std::mem::take(&mut self.buffered_events));
        if self.lost_events > 0 {
            lines.insert_str(0, &self.record_line(Event::dropped(self.lost_events)));
        }
        if lines.is_empty() {
            return;
        }
        let Err(error) = self.append(&lines) else { return self.lost_events = 0 };
        self.lost_events = self.lost_events.saturating_add(count);
        self.totals.dropped = self.totals.dropped.saturating_add(count);
        if !std::mem::replace(&mut self.has_warned_of_loss, true) {
            self.warn("audit records are being lost", &error);
        }
    }

    fn warn(&self, consequence: &str, error: &io::Error) {
        let (task, dir) = (&self.totals.identity.task, self.storage.dir.display());
        ::log::warn!("task {task}: {consequence}: cannot write to {dir}: {error}");
    }

    fn append(&mut self, lines: &str) -> io::Result<()> {
        if self.ensure_open()?.size >= self.storage.max_size / FILE_SIZE_DIVISOR {
            self.rotate()?;
        }
        let open = self.ensure_open()?;
        // A partial write is truncated away, because half a line would corrupt the next record too.
        open.file
            .write_all(lines.as_bytes())
            .inspect_err(|_| drop(open.file.set_len(open.size)))?;
        open.size += lines.len() as u64;
        Ok(())
    }

    /// Starts a new file and removes old ones. If the logs exceed `max-size` even after pruning,
    /// only the run's first file is kept.
    fn rotate(&mut self) -> io::Result<()> {
        let kept = if prune_now(&self.storage) { MAX_RECENT_FILES - 1 } else { 0 };
        for old in file_numbers(&self.directory)?.into_iter().skip(1).rev().skip(kept) {
            fs::remove_file(log_file(&self.directory, old))?;
        }
        let directory = self.directory.clone();
        let open = self.ensure_open()?;
        open.file = File::options()
            .append(true)
            .create_new(true)
            .open(log_file(&directory, open.number + 1))?;
        (open.number, open.size) = (open.number + 1, 0);
        Ok(())
    }

    pub(crate) fn save_totals(&mut self) {
        self.flush();
        if self.open.is_some() {
            let (staged, text) =
                (self.directory.join("totals.new"), serde_json::to_vec(&self.totals));
            let saved = text
                .map_err(io::Error::from)
                .and_then(|text| fs::write(&staged, text))
                .and_then(|()| fs::rename(&staged, self.directory.join(TOTALS_FILE)));
            // The recorder tries again the next time that it flushes its counts.
            if let Err(error) = saved
                && !std::mem::replace(&mut self.has_warned_of_stale_totals, true)
            {
                self.warn("its metrics are out of date", &error);
            }
        }
    }

    /// Closes the log, and prunes the logs if this one has grown large enough to matter.
    pub(crate) fn close(self) {
        if self.open.is_some_and(|open| open.number > 0 || open.size > MAX_BUFFER_BYTES as u64) {
            prune_now(&self.storage);
        }
    }
}

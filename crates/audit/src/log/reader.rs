//! Reads audit logs, which a writer may be appending to and rotating at the same time.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::layout::{
    LAYOUT_VERSION, TIME_DIGITS, TOTALS_FILE, file_numbers, list_directory, log_file,
    none_if_missing,
};
use super::totals::Totals;
use crate::text::MAX_LINE_LENGTH;
use crate::{Identity, Record};

/// The log of one run of a task.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    /// The start time in nanoseconds since the Unix epoch. This field is first so that runs sort by
    /// it.
    started: u64,
    directory: PathBuf,
    /// The task's id in containerd.
    pub task: String,
}

/// Lists the runs that have a log in `dir`, the oldest first.
pub fn runs(dir: &Path) -> io::Result<Vec<Run>> {
    let mut runs = Vec::new();
    for entry in list_directory(&dir.join(LAYOUT_VERSION))? {
        if none_if_missing(entry.file_type())?.is_some_and(|kind| !kind.is_file()) {
            runs.extend(Run::from_directory(entry.path()));
        }
    }
    runs.sort();
    Ok(runs)
}

impl Run {
    /// The run whose log is in `directory`, or `None` if the name is not `NANOSECONDS-TASK`.
    pub fn from_directory(directory: PathBuf) -> Option<Self> {
        let (started, task) = directory.file_name()?.to_str()?.split_once('-')?;
        // The writer pads the time to a fixed width, so a name such as `2026-backup` is not a log.
        let started = started.parse().ok().filter(|_| started.len() == TIME_DIGITS)?;
        Some(Self { started, task: task.into(), directory })
    }

    /// The directory that contains the run's log files.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// When the run's task was created.
    pub fn started(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.started)
    }

    /// Whether the log is still being written. If that cannot be determined, the answer is true, so
    /// that the log is not pruned.
    pub fn is_live(&self) -> bool {
        match File::open(&self.directory) {
            Ok(directory) => directory.try_lock_shared().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// Like [`Self::read_identity`], but also returns `None` on an error.
    pub fn identity(&self) -> Option<Identity> {
        self.read_identity().ok()?
    }

    /// Reads the task's identity from the first record. Returns `None` if there is no record yet.
    pub fn read_identity(&self) -> io::Result<Option<Identity>> {
        self.read_first()
    }

    /// Reads the first record, which is the start event. Returns `None` if there is no record yet.
    pub fn read_start(&self) -> io::Result<Option<Record>> {
        self.read_first()
    }

    fn read_first<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        let mut cursor = self.cursor();
        loop {
            match cursor.next_entry()? {
                Entry::Line(line) => return Ok(Some(serde_json::from_slice(line)?)),
                Entry::Gap => {}
                Entry::End => return Ok(None),
            }
        }
    }

    /// Like [`Self::read_totals`], but also returns `None` on an error.
    pub fn totals(&self) -> Option<Totals> {
        self.read_totals().ok()?
    }

    /// Reads the run's totals, which are up to a minute old while the task is running. Returns
    /// `None` if none have been saved yet.
    pub fn read_totals(&self) -> io::Result<Option<Totals>> {
        let bytes = none_if_missing(fs::read(self.directory.join(TOTALS_FILE)))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    }

    /// A cursor that is positioned before the first record.
    pub fn cursor(&self) -> Cursor {
        Cursor { directory: self.directory.clone(), next_number: 0, file: None, line: Vec::new() }
    }

    /// A cursor that continues from `position`. If rotation has removed that position's file, its
    /// first entry is a gap.
    pub fn cursor_at(&self, position: Position) -> io::Result<Cursor> {
        let mut cursor = Cursor { next_number: position.file, ..self.cursor() };
        let path = log_file(&self.directory, position.file);
        if let Some(mut file) = none_if_missing(File::open(path))? {
            file.seek(SeekFrom::Start(position.offset))?;
            cursor.file = Some(BufReader::with_capacity(1 << 16, file));
            cursor.next_number = position.file.saturating_add(1);
        }
        Ok(cursor)
    }

    /// The position after the last record that has been written so far.
    pub fn end(&self) -> io::Result<Position> {
        let file = file_numbers(&self.directory)?.pop().unwrap_or(0);
        let metadata = none_if_missing(log_file(&self.directory, file).metadata())?;
        Ok(Position { file, offset: metadata.map_or(0, |metadata| metadata.len()) })
    }
}

/// A place between two lines of a run's log, which can be stored. The default is the beginning.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    file: u64,
    offset: u64,
}

/// Reads a run's log line by line.
#[derive(Debug)]
pub struct Cursor {
    directory: PathBuf,
    /// The number of the log file that should follow `file`.
    next_number: u64,
    file: Option<BufReader<File>>,
    line: Vec<u8>,
}

/// The next item in a log.
#[derive(Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// One line, which is a record unless the file is damaged.
    Line(&'a [u8]),
    /// Records are missing here, because rotation has removed their files.
    Gap,
    /// The current end of the log. The writer may append more later.
    End,
}

impl Cursor {
    /// Advances by one line. It may be called again after [`Entry::End`], to follow a growing log.
    pub fn next_entry(&mut self) -> io::Result<Entry<'_>> {
        loop {
            if self.read_line()? {
                return Ok(Entry::Line(&self.line));
            }
            let Some(number) = file_numbers(&self.directory)?
                .into_iter()
                .find(|number| *number >= self.next_number)
            else {
                return Ok(Entry::End);
            };
            // The writer may have added lines to the current file just before it created the next
            // one.
            if self.read_line()? {
                return Ok(Entry::Line(&self.line));
            }
            let opened = match File::open(log_file(&self.directory, number)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            self.file = Some(BufReader::with_capacity(1 << 16, opened));
            self.line.clear();
            if std::mem::replace(&mut self.next_number, number.saturating_add(1)) != number {
                return Ok(Entry::Gap);
            }
        }
    }

    /// The position after the last line that was returned.
    pub fn position(&mut self) -> io::Result<Position> {
        let Some(file) = &mut self.file else {
            return Ok(Position { file: self.next_number, offset: 0 });
        };
        let unreturned = if is_complete(&self.line) { 0 } else { self.line.len() as u64 };
        Ok(Position { file: self.next_number - 1, offset: file.stream_position()? - unreturned })
    }

    /// Reads into `self.line`, and returns whether the line is complete. An incomplete line is
    /// kept, and the next call continues it.
    fn read_line(&mut self) -> io::Result<bool> {
        if is_complete(&self.line) {
            self.line.clear();
        }
        if let Some(file) = &mut self.file {
            file.take(MAX_LINE_LENGTH).read_until(b'\n', &mut self.line)?;
        }
        Ok(is_complete(&self.line))
    }
}

fn is_complete(line: &[u8]) -> bool {
    line.ends_with(b"\n") || line.len() as u64 >= MAX_LINE_LENGTH
}

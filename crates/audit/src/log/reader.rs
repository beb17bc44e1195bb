//! Reads logs, which may be growing and rotating meanwhile.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{LAYOUT, TIME_DIGITS, TOTALS, Totals, entries, file, numbers, unless_missing};
use crate::Identity;
use crate::text::LONGEST_LINE;

/// The log of one run of a task.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    /// In nanoseconds since 1970. It is first, for the order.
    started: u64,
    folder: PathBuf,
    /// containerd's id.
    pub task: String,
}

/// Every run in `dir`, the oldest first.
pub fn runs(dir: &Path) -> io::Result<Vec<Run>> {
    let mut runs = Vec::new();
    for entry in entries(&dir.join(LAYOUT))? {
        if unless_missing(entry.file_type())?.is_some_and(|kind| !kind.is_file()) {
            runs.extend(Run::at(entry.path()));
        }
    }
    runs.sort();
    Ok(runs)
}

impl Run {
    /// The one whose files are in `folder`, unless that is not named as a log is.
    pub fn at(folder: PathBuf) -> Option<Self> {
        let (started, task) = folder.file_name()?.to_str()?.split_once('-')?;
        // The writer pads the time, so a name such as `2026-backup` is not one of its.
        let started = started.parse().ok().filter(|_| started.len() == TIME_DIGITS)?;
        Some(Self { started, task: task.into(), folder })
    }

    /// Where its files are.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// When its task was created.
    pub fn started(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.started)
    }

    /// Whether it is still being written. If that cannot be told, it is taken to be, so that it is
    /// not pruned.
    pub fn is_live(&self) -> bool {
        match File::open(&self.folder) {
            Ok(folder) => folder.try_lock_shared().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// As [`Self::read_identity`], with `None` for a failure too.
    pub fn identity(&self) -> Option<Identity> {
        self.read_identity().ok()?
    }

    /// Whose it is, by its first record, or `None` if it has no record yet.
    pub fn read_identity(&self) -> io::Result<Option<Identity>> {
        let mut cursor = self.cursor();
        loop {
            match cursor.next_entry()? {
                Entry::Line(line) => return Ok(Some(serde_json::from_slice(line)?)),
                Entry::Gap => {}
                Entry::End => return Ok(None),
            }
        }
    }

    /// As [`Self::read_totals`], with `None` for a failure too.
    pub fn totals(&self) -> Option<Totals> {
        self.read_totals().ok()?
    }

    /// Its counts, which are up to a minute behind while it runs, or `None` if it has none yet.
    pub fn read_totals(&self) -> io::Result<Option<Totals>> {
        let bytes = unless_missing(fs::read(self.folder.join(TOTALS)))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    }

    /// A place before its first record.
    pub fn cursor(&self) -> Cursor {
        Cursor { folder: self.folder.clone(), next: 0, file: None, line: Vec::new() }
    }
}

/// A place in a run's log.
#[derive(Debug)]
pub struct Cursor {
    folder: PathBuf,
    /// The number of the file after `file`.
    next: u64,
    file: Option<BufReader<File>>,
    line: Vec<u8>,
}

/// What comes next in a log.
#[derive(Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// A record, unless the file is damaged.
    Line(&'a [u8]),
    /// Files that rotation has removed.
    Gap,
    /// Nothing, for now.
    End,
}

impl Cursor {
    /// Moves on by one line. After [`Entry::End`] it may be asked again.
    pub fn next_entry(&mut self) -> io::Result<Entry<'_>> {
        loop {
            if self.read_line()? {
                return Ok(Entry::Line(&self.line));
            }
            let Some(number) =
                numbers(&self.folder)?.into_iter().find(|number| *number >= self.next)
            else {
                return Ok(Entry::End);
            };
            // The last lines of this file may have come just before that one was made.
            if self.read_line()? {
                return Ok(Entry::Line(&self.line));
            }
            let opened = match File::open(file(&self.folder, number)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            self.file = Some(BufReader::with_capacity(1 << 16, opened));
            self.line.clear();
            if std::mem::replace(&mut self.next, number.saturating_add(1)) != number {
                return Ok(Entry::Gap);
            }
        }
    }

    /// Whether `line` is now whole. If not, it keeps what has come.
    fn read_line(&mut self) -> io::Result<bool> {
        let is_whole = |line: &[u8]| line.ends_with(b"\n") || line.len() as u64 >= LONGEST_LINE;
        if is_whole(&self.line) {
            self.line.clear();
        }
        if let Some(file) = &mut self.file {
            file.take(LONGEST_LINE).read_until(b'\n', &mut self.line)?;
        }
        Ok(is_whole(&self.line))
    }
}

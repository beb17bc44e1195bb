//! Reads logs, which may be growing and rotating meanwhile.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{LAYOUT, TOTALS, Totals, file, numbers};
use crate::Identity;
use crate::text::LONGEST_LINE;

/// The log of one run of a task.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    /// First, for the order.
    started: String,
    folder: PathBuf,
    /// containerd's id.
    pub task: String,
}

/// Every run in `dir`, the oldest first.
pub fn runs(dir: &Path) -> io::Result<Vec<Run>> {
    let entries = match dir.join(LAYOUT).read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut runs: Vec<_> = entries.flatten().filter_map(|entry| Run::at(entry.path())).collect();
    runs.sort();
    Ok(runs)
}

impl Run {
    /// The one whose files are in `folder`.
    pub fn at(folder: PathBuf) -> Option<Self> {
        let (started, task) = folder.file_name()?.to_str()?.split_once('-')?;
        Some(Self { started: started.into(), task: task.into(), folder })
    }

    /// Where its files are.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// When its task was created.
    pub fn started(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.started.parse().unwrap_or_default())
    }

    /// Whether it is still being written.
    pub fn is_live(&self) -> bool {
        File::open(&self.folder).is_ok_and(|folder| folder.try_lock_shared().is_err())
    }

    /// Whose it is, by its first record.
    pub fn identity(&self) -> Option<Identity> {
        let mut cursor = self.cursor();
        let Ok(Entry::Line(line)) = cursor.next_entry() else { return None };
        serde_json::from_slice(line).ok()
    }

    /// Its counts, which are up to a minute behind while it runs.
    pub fn totals(&self) -> Option<Totals> {
        serde_json::from_slice(&fs::read(self.folder.join(TOTALS)).ok()?).ok()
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
            let Some(number) = numbers(&self.folder).into_iter().find(|own| *own >= self.next)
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

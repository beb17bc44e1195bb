//! Writes one run's records. A disk that fails costs records, which are counted, and nothing else.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use wasmlsm_policy::node::Storage;

use super::{LAYOUT, TIME_DIGITS, TOTALS, Totals, file, numbers, prune};
use crate::{Event, Identity, Op, Record};

/// A file has this part of the node's room.
const SHARE: u64 = 64;
/// How many files a run keeps besides its first.
const LATEST: usize = 3;
const BUFFER: usize = 64 << 10;

/// The log of one run.
#[derive(Debug)]
pub struct Writer {
    storage: Storage,
    folder: PathBuf,
    /// The first line.
    start: String,
    open: Option<Open>,
    buffer: String,
    /// How many events the buffer stands for.
    buffered: u64,
    /// Those that could not be written, and of which the log does not know yet.
    unwritten: u64,
    has_complained: bool,
    has_stale_totals: bool,
    totals: Totals,
}

#[derive(Debug)]
struct Open {
    _lock: File,
    file: File,
    number: u64,
    size: u64,
}

impl Writer {
    /// A log in `storage` whose first record will be `start`. Nothing is written yet.
    pub fn new(storage: Storage, identity: Identity, start: Event) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let name = format!("{now:0TIME_DIGITS$}-{}", identity.task.replace('/', "_"));
        Self {
            folder: storage.dir.join(LAYOUT).join(name),
            storage,
            start: Record::new(identity.clone(), start).json() + "\n",
            open: None,
            buffer: String::new(),
            buffered: 0,
            unwritten: 0,
            has_complained: false,
            has_stale_totals: false,
            totals: Totals { identity, ..Totals::default() },
        }
    }

    /// Makes the log now, for a task that must not run without one.
    pub fn create(&mut self) -> io::Result<&std::path::Path> {
        self.opened()?;
        Ok(&self.folder)
    }

    fn opened(&mut self) -> io::Result<&mut Open> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.first_file().inspect_err(|_| drop(fs::remove_dir_all(&self.folder)))?,
        };
        Ok(self.open.insert(open))
    }

    fn first_file(&self) -> io::Result<Open> {
        prune::now_and_then(&self.storage);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = File::open(&self.folder)?;
        lock.lock()?;
        let mut file = File::options().append(true).create_new(true).open(file(&self.folder, 0))?;
        file.write_all(self.start.as_bytes())?;
        Ok(Open { _lock: lock, file, number: 0, size: self.start.len() as u64 })
    }

    pub(crate) fn write(&mut self, event: Event) {
        let Totals { counts, dropped, .. } = &mut self.totals;
        if let Some((verdict, layer)) = event.verdict.zip(event.layer) {
            let is_its = |own: &(_, _, _, _)| (own.0, own.1, own.2) == (event.op, verdict, layer);
            match counts.iter_mut().find(|own| is_its(own)) {
                Some((.., count)) => *count = count.saturating_add(event.count),
                None => counts.push((event.op, verdict, layer, event.count)),
            }
        } else if event.op == Op::Drop {
            *dropped = dropped.saturating_add(event.count);
        }
        self.buffered = self.buffered.saturating_add(event.count);
        self.buffer += &self.line(event);
        if self.buffer.len() as u64 >= (BUFFER as u64).min(self.storage.max_size / SHARE) {
            self.flush();
        }
    }

    fn line(&self, event: Event) -> String {
        Record::new(self.totals.identity.clone(), event).json() + "\n"
    }

    pub(crate) fn flush(&mut self) {
        let (mut lines, count) =
            (std::mem::take(&mut self.buffer), std::mem::take(&mut self.buffered));
        if self.unwritten > 0 {
            lines.insert_str(0, &self.line(Event::dropped(self.unwritten)));
        }
        if lines.is_empty() {
            return;
        }
        let Err(error) = self.append(&lines) else { return self.unwritten = 0 };
        self.unwritten = self.unwritten.saturating_add(count);
        self.totals.dropped = self.totals.dropped.saturating_add(count);
        if !std::mem::replace(&mut self.has_complained, true) {
            self.warn("audit records are being lost", &error);
        }
    }

    fn warn(&self, consequence: &str, error: &io::Error) {
        let (task, dir) = (&self.totals.identity.task, self.storage.dir.display());
        ::log::warn!("task {task}: {consequence}: cannot write to {dir}: {error}");
    }

    fn append(&mut self, lines: &str) -> io::Result<()> {
        if self.opened()?.size >= self.storage.max_size / SHARE {
            self.rotate()?;
        }
        let open = self.opened()?;
        // Half a line would spoil the next one too.
        open.file
            .write_all(lines.as_bytes())
            .inspect_err(|_| drop(open.file.set_len(open.size)))?;
        open.size += lines.len() as u64;
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        let kept = if prune::now(&self.storage) { LATEST - 1 } else { 0 };
        for old in numbers(&self.folder)?.into_iter().skip(1).rev().skip(kept) {
            fs::remove_file(file(&self.folder, old))?;
        }
        let folder = self.folder.clone();
        let open = self.opened()?;
        open.file =
            File::options().append(true).create_new(true).open(file(&folder, open.number + 1))?;
        (open.number, open.size) = (open.number + 1, 0);
        Ok(())
    }

    pub(crate) fn save_totals(&mut self) {
        self.flush();
        if self.open.is_some() {
            let (staged, text) = (self.folder.join("totals.new"), serde_json::to_vec(&self.totals));
            let saved = text
                .map_err(io::Error::from)
                .and_then(|text| fs::write(&staged, text))
                .and_then(|()| fs::rename(&staged, self.folder.join(TOTALS)));
            // The next sweep tries again.
            if let Err(error) = saved
                && !std::mem::replace(&mut self.has_stale_totals, true)
            {
                self.warn("its metrics are out of date", &error);
            }
        }
    }

    pub(crate) fn close(self) {
        if self.open.is_some_and(|open| open.number > 0 || open.size > BUFFER as u64) {
            prune::now(&self.storage);
        }
    }
}

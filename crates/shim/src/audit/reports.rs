//! Reads one of the kernel's ring buffers for a task, together with the counts of repeated reports.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use wasmlsm_audit::Event;
use wasmlsm_confine::bpf::watch::{EventReader, KernelEvent};

/// How long the kernel counts the repeats of a report before the counts are fetched.
const REPEAT_WINDOW: Duration = Duration::from_secs(1);
/// The number of batches that it takes to empty a full ring buffer.
const MAX_BATCHES: usize = 512;

pub struct Reports {
    reader: EventReader,
    /// The reports whose repeats the kernel is counting, each with the event that it was converted
    /// to.
    repeating: Vec<(KernelEvent, Option<Event>)>,
    due: Option<Instant>,
}

impl Reports {
    pub fn new(reader: EventReader) -> Self {
        Self { reader, repeating: Vec::new(), due: None }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }

    /// The time at which the counts of repeats must next be fetched.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn set_report_allowed(&self, report_allowed: bool) -> Result<()> {
        Ok(self.reader.set_report_allowed(report_allowed)?)
    }

    /// Passes one batch of reports to `each`. With `all`, it passes every pending report and every
    /// count of repeats. `convert` returns the event for a report, and the taint that it caused.
    pub fn read(
        &mut self,
        all: bool,
        convert: impl Fn(&KernelEvent) -> (Option<Event>, Option<Event>),
        mut each: impl FnMut(Event),
    ) {
        let mut handle_report = |report: KernelEvent| {
            let (event, taint) = convert(&report);
            event.iter().cloned().chain(taint).for_each(&mut each);
            self.repeating.push((report, event));
        };
        let _ =
            (0..if all { MAX_BATCHES } else { 1 }).all(|_| self.reader.read(&mut handle_report));
        let mut is_due =
            || *self.due.get_or_insert_with(|| Instant::now() + REPEAT_WINDOW) <= Instant::now();
        if !all && (self.repeating.is_empty() || !is_due()) {
            return;
        }
        self.due = None;
        for (report, event) in std::mem::take(&mut self.repeating) {
            let count = self.reader.take_repeats(&report);
            event
                .filter(|_| count > 0)
                .into_iter()
                .for_each(|event| each(Event { count, ..event }));
        }
        match self.reader.take_dropped() {
            0 => {}
            lost => each(Event::dropped(lost)),
        }
    }
}

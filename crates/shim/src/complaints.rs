//! Why libcontainer or a hook failed. Their errors say only which step did.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::{Result, anyhow};
use rustix::fs::MemfdFlags;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::NoSubscriber;
use tracing::{Event, Level, Metadata, Subscriber};
use wasmlsm_policy::printable;

/// How much goes into an error.
const QUOTED: usize = 1000;
/// After these, each step up the stack says again that it has failed.
const LINES: usize = 2;

/// Does `work` in a worker. To its error it adds what was first written to stderr or traced as an
/// error meanwhile, here or in a process forked from here.
pub fn quoted<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let complaints = File::from(rustix::fs::memfd_create("complaints", MemfdFlags::CLOEXEC)?);
    rustix::stdio::dup2_stderr(&complaints)?;
    tracing::subscriber::with_default(Errors(complaints.try_clone()?), work).map_err(|error| {
        let mut text = [0; QUOTED];
        let length = complaints.read_at(&mut text, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..length]);
        match text.lines().take(LINES).collect::<Vec<_>>().join("; ").trim() {
            "" => error,
            text => anyhow!("{error:#} ({})", printable(text)),
        }
    })
}

/// Ends the collecting in this process, which is going to close the file.
pub fn stop() {
    std::mem::forget(tracing::subscriber::set_default(NoSubscriber::new()));
}

struct Errors(File);

impl Subscriber for Errors {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() == Level::ERROR
    }

    fn event(&self, event: &Event<'_>) {
        let mut values = Vec::new();
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            values.push(format!("{value:?}"))
        });
        let _ = writeln!(&self.0, "{}", values.join(": "));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

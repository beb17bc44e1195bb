//! Captures the reason why libcontainer or a hook failed. Their errors name only the step that
//! failed, while the cause goes to `tracing` or to stderr.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use rustix::fs::MemfdFlags;
use tracing::subscriber::NoSubscriber;
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, filter, fmt};
use wasmlsm_policy::printable;

/// The most bytes of captured text that are added to an error.
const MAX_BYTES: usize = 1000;
/// Only the first lines have the cause. In the later ones, each caller repeats that it has failed.
const MAX_LINES: usize = 2;

/// Runs `work`. If it fails, the error is extended with the first lines that this process or its
/// children wrote to stderr or traced as errors meanwhile.
///
/// Only a worker may call this, because it replaces stderr for good.
pub fn with_captured_errors<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let capture = File::from(rustix::fs::memfd_create("errors", MemfdFlags::CLOEXEC)?);
    rustix::stdio::dup2_stderr(&capture)?;
    capture_into(Arc::new(capture), work)
}

/// Stops capturing in this process. Init calls it because it is about to close the capture file.
pub fn stop() {
    std::mem::forget(tracing::subscriber::set_default(NoSubscriber::new()));
}

fn capture_into<T>(capture: Arc<File>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    tracing::subscriber::with_default(error_subscriber(capture.clone()), work).map_err(|error| {
        let mut text = [0; MAX_BYTES];
        let length = capture.read_at(&mut text, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..length]);
        match text.lines().take(MAX_LINES).collect::<Vec<_>>().join("; ").trim() {
            "" => error,
            text => anyhow!("{error:#} ({})", printable(text)),
        }
    })
}

/// Returns a subscriber that writes the values of each error event to `file`, one event to a line.
fn error_subscriber(file: Arc<File>) -> impl Subscriber + Send + Sync {
    let is_error = |event: &Metadata<'_>| event.is_event() && *event.level() == Level::ERROR;
    let values = fmt::format::debug_fn(|line, _name, value| write!(line, "{value:?}"));
    let layer = fmt::layer().fmt_fields(values.delimited(": ")).with_writer(file);
    let layer = layer.without_time().with_level(false).with_target(false);
    tracing_subscriber::registry().with(layer.with_filter(filter::filter_fn(is_error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_of(work: impl FnOnce()) -> String {
        let failed = capture_into::<()>(Arc::new(tempfile::tempfile().unwrap()), || {
            work();
            Err(anyhow!("the step failed"))
        });
        failed.unwrap_err().to_string()
    }

    #[test]
    fn an_error_gains_the_first_traced_errors_and_no_warning() {
        let error = error_of(|| {
            tracing::warn!("harmless");
            tracing::error!(errno = 2, "cannot mount");
            tracing::error!("cannot prepare the root");
            tracing::error!("cannot create the container");
        });
        assert_eq!(error, "the step failed (cannot mount: 2; cannot prepare the root)");
    }

    #[test]
    fn an_error_is_unchanged_when_nothing_was_traced() {
        assert_eq!(error_of(|| ()), "the step failed");
    }
}

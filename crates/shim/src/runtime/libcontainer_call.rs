//! The set-up and the error handling that every call into libcontainer needs.

use std::error::Error;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use libcontainer::error::LibcontainerError;

use crate::oci::bundle::Bundle;
use crate::sys::log_capture;

/// The directory in which libcontainer keeps the state of the task.
pub fn state_root(bundle: &Bundle) -> PathBuf {
    Bundle::state_directory(&bundle.path).join("state")
}

/// Makes the bundle this worker's working directory.
///
/// A worker starts in the bundle of its pod's first task. That bundle may have been removed since,
/// and libcontainer fails if the working directory does not exist.
pub fn enter_bundle(bundle: &Bundle) -> Result<()> {
    std::env::set_current_dir(&bundle.path).context("cannot enter the bundle")
}

/// Runs `call`, and adds to its error the causes that libcontainer only logs.
pub fn with_causes(call: impl FnOnce() -> Result<(), LibcontainerError>) -> Result<()> {
    log_capture::with_captured_errors(|| call().map_err(|error| anyhow!(describe(&error))))
}

/// Names each cause of `error` once. Some of libcontainer's errors repeat their cause in their own
/// message, and others omit it.
fn describe(error: &dyn Error) -> String {
    let mut text = error.to_string();
    let mut cause = error.source();
    while let Some(next) = cause {
        if !text.contains(&next.to_string()) {
            text += &format!(": {next}");
        }
        cause = next.source();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_named_exactly_once() {
        let error = anyhow!("EPERM").context("cannot mount: EPERM").context("cannot build");
        assert_eq!(describe(error.as_ref()), "cannot build: cannot mount: EPERM");
    }
}

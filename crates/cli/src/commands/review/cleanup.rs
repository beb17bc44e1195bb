//! A child process that removes the staged file of a `wasmlsm commit` that was killed.
//!
//! No system call both gives a name to a new file and replaces an existing one, so a commit briefly
//! leaves a `.wasmlsm-*` file in the original directory. The commit cannot catch SIGKILL to remove
//! that file, but its death closes the pipe that the cleanup process is reading.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};

use anyhow::{Context, Result, ensure};
use wasmlsm_review::Review;

use crate::support::errors;

/// The commit's handle to its cleanup process.
pub struct CleanupProcess {
    pipe: PipeWriter,
    /// Both processes share the lock on this file, so the next commit waits for the cleanup to end.
    staging_lock: File,
}

/// The message that the commit has started. If it is the last message, the commit was interrupted.
const ARMED: u8 = b'+';
/// The message that the commit has finished and left no staged file.
const DISARMED: u8 = b'-';

impl CleanupProcess {
    /// Starts the cleanup process, which does nothing unless [`Self::arm`] is called.
    pub fn fork(review: &Review) -> Result<Self> {
        let (reader, pipe) = io::pipe()?;
        let staging_lock = review.open_staging_lock()?;
        // SAFETY: the commit command has started no thread, so the child may run any code.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, "cannot start a process: {}", io::Error::last_os_error());
        if child == 0 {
            drop(pipe);
            let cleaned = clean_up_after_parent(reader, review).inspect_err(errors::report);
            wasmlsm_guest::exit(cleaned.is_err().into());
        }
        // The child gets its own process group, so that neither Ctrl-C nor another signal to the
        // commit's group reaches it.
        let child = rustix::process::Pid::from_raw(child);
        rustix::process::setpgid(child, child).context("cannot start a process group")?;
        Ok(Self { pipe, staging_lock })
    }

    /// Makes the child clean up if this process exits before [`Self::disarm`]. The caller must have
    /// locked the review.
    pub fn arm(&self) -> Result<()> {
        self.staging_lock.lock().context("cannot wait for the end of an earlier commit")?;
        Ok((&self.pipe).write_all(&[ARMED])?)
    }

    /// Tells the child that the commit has finished normally.
    pub fn disarm(mut self) -> Result<()> {
        Ok(self.pipe.write_all(&[DISARMED])?)
    }
}

/// Runs in the child. Waits for the pipe to close, and removes the staged files if still armed.
fn clean_up_after_parent(mut pipe: PipeReader, review: &Review) -> Result<()> {
    let mut messages = Vec::new();
    pipe.read_to_end(&mut messages)?;
    // If the layers cannot be opened, the commit has reported that error and has written nothing.
    if let (Some(&ARMED), Ok(layers)) = (messages.last(), review.layers()) {
        layers.iter().try_for_each(|layer| layer.remove_staged())?;
    }
    Ok(())
}

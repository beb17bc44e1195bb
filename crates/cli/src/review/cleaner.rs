//! A process that outlives a killed `wasmlsm commit`, to remove the file that it was staging.
//!
//! No system call both names a new file and replaces an old one, so for a moment a commit has a
//! `.wasmlsm-*` name in the original. SIGKILL cannot be caught, but it closes the pipe to this process.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};

use anyhow::{Context, Result, ensure};
use wasmlsm_review::Review;

pub struct Cleaner {
    pipe: PipeWriter,
    /// Both processes share its lock, so the next commit waits until the cleaning is done.
    staging_lock: File,
}

const ARMED: u8 = b'+';
const DISMISSED: u8 = b'-';

impl Cleaner {
    pub fn fork(review: &Review) -> Result<Self> {
        let (reader, pipe) = io::pipe()?;
        let staging_lock = review.open_staging_lock()?;
        // SAFETY: the commit command has started no thread, so the child may run any code.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, "cannot start a process: {}", io::Error::last_os_error());
        if child == 0 {
            drop(pipe);
            let cleaned = clean(reader, review).inspect_err(crate::report);
            wasmlsm_guest::exit(cleaned.is_err().into());
        }
        // In a group of its own, it gets neither the terminal's Ctrl-C nor a signal to our group.
        let child = rustix::process::Pid::from_raw(child);
        rustix::process::setpgid(child, child).context("cannot start a process group")?;
        Ok(Self { pipe, staging_lock })
    }

    /// From now on it cleans up if this process ends. Call it with the review locked.
    pub fn arm(&self) -> Result<()> {
        self.staging_lock.lock().context("cannot wait for the end of an earlier commit")?;
        Ok((&self.pipe).write_all(&[ARMED])?)
    }

    /// Says that the commit has ended in order.
    pub fn dismiss(mut self) -> Result<()> {
        Ok(self.pipe.write_all(&[DISMISSED])?)
    }
}

fn clean(mut pipe: PipeReader, review: &Review) -> Result<()> {
    let mut messages = Vec::new();
    pipe.read_to_end(&mut messages)?;
    // If the layers do not open, the commit has said why and has written nothing.
    if let (Some(&ARMED), Ok(layers)) = (messages.last(), review.layers()) {
        layers.iter().try_for_each(|layer| layer.remove_staged())?;
    }
    Ok(())
}

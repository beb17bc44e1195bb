//! The OCI hooks that we run ourselves, and what a failing hook had to say.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, anyhow};
use libcontainer::container::{ContainerStatus, State};
use oci_spec::runtime::Hook;
use rustix::fs::MemfdFlags;
use wasmlsm_policy::printable;

use crate::bundle::Bundle;

/// How much of a hook's stderr goes into an error.
const TAIL: u64 = 1000;

/// Runs `hooks` in order, up to the first that fails.
pub fn run(
    bundle: &Bundle,
    hooks: Vec<Hook>,
    status: ContainerStatus,
    pid: Option<i32>,
) -> Result<()> {
    let mut state = State::new(&bundle.id, status, pid, bundle.path.clone());
    state.annotations = bundle.spec.annotations().clone();
    Ok(libcontainer::hooks::run_hooks(Some(&hooks), Some(&state), None, None)?)
}

/// Does `work` in a worker, and adds to its error what hooks wrote to stderr meanwhile.
pub fn quoting_stderr<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let stderr = File::from(rustix::fs::memfd_create("hooks", MemfdFlags::CLOEXEC)?);
    rustix::stdio::dup2_stderr(&stderr)?;
    work().map_err(|error| {
        let length = stderr.metadata().map_or(0, |metadata| metadata.len());
        let mut tail = vec![0; usize::try_from(length.min(TAIL)).unwrap_or(0)];
        match stderr.read_exact_at(&mut tail, length.saturating_sub(TAIL)) {
            Ok(()) if length > 0 => {
                anyhow!("{error:#}: {}", printable(String::from_utf8_lossy(&tail).trim()))
            }
            _ => error,
        }
    })
}

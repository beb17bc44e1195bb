//! Keeps a task's teardown from running while a worker is still setting the task up.
//!
//! A worker can outlive a killed shim. If it continued after the teardown, it would create the
//! bundle directory or the cgroup again, and nothing would ever remove them. Each such worker
//! therefore holds a shared lock, which the processes that it forks inherit, and the teardown takes
//! the lock exclusively.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::bundle::Bundle;

/// containerd gives the whole `delete` action five seconds.
const WORKER_TIMEOUT: Duration = Duration::from_secs(2);

/// The lock is an empty file and not a directory, because init inherits the descriptor and must not
/// gain a way out of its root.
fn path(bundle: &Bundle) -> PathBuf {
    Bundle::state_directory(&bundle.path).join("lock")
}

pub fn create(bundle: &Bundle) -> Result<()> {
    File::create_new(path(bundle)).map(drop).context("cannot make the task's lock file")
}

/// Takes the lock for a worker. It fails if the task has been torn down.
pub fn shared(bundle: &Bundle) -> Result<File> {
    const DELETED: &str = "the task has been deleted";
    let file = match File::open(path(bundle)) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::bail!(DELETED),
        file => file.context("cannot open the task's lock file")?,
    };
    file.lock_shared().context("cannot lock the task's lock file")?;
    ensure!(file.metadata()?.nlink() > 0, DELETED);
    Ok(file)
}

/// Takes the lock for the teardown, and meanwhile kills each process that appears in the cgroup.
///
/// Returns `None` if there is no lock file or a worker is stuck. Tearing down without the lock is
/// still better than leaving the whole task behind.
pub fn exclusive(bundle: &Bundle) -> Result<Option<File>> {
    let file = match File::open(path(bundle)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.context("cannot open the task's lock file")?,
    };
    let deadline = Instant::now() + WORKER_TIMEOUT;
    while Instant::now() < deadline {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) => bundle.cgroup.signal_all(Signal::KILL)?,
            Err(TryLockError::Error(error)) => {
                return Err(error).context("cannot lock the task's lock file");
            }
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    log::warn!("task {}: it is torn down although one of its workers has not ended", bundle.id);
    Ok(None)
}

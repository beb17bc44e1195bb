//! The `delete` action. containerd runs it in a task's bundle after the task's server has gone.
//!
//! It is a short-lived process that runs as root, and it has five seconds. If the server was killed,
//! this is the only code that removes the task's processes, cgroup and mounts. It may call the
//! teardown in [`crate::task`], and whatever that directory may call.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;

use crate::containerd::socket;
use crate::oci::bundle::Bundle;
use crate::task::Teardown;
use crate::worker::Job;

/// Removes what is left of the task in the bundle at `path`. Returns the pid that init had, or 0.
pub fn run(id: &str, namespace: &str, path: &Path) -> Result<u32> {
    // containerd logs our stderr. These failures must not prevent the teardown of the task.
    let warn = |error: anyhow::Error| eprintln!("{error:#}");
    // The socket belongs to the whole pod, so it is removed only if no server answers on it.
    match fs::read_to_string(path.join("address")) {
        Ok(address) => socket::remove_if_dead(&address).unwrap_or_else(warn),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => eprintln!("cannot read the address of the shim's socket: {error}"),
    }
    if !Bundle::state_directory(path).try_exists()? {
        return Ok(0);
    }
    let bundle = Bundle::load(id, namespace, path)?;
    let pid = fs::read_to_string(bundle.pid_file()).ok().and_then(|pid| pid.parse().ok());
    crate::code::clear_abandoned().unwrap_or_else(warn);
    if let Some(warning) = Teardown(bundle).execute()? {
        eprintln!("{warning}");
    }
    Ok(pid.unwrap_or(0))
}

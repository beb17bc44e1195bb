//! Removes everything that belongs to a task: on Delete, after a failed Create, and after the death
//! of its server.

use std::fs;

use anyhow::{Context, Result};
use libcontainer::container::ContainerStatus;
use serde::{Deserialize, Serialize};

use crate::oci::bundle::Bundle;
use crate::oci::{bundle_lock, hooks};
use crate::runtime::rootfs;
use crate::worker::Job;

/// Tears the task down from within the server.
pub fn tear_down(bundle: &Bundle) -> Result<()> {
    // Only a worker can wait for a hook. Without hooks, the server saves itself the fork.
    let has_hooks = bundle.hooks().poststop().iter().flatten().next().is_some();
    let teardown = Teardown(bundle.clone());
    if let Some(warning) = if has_hooks { teardown.run_in_worker() } else { teardown.execute() }? {
        log::warn!("task {}: {warning}", bundle.id);
    }
    Ok(())
}

/// The job that tears a task down. It can be retried if it fails, and a second run does nothing.
#[derive(Serialize, Deserialize)]
pub struct Teardown(pub Bundle);

impl Job for Teardown {
    /// A warning about the `poststop` hooks that failed.
    type Output = Option<String>;

    fn execute(self) -> Result<Option<String>> {
        let bundle = &self.0;
        let state_directory = Bundle::state_directory(&bundle.path);
        let _lock = bundle_lock::exclusive(bundle)?;
        if !state_directory.try_exists()? {
            return Ok(None);
        }
        bundle.cgroup.kill_and_remove()?;
        // The BPF rules of a task are removed only after its cgroup, so they apply until the end.
        wasmlsm_confine::bpf::remove_stale_entries()?;
        crate::audit::remove_socket(bundle).context("cannot remove the trace socket")?;
        crate::sandbox::review::unmount_overlays(bundle)?;
        let was_built = bundle.pid_file().try_exists()?;
        fs::remove_dir_all(&state_directory)
            .with_context(|| format!("cannot remove {}", state_directory.display()))?;

        // Each hook runs even if the previous one has failed.
        let poststop = bundle.hooks().poststop().clone().filter(|_| was_built).unwrap_or_default();
        let failures = poststop.into_iter().filter_map(|hook| {
            let name = hook.path().display().to_string();
            let error = hooks::run(bundle, vec![hook], ContainerStatus::Stopped, None).err()?;
            Some(format!("the poststop hook {name} failed: {error:#}"))
        });
        let warning = failures.reduce(|all, next| format!("{all}; {next}"));
        rootfs::unmount_all(&bundle.rootfs_mount_point())?;
        Ok(warning)
    }
}

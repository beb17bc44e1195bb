//! Removes all that a task left: after Delete, after a Create that failed, and after a dead shim.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use libcontainer::container::ContainerStatus;
use serde::{Deserialize, Serialize};

use crate::bundle::Bundle;
use crate::worker::Job;
use crate::{bundle_lock, hooks};

/// It does nothing the second time, and can be tried again if it fails.
#[derive(Serialize, Deserialize)]
pub struct Teardown(pub Bundle);

impl Job for Teardown {
    /// A warning.
    type Output = Option<String>;

    fn perform(self) -> Result<Option<String>> {
        let bundle = &self.0;
        let own = Bundle::own_folder(&bundle.path);
        let _lock = bundle_lock::exclusive(bundle)?;
        if !own.try_exists()? {
            return Ok(None);
        }
        bundle.cgroup.kill_and_remove()?;
        // Only now: while its cgroup lives, a task keeps its rules.
        wasmlsm_confine::bpf::collect()?;
        crate::recording::remove_socket(bundle).context("cannot remove the trace socket")?;
        crate::review::release(bundle)?;
        let was_built = bundle.pid_file().try_exists()?;
        fs::remove_dir_all(&own).with_context(|| format!("cannot remove {}", own.display()))?;

        // Each runs whatever became of the one before.
        let poststop = bundle.hooks().poststop().clone().filter(|_| was_built).unwrap_or_default();
        let failures = poststop.into_iter().filter_map(|hook| {
            let name = hook.path().display().to_string();
            let error = hooks::run(bundle, vec![hook], ContainerStatus::Stopped, None).err()?;
            Some(format!("the poststop hook {name} failed: {error:#}"))
        });
        let warning = failures.reduce(|all, next| format!("{all}; {next}"));
        bundle.unmount_root()?;
        Ok(warning)
    }
}

/// The `delete` action. Returns the pid that init had, or 0.
pub fn after_dead_shim(id: &str, namespace: &str, path: &Path) -> Result<u32> {
    // containerd logs what is on stderr. No such failure should keep the task itself in place.
    let warn = |error: anyhow::Error| eprintln!("{error:#}");
    // A shim that served a pod was known by the pod's socket, and one that is alive still is.
    match fs::read_to_string(path.join("address")) {
        Ok(address) => crate::socket::remove_if_dead(&address).unwrap_or_else(warn),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => eprintln!("cannot read the address of the shim's socket: {error}"),
    }
    if !Bundle::own_folder(path).try_exists()? {
        return Ok(0);
    }
    let bundle = Bundle::load(id, namespace, path)?;
    let pid = fs::read_to_string(bundle.pid_file()).ok().and_then(|pid| pid.parse().ok());
    crate::code::clear_abandoned().unwrap_or_else(warn);
    if let Some(warning) = Teardown(bundle).perform()? {
        eprintln!("{warning}");
    }
    Ok(pid.unwrap_or(0))
}

//! Limits the compilers on a node. Their memory and CPU time are charged to the node, and not to
//! the task.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{
    LinuxCpuBuilder, LinuxMemoryBuilder, LinuxResources, LinuxResourcesBuilder,
};
use wasmlsm_policy::node::CompileBudget;

use crate::cgroups::Cgroup;

const LOCK_DIRECTORY: &str = "/run/wasmlsm";
const SLOT_PREFIX: &str = "wasmlsm-compile-";
const PERIOD_MICROS: u32 = 100_000;

/// The `[compile]` limits of the node's configuration.
pub struct Budget(pub CompileBudget);

/// Permission to run one compiler. The slot's cgroup is named after the slot, so a cgroup that a
/// killed shim leaves behind is removed when the slot is next used.
pub struct Slot {
    pub cgroup: Cgroup,
    _lock: File,
}

impl Budget {
    /// Waits until fewer compilers are running on the node than the limit allows.
    pub fn take_slot(&self, cancelled: &AtomicBool) -> Result<Slot> {
        fs::create_dir_all(LOCK_DIRECTORY)
            .with_context(|| format!("cannot make {LOCK_DIRECTORY}"))?;
        loop {
            ensure!(!cancelled.load(Ordering::SeqCst), wasmlsm_guest::compiler::CANCELLED);
            for number in 0..self.0.concurrency {
                if let Some(slot) = Slot::try_take(&format!("{SLOT_PREFIX}{number}"))? {
                    return Ok(slot);
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn resources(&self) -> Result<LinuxResources> {
        let memory = LinuxMemoryBuilder::default().limit(i64::try_from(self.0.memory)?).build()?;
        let quota = i64::from(self.0.millicpus) * i64::from(PERIOD_MICROS) / 1000;
        let cpu = LinuxCpuBuilder::default().period(PERIOD_MICROS).quota(quota).build()?;
        Ok(LinuxResourcesBuilder::default().memory(memory).cpu(cpu).build()?)
    }
}

impl Slot {
    fn try_take(name: &str) -> Result<Option<Self>> {
        let lock = File::create(Path::new(LOCK_DIRECTORY).join(name))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.with_context(|| format!("cannot lock {LOCK_DIRECTORY}/{name}"))?,
        }
        Ok(Some(Self { cgroup: Cgroup::new(Some(Path::new(name)), "", "")?, _lock: lock }))
    }
}

/// Removes the cgroup of each slot that is not locked.
pub fn clear_free_slots() -> Result<()> {
    let entries = match fs::read_dir(LOCK_DIRECTORY) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.with_context(|| format!("cannot list {LOCK_DIRECTORY}"))?,
    };
    for entry in entries {
        if let Some(name) = entry?.file_name().to_str().filter(|name| name.starts_with(SLOT_PREFIX))
        {
            Slot::try_take(name)?;
        }
    }
    Ok(())
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Err(error) = self.cgroup.kill_and_remove() {
            log::warn!("{error:#}");
        }
    }
}

//! What compiling may take of the node. It is the operator's to pay, not the task's.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use oci_spec::runtime::{
    LinuxCpuBuilder, LinuxMemoryBuilder, LinuxResources, LinuxResourcesBuilder,
};

use crate::cgroups::Cgroup;

const LOCKS: &str = "/run/wasmlsm";
const PERIOD_MICROS: u32 = 100_000;

pub struct Budget {
    /// For each compile.
    pub cpus: u32,
    /// Bytes, for each compile.
    pub memory: u64,
    /// How many compiles the node runs at once.
    pub concurrency: u32,
    pub timeout: Duration,
}

impl Default for Budget {
    fn default() -> Self {
        Self { cpus: 4, memory: 2 << 30, concurrency: 2, timeout: Duration::from_secs(600) }
    }
}

/// The right to run one compile. Its cgroup is named for it, so a killed shim leaves none for long.
pub struct Slot {
    pub cgroup: Cgroup,
    _lock: File,
}

impl Budget {
    /// Waits until fewer compiles run on the node than may.
    pub fn take_slot(&self) -> Result<Slot> {
        fs::create_dir_all(LOCKS).with_context(|| format!("cannot make {LOCKS}"))?;
        loop {
            for name in (0..self.concurrency).map(|number| format!("wasmlsm-compile-{number}")) {
                let lock = File::create(Path::new(LOCKS).join(&name))?;
                if lock.try_lock().is_ok() {
                    return Ok(Slot {
                        cgroup: Cgroup::new(Some(Path::new(&name)), "", "")?,
                        _lock: lock,
                    });
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn resources(&self) -> Result<LinuxResources> {
        let memory = LinuxMemoryBuilder::default().limit(i64::try_from(self.memory)?).build()?;
        let quota = i64::from(self.cpus) * i64::from(PERIOD_MICROS);
        let cpu = LinuxCpuBuilder::default().period(PERIOD_MICROS).quota(quota).build()?;
        Ok(LinuxResourcesBuilder::default().memory(memory).cpu(cpu).build()?)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Err(error) = self.cgroup.kill_and_remove() {
            log::warn!("{error:#}");
        }
    }
}

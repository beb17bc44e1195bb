//! Subscribes to the kernel's reports about a task. This is the only part of this directory that
//! runs in a worker.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use wasmlsm_confine::bpf::Availability;
use wasmlsm_confine::bpf::watch::{EventFilter, EventSource, Subscription};
use wasmlsm_confine::cgroup2::Hierarchy;

use super::calls;
use crate::worker::Job;

/// The job that attaches the reporting programs, and enters the cgroup of a task's init in their map.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subscribe {
    pub init: i32,
    pub cgroup: PathBuf,
    pub filter: EventFilter,
    pub is_native: bool,
    /// Whether a mount of the task hides files.
    pub has_covers: bool,
    pub is_bpf_off: bool,
}

impl Job for Subscribe {
    type Output = Availability<Subscription>;

    fn execute(self) -> Result<Self::Output> {
        anyhow::ensure!(!self.is_bpf_off, "`bpf=off` turns them off; remove that annotation");
        let source = match EventSource::try_attach(self.filter)? {
            Ok(source) => source,
            Err(reason) => return Ok(Err(reason)),
        };
        let cgroup = Hierarchy::try_find()?
            .context("cgroup v2 is gone")?
            .ensure_dedicated_to_task(self.init, &self.cgroup)?;
        let subscription = source.subscribe(cgroup, self.filter.everything)?;
        subscription.report_failed_calls(calls::failing_calls(), self.has_covers)?;
        Ok(Ok(subscription))
    }
}

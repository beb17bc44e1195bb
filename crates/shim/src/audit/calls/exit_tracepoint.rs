//! Keeps the `sys_exit` tracepoint attached for a task, as long as the node can afford it.
//!
//! On a kernel that refuses fexit programs, only this tracepoint sees the calls that a mount makes
//! fail. It slows every system call of every process, so it is detached while the node makes many.
//! The mounts deny those calls all the same.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use wasmlsm_confine::bpf::failed_calls::ExitLink;

/// At 150 ns for each call, as in a nested virtual machine, this rate costs one CPU under 1%.
const MAX_CALLS_PER_SECOND: f64 = 50_000.0;
/// Most faults of a policy show as the task starts, so a new task has the tracepoint at any rate.
const FIRST_CHECK: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// While the node is busy, its rate is measured for `SAMPLE_TIME` in each `RETRY_INTERVAL`.
const SAMPLE_TIME: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct ExitTracepoint {
    attached: Option<Sample>,
    due: Instant,
    has_warned: bool,
}

/// The link, with the number of calls that each CPU had made at some time.
struct Sample {
    link: ExitLink,
    counts: Vec<u64>,
    taken: Instant,
}

impl Sample {
    fn take(link: ExitLink) -> Result<Self> {
        Ok(Self { counts: link.call_counts()?, taken: Instant::now(), link })
    }
}

impl ExitTracepoint {
    pub fn attach() -> Result<Self> {
        let attached = Some(Sample::take(ExitLink::open()?)?);
        Ok(Self { attached, due: Instant::now() + FIRST_CHECK, has_warned: false })
    }

    /// When [`Self::check`] must next be called.
    pub fn due(&self) -> Instant {
        self.due
    }

    /// Attaches or detaches the tracepoint, if that is due.
    pub fn check(&mut self) {
        if Instant::now() < self.due {
            return;
        }
        let interval = if self.attached.is_some() { CHECK_INTERVAL } else { SAMPLE_TIME };
        self.attached = self.next_sample().unwrap_or_else(|error| {
            log::warn!("denials by a task's mounts are not recorded: {error:#}");
            None
        });
        if self.attached.is_none() && !std::mem::replace(&mut self.has_warned, true) {
            log::warn!(
                "while this node makes many system calls, denials by a task's mounts are not \
                 recorded; use a kernel that lets root load fexit programs"
            );
        }
        self.due = Instant::now() + if self.attached.is_some() { interval } else { until_retry() };
    }

    /// Returns `None` if the node is too busy.
    fn next_sample(&mut self) -> Result<Option<Sample>> {
        let Some(Sample { link, counts, taken }) = self.attached.take() else {
            return Sample::take(ExitLink::open()?).map(Some);
        };
        let next = Sample::take(link)?;
        Ok(is_affordable(&counts, &next.counts, next.taken - taken).then_some(next))
    }
}

fn is_affordable(before: &[u64], after: &[u64], elapsed: Duration) -> bool {
    let calls = after.iter().zip(before).map(|(after, before)| after.saturating_sub(*before));
    calls.max().unwrap_or(0) as f64 <= MAX_CALLS_PER_SECOND * elapsed.as_secs_f64()
}

/// All shims retry at the same moments. If they took turns, the link would never be closed.
fn until_retry() -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    RETRY_INTERVAL - Duration::from_secs_f64(now.as_secs_f64() % RETRY_INTERVAL.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_busy_cpu_is_too_many_and_many_quiet_ones_are_not() {
        let second = Duration::from_secs(1);
        assert!(is_affordable(&[900_000; 64], &[940_000; 64], second));
        assert!(!is_affordable(&[0, 0], &[0, 60_000], second));
        assert!(!is_affordable(&[0, 0], &[0, 6_000], second / 10));
    }
}

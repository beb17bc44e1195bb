//! Writes denials as JSON lines, in the format of the audit log, for a cluster's log collector.

use std::collections::HashMap;
use std::io::Write;
use std::time::{Duration, Instant};

use wasmlsm_audit::{Event, Identity, Record};

use super::throttle::{Rate, Throttle};

const RATE_PER_POD: Rate = Rate { burst: 100, interval: Duration::from_secs(1) };
/// A longer line counts as several, because a guest chooses the length of its paths.
const BYTES_PER_UNIT: usize = 1024;

pub struct JsonLines<W> {
    out: W,
    /// For each namespace and pod, its throttle and the task that used it last.
    pods: HashMap<(String, Option<String>), (Throttle, Identity)>,
}

impl<W: Write> JsonLines<W> {
    pub fn new(out: W) -> Self {
        Self { out, pods: HashMap::new() }
    }

    /// Writes `record`, unless its pod has exceeded its rate.
    pub fn report(&mut self, record: &Record, now: Instant) {
        let (identity, line) = (&record.identity, record.json());
        let (throttle, last_task) = (self.pods)
            .entry((identity.namespace.clone(), identity.pod.clone()))
            .or_insert_with(|| (Throttle::new(RATE_PER_POD, now), identity.clone()));
        last_task.clone_from(identity);
        let units = line.len().div_ceil(BYTES_PER_UNIT).try_into().unwrap_or(u32::MAX);
        if throttle.admit(units, record.event.count, now) {
            write_line(&mut self.out, line);
        }
    }

    /// Writes a drop record for each pod whose denials were suppressed.
    pub fn summarize(&mut self, now: Instant) {
        self.pods.retain(|_, (throttle, identity)| {
            if let Some(count) = throttle.take_summary(now) {
                let note = Some("the pod's denials came too fast to be shown".into());
                let event = Event { note, ..Event::dropped(count) };
                write_line(&mut self.out, Record::new(identity.clone(), event).json());
            }
            !throttle.is_idle(now)
        });
    }
}

fn write_line(out: &mut impl Write, line: String) {
    // A closed stdout must not stop the metrics and the Events.
    let _ = out.write_all((line + "\n").as_bytes());
}

//! Counts denials for Prometheus, in a bounded number of series.
//!
//! Anyone who can reach the port can read the labels. They are therefore only names that
//! Kubernetes has given and fixed words, and never a path, an address or a rule.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use wasmlsm_audit::{Event, Identity, Op, Record, Verdict};

/// Further containers are counted together, with an empty `pod` and `container`. The limit for a
/// namespace keeps one tenant's short-lived pods from using up the node's.
pub const MAX_CONTAINERS_PER_NAMESPACE: usize = 250;
pub const MAX_CONTAINERS: usize = 1000;

#[derive(Debug)]
pub struct Metrics {
    retention: Duration,
    containers: Mutex<BTreeMap<Container, Counts>>,
}

#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Container {
    namespace: String,
    pod: String,
    name: String,
}

#[derive(Debug)]
struct Counts {
    /// When the container was last known to run.
    last_seen: Instant,
    /// The number of denials for each kind and verdict.
    denials: BTreeMap<(&'static str, &'static str), u64>,
    dropped: u64,
}

impl Metrics {
    /// A container's series are removed once it has not run for `retention`.
    pub fn new(retention: Duration) -> Self {
        Self { retention, containers: Mutex::default() }
    }

    /// Adds the denial and drop `records` of `task`, and notes that it has run until `now`.
    pub fn count(&self, task: &Identity, records: &[Record], now: Instant) {
        let (mut containers, namespace) = (self.lock(), task.namespace.clone());
        let pod = task.pod.clone().unwrap_or_default();
        let mut container = Container { namespace, pod, name: task.container.clone() };
        if !containers.contains_key(&container) {
            if records.is_empty() {
                return;
            }
            let neighbours = containers.keys().filter(|other| other.namespace == task.namespace);
            if containers.len() >= MAX_CONTAINERS
                || neighbours.count() >= MAX_CONTAINERS_PER_NAMESPACE
            {
                container = Container { namespace: container.namespace, ..Container::default() };
            }
        }
        let new = Counts { last_seen: now, denials: BTreeMap::new(), dropped: 0 };
        let counts = containers.entry(container).or_insert(new);
        counts.last_seen = now;
        for Record { event, .. } in records {
            let total = match (event.op, event.verdict) {
                (Op::Drop, _) => &mut counts.dropped,
                (_, Some(Verdict::WouldDeny)) => {
                    counts.denials.entry((kind(event), "would-deny")).or_default()
                }
                _ => counts.denials.entry((kind(event), "denied")).or_default(),
            };
            *total = total.saturating_add(event.count);
        }
    }

    pub fn remove_expired(&self, now: Instant) {
        self.lock().retain(|_, counts| now.duration_since(counts.last_seen) <= self.retention);
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Container, Counts>> {
        self.containers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The kind of rule that governs `event`, named as in the annotations.
fn kind(event: &Event) -> &'static str {
    match event.op {
        Op::Socket | Op::Connect | Op::Bind | Op::Listen | Op::Lookup => "net",
        Op::Signal | Op::Unix | Op::Sysv | Op::Ptrace => "ipc",
        _ if event.path.is_some() => "fs",
        _ => "other",
    }
}

impl Container {
    fn labels(&self) -> Vec<(&str, &str)> {
        vec![("namespace", &self.namespace), ("pod", &self.pod), ("container", &self.name)]
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let containers = self.lock();
        let help = "Operations that were denied, or that audit mode let through.";
        let mut family =
            encoder.encode_descriptor("wasmlsm_denials", help, None, MetricType::Counter)?;
        for (container, counts) in containers.iter() {
            for (&(kind, verdict), &count) in &counts.denials {
                let mut labels = container.labels();
                labels.extend([("kind", kind), ("verdict", verdict)]);
                ConstCounter::new(count).encode(family.encode_family(&labels)?)?;
            }
        }
        let help = "Events that are missing from the audit log.";
        let mut family =
            encoder.encode_descriptor("wasmlsm_dropped_events", help, None, MetricType::Counter)?;
        for (container, counts) in containers.iter() {
            ConstCounter::new(counts.dropped).encode(family.encode_family(&container.labels())?)?;
        }
        Ok(())
    }
}

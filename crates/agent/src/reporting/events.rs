//! Turns a pod's first denials into Kubernetes Events, which `kubectl describe pod` shows.
//!
//! kube's `Recorder` is not used, because it merges Events that differ only in their note, and the
//! note is where the rule is.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event as KubeEvent;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::mpsc::{self, Receiver, Sender};
use wasmlsm_audit::{Event, Record, Verdict};
use wasmlsm_policy::printable;

use super::throttle::{Rate, Throttle};

/// The interval is the one with which Kubernetes' own components limit the Events of one object.
const RATE_PER_POD: Rate = Rate { burst: 10, interval: Duration::from_secs(300) };
/// A denial that goes on is reported again before the API server's default of an hour expires it.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);
/// The API server refuses an Event with a longer note, or with a longer reporting instance.
const MAX_NOTE_BYTES: usize = 1024;
const MAX_INSTANCE_BYTES: usize = 128;
const MAX_QUEUED: usize = 1024;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Pod {
    namespace: String,
    name: Option<String>,
    uid: Option<String>,
}

struct History {
    throttle: Throttle,
    /// When each denial was last reported, by its hash.
    reported: HashMap<u64, Instant>,
}

/// Decides which denials become Events, and queues those for [`publish`].
pub struct EventFilter {
    node: String,
    queue: Sender<KubeEvent>,
    pods: HashMap<Pod, History>,
    hasher: RandomState,
}

impl EventFilter {
    pub fn new(node: &str) -> (Self, Receiver<KubeEvent>) {
        let (queue, receiver) = mpsc::channel(MAX_QUEUED);
        let node = node[..node.floor_char_boundary(MAX_INSTANCE_BYTES)].into();
        (Self { node, queue, pods: HashMap::new(), hasher: RandomState::new() }, receiver)
    }

    /// Queues an Event for `denial` of the task that began with `start`, unless an earlier Event
    /// has suggested the same rule, or the pod has exceeded its rate.
    pub fn report(&mut self, start: &Record, denial: &Event, now: Instant) {
        if !denial.is_denial() {
            return;
        }
        let Record { identity, event: Event { pod_uid: uid, .. }, .. } = start;
        let (namespace, name) = (identity.namespace.clone(), identity.pod.clone());
        let pod = Pod { namespace, name, uid: uid.clone() };
        let history = self.pods.entry(pod.clone()).or_insert_with(|| History {
            throttle: Throttle::new(RATE_PER_POD, now),
            reported: HashMap::new(),
        });
        let cause = denial.allow.clone().unwrap_or_else(|| denial.to_string());
        let hash = self.hasher.hash_one((&identity.container, denial.verdict, cause));
        if history.reported.contains_key(&hash) || !history.throttle.admit(1, denial.count, now) {
            return;
        }
        history.reported.insert(hash, now);
        let (type_, reason) = match denial.verdict {
            Some(Verdict::WouldDeny) => ("Normal", "SandboxWouldDeny"),
            _ => ("Warning", "SandboxDenied"),
        };
        self.enqueue(pod, type_, reason, note(&identity.container, denial));
    }

    /// Queues one Event for each pod whose denials were suppressed.
    pub fn summarize(&mut self, now: Instant) {
        let mut summaries = Vec::new();
        self.pods.retain(|pod, History { throttle, reported }| {
            summaries.extend(throttle.take_summary(now).map(|count| (pod.clone(), count)));
            reported.retain(|_, time| now < *time + REPEAT_AFTER);
            !throttle.is_idle(now) || !reported.is_empty()
        });
        for (pod, count) in summaries {
            let note =
                format!("{count} more denials came too fast to be shown; see `kubectl logs`");
            self.enqueue(pod, "Warning", "SandboxDenialsSuppressed", note);
        }
    }

    fn enqueue(&self, pod: Pod, type_: &str, reason: &str, note: String) {
        let Pod { namespace, name, uid } = pod;
        let event = KubeEvent {
            metadata: ObjectMeta {
                // A pod's name may already be as long as a name can be.
                generate_name: Some("wasmlsm-".into()),
                namespace: Some(namespace.clone()),
                ..ObjectMeta::default()
            },
            regarding: Some(ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                namespace: Some(namespace),
                name,
                uid,
                ..ObjectReference::default()
            }),
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some(type_.into()),
            reason: Some(reason.into()),
            action: Some("CheckAccess".into()),
            note: Some(note),
            reporting_controller: Some("wasmlsm.io/agent".into()),
            reporting_instance: Some(self.node.clone()),
            ..KubeEvent::default()
        };
        // The queue fills only while the API server is down. The other outputs have the denial.
        let _ = self.queue.try_send(event);
    }
}

/// Describes `denial` within the size of a note. A rule is never cut short, because the rest of it
/// would be another rule, and often a wider one.
fn note(container: &str, denial: &Event) -> String {
    let whole = printable(&format!("Container {container}: {denial}"));
    if whole.len() <= MAX_NOTE_BYTES {
        return whole;
    }
    let rule = denial.allow.as_ref().map(|rule| printable(&format!("…; allow with {rule}")));
    let end = rule.filter(|rule| rule.len() <= MAX_NOTE_BYTES * 3 / 4);
    let end =
        end.unwrap_or_else(|| "…; this is too long for an Event, so see `kubectl logs`".into());
    let without_advice = Event { allow: None, note: None, rule: None, ..denial.clone() };
    let start = printable(&format!("Container {container}: {without_advice}"));
    format!("{}{end}", &start[..start.floor_char_boundary(MAX_NOTE_BYTES - end.len())])
}

/// Creates the Events of `queue`, and returns when its sender is gone.
pub async fn publish(client: Client, mut queue: Receiver<KubeEvent>) {
    while let Some(event) = queue.recv().await {
        let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
        let events = Api::<KubeEvent>::namespaced(client.clone(), namespace);
        while let Err(error) = events.create(&PostParams::default(), &event).await {
            tracing::warn!("cannot create an Event in the namespace {namespace}: {error}");
            // A refusal, such as for a namespace that is being deleted, would only be repeated.
            if matches!(error, kube::Error::Api(status) if status.code < 500 && status.code != 429)
            {
                break;
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}

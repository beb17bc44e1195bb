//! Writes the status of resources, in a way that suits a cluster with an agent on every node.
//!
//! - An agent waits a random time before it writes, and drops the write if it meanwhile sees that
//!   another agent has made it.
//! - A write names the version of the object that it was computed from, so it never replaces a
//!   status that the agent has not seen.
//! - An agent states each of its findings at most once. Agents that disagree, as those of two
//!   releases may, therefore do not overwrite each other for ever.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::Notify;
use wasmlsm_policy::cluster::Kind;

use super::condition::Readiness;
use super::watch::sleep_about;
use crate::object::Object;
use crate::resources::api_resource;

const DELAY: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Identifies a resource.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

impl Key {
    pub fn of(kind: Kind, object: &Object) -> Self {
        Self { kind, namespace: object.namespace(), name: object.name_any() }
    }
}

/// A status that is still to be written.
struct Update {
    readiness: Readiness,
    generation: Option<i64>,
    resource_version: Option<String>,
    /// The time of the last transition, unless this is one.
    since: Option<String>,
    /// A hash of the readiness, and of the object and generation that it is about.
    finding: u64,
}

pub struct StatusWriter {
    client: Client,
    /// The order of a `HashMap` differs between processes, so agents work on different resources.
    pending: RefCell<HashMap<Key, Update>>,
    /// For each resource, the last finding that its status is known to have had.
    stated: RefCell<HashMap<Key, u64>>,
    hasher: RandomState,
    wake: Notify,
}

impl StatusWriter {
    pub fn new(client: Client) -> Self {
        let (pending, stated, hasher, wake) = Default::default();
        Self { client, pending, stated, hasher, wake }
    }

    /// Schedules a write, if the status of `object` needs one to say `readiness`.
    pub fn observe(&self, key: Key, object: &Object, readiness: Readiness) {
        let (metadata, status) = (&object.metadata, &object.status);
        let condition = &status["conditions"][0];
        let finding = self.hasher.hash_one((&metadata.uid, metadata.generation, &readiness));
        let is_about_this_spec = condition["observedGeneration"].as_i64() == metadata.generation;
        let has_same_status = condition["status"] == status_text(&readiness);
        let agrees = has_same_status
            && condition["reason"] == readiness.reason
            && condition["message"] == readiness.message;
        if is_about_this_spec && (agrees || self.stated.borrow().get(&key) == Some(&finding)) {
            self.pending.borrow_mut().remove(&key);
            self.stated.borrow_mut().insert(key, finding);
            return;
        }
        let since = condition["lastTransitionTime"].as_str().filter(|_| has_same_status);
        let update = Update {
            readiness,
            generation: metadata.generation,
            resource_version: metadata.resource_version.clone(),
            since: since.map(String::from),
            finding,
        };
        self.pending.borrow_mut().insert(key, update);
        self.wake.notify_one();
    }

    /// Forgets a resource that has been deleted.
    pub fn forget(&self, key: &Key) {
        self.pending.borrow_mut().remove(key);
        self.stated.borrow_mut().remove(key);
    }

    /// Forgets each resource of `kind` that no longer `exists`.
    pub fn retain(&self, kind: Kind, exists: impl Fn(&Key) -> bool) {
        self.pending.borrow_mut().retain(|key, _| key.kind != kind || exists(key));
        self.stated.borrow_mut().retain(|key, _| key.kind != kind || exists(key));
    }

    /// Makes the scheduled writes, for as long as the agent runs.
    pub async fn run(&self) {
        loop {
            self.wake.notified().await;
            sleep_about(DELAY).await;
            // Later updates wait for the next round, so that each has its random delay.
            let keys = Vec::from_iter(self.pending.borrow().keys().cloned());
            for key in keys {
                let update = self.pending.borrow_mut().remove(&key);
                if let Some(update) = update {
                    self.write(key, update).await;
                }
            }
        }
    }

    async fn write(&self, key: Key, update: Update) {
        let (client, resource) = (self.client.clone(), api_resource(key.kind));
        let api: Api<Object> = match &key.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        let patch = Patch::Merge(update.to_patch(key.kind));
        match api.patch_status(&key.name, &PatchParams::default(), &patch).await {
            Ok(_) => drop(self.stated.borrow_mut().insert(key, update.finding)),
            // The resource has changed or is gone, and its watch will say so.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
            Err(error) => {
                let (kind, name) = (key.kind.as_str(), &key.name);
                tracing::warn!(
                    "cannot write the status of {kind} {name}, and will try again: {error}"
                );
                self.pending.borrow_mut().entry(key).or_insert(update);
                self.wake.notify_one();
                sleep_about(RETRY_DELAY).await;
            }
        }
    }
}

impl Update {
    fn to_patch(&self, kind: Kind) -> Value {
        let now = || humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let mut status = json!({ "conditions": [{
            "type": "Ready",
            "status": status_text(&self.readiness),
            "reason": self.readiness.reason,
            "message": self.readiness.message,
            "observedGeneration": self.generation,
            "lastTransitionTime": self.since.clone().unwrap_or_else(now),
        }] });
        if kind != Kind::SandboxConstraint {
            status["rules"] = json!(self.readiness.rules);
        }
        json!({ "metadata": { "resourceVersion": self.resource_version }, "status": status })
    }
}

fn status_text(readiness: &Readiness) -> &'static str {
    match readiness.is_ready {
        Some(true) => "True",
        Some(false) => "False",
        None => "Unknown",
    }
}

//! Writes the files that let pods start: that of each namespace, with its constraints, and that of
//! each pod on this node.
//!
//! Watches are independent of each other, and any of them can lag or be cut. A constraint that was
//! created before a namespace might therefore be reported after it. So the constraints' watch only
//! prompts an update, and each update asks the API server for the current constraints.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::runtime::watcher::Event;
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;
use wasmlsm_policy::cluster::{Constraints, Kind, state};

use super::condition::Readiness;
use super::model::{Identity, Model};
use super::status::{Key, StatusWriter};
use super::store::Store;
use super::watch;
use crate::object::{Object, Pod};
use crate::resources::api_resource;

/// The pause after an update, during which further changes are gathered.
const UPDATE_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// The agent's settings.
#[derive(Debug, Clone)]
pub struct Options {
    /// The name of this node.
    pub node: String,
    /// Whether the shim refuses a pod that the agent has not confirmed.
    pub confirm_pods: bool,
    /// Is set once the node has all of the cluster's resources.
    pub synced: Arc<AtomicBool>,
}

pub struct Namespaces<'a> {
    client: Client,
    store: &'a Store,
    status: &'a StatusWriter,
    options: Options,
    model: RefCell<Model>,
    /// The kinds of policy that have been written in full.
    current_policies: RefCell<BTreeSet<Kind>>,
    wake: Notify,
}

impl<'a> Namespaces<'a> {
    pub fn new(
        client: Client,
        store: &'a Store,
        status: &'a StatusWriter,
        options: Options,
    ) -> Self {
        let (model, current_policies, wake) = Default::default();
        Self { client, store, status, options, model, current_policies, wake }
    }

    /// Notes that the store has all policies of `kind`, one of which may have changed.
    pub fn policies_are_current(&self, kind: Kind) {
        // A constraint's status depends on the cluster's policies.
        if self.current_policies.borrow_mut().insert(kind) || kind == Kind::ClusterSandboxPolicy {
            self.wake.notify_one();
        }
    }

    /// Runs for as long as the agent does.
    pub async fn run(&self) {
        let namespaces = watch::follow(self.all::<Namespace>(), "namespaces", None, |event| {
            self.model.borrow_mut().handle_namespace(event, self.store);
            self.wake.notify_one();
        });
        let on_this_node = Some(format!("spec.nodeName={}", self.options.node));
        let pods = watch::follow(self.all::<Pod>(), "pods", on_this_node, |event| {
            let mut model = self.model.borrow_mut();
            model.handle_pod(event, self.store);
            if !model.new_pods.is_empty() {
                self.wake.notify_one();
            }
        });
        let constraints = watch::follow(self.constraints(), "sandboxconstraints", None, |event| {
            if !matches!(event, Event::Init | Event::InitApply(_)) {
                self.wake.notify_one();
            }
        });
        tokio::join!(namespaces, pods, constraints, self.update_when_woken());
    }

    fn all<K: kube::Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    fn constraints(&self) -> Api<Object> {
        Api::all_with(self.client.clone(), &api_resource(Kind::SandboxConstraint))
    }

    async fn update_when_woken(&self) {
        let mut written = None;
        loop {
            self.wake.notified().await;
            // Until its policies are on the disk, a name could select the wrong one.
            if self.current_policies.borrow().len() < 2
                || !self.model.borrow().has_listed_namespaces
            {
                continue;
            }
            let changed = std::mem::take(&mut self.model.borrow_mut().changed);
            match self.update(&changed, written.as_ref()).await {
                Ok(constraints) => {
                    if written.replace(constraints).is_none() {
                        self.options.synced.store(true, Ordering::Relaxed);
                        tracing::info!("the node is up to date, and follows the cluster's changes");
                    }
                    tokio::time::sleep(UPDATE_INTERVAL).await;
                }
                Err(error) => {
                    tracing::warn!(
                        "cannot read the namespaces' constraints, and will try again: {error}"
                    );
                    self.model.borrow_mut().changed.extend(changed);
                    self.wake.notify_one();
                    watch::sleep_about(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Writes the `changed` namespaces, or all if the constraints differ from those last `written`,
    /// and then the new pods. Returns the current constraints.
    async fn update(
        &self,
        changed: &BTreeSet<String>,
        written: Option<&Constraints>,
    ) -> kube::Result<Constraints> {
        let pods = self.namespaces_of_new_pods().await?;
        let objects = self.constraints().list(&ListParams::default()).await?.items;
        let specs = objects.iter().map(|object| (object.name_any(), object.spec()));
        let constraints = Constraints(specs.collect());

        let are_new = written != Some(&constraints);
        let mut model = self.model.borrow_mut();
        for (name, Identity { labels, .. }) in &model.namespaces {
            // A namespace that has changed again during the requests waits for the next update.
            if (are_new || changed.contains(name)) && !model.changed.contains(name) {
                let namespace = state::Namespace {
                    labels: labels.clone(),
                    constraints: constraints.matching(labels),
                    confirm_pods: self.options.confirm_pods,
                };
                self.store.write_json(&state::namespace_path(name), &namespace);
            }
        }
        if are_new {
            self.store.write_json(state::CONSTRAINTS.as_ref(), &constraints);
        }
        for (path, identity) in pods {
            model.confirm_pod(&path, &identity, self.store);
        }
        self.report(&objects, &constraints);
        Ok(constraints)
    }

    /// Asks the API server for the namespace of each new pod. Returns it with the pod's path.
    async fn namespaces_of_new_pods(&self) -> kube::Result<Vec<(PathBuf, Identity)>> {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for (path, pod) in &self.model.borrow().new_pods {
            by_namespace.entry(pod.namespace.clone()).or_default().push(path.clone());
        }
        let mut found = Vec::new();
        for (name, paths) in by_namespace {
            let namespace = self.all::<Namespace>().get_opt(&name).await?;
            if let Some(identity) = namespace.as_ref().and_then(Identity::of) {
                found.extend(paths.into_iter().map(|path| (path, identity.clone())));
            }
        }
        Ok(found)
    }

    fn report(&self, objects: &[Object], constraints: &Constraints) {
        for object in objects {
            let key = Key::of(Kind::SandboxConstraint, object);
            let readiness = Readiness::of_constraint(&key.name, &object.spec(), self.store);
            self.status.observe(key, object, readiness);
        }
        self.status.retain(Kind::SandboxConstraint, |key| constraints.0.contains_key(&key.name));
    }
}

//! What the watches have reported about namespaces and about this node's pods.
//!
//! A change that must stop tasks is made on the disk at once. A change that lets tasks start is only
//! noted here, until the API server has been asked for the constraints that go with it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use wasmlsm_policy::cluster::{Labels, state};

use super::store::Store;
use crate::object::{MIRROR_ANNOTATION, Pod};

/// All that decides a namespace's constraints. The UID tells a namespace from an earlier one of the
/// same name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    uid: Option<String>,
    pub labels: Labels,
}

impl Identity {
    /// Returns `None` for a namespace that is being deleted. Its file is removed early, because the
    /// name may belong to someone else by the time that the agent hears of it again.
    pub fn of(namespace: &Namespace) -> Option<Self> {
        let is_active = namespace.metadata.deletion_timestamp.is_none();
        is_active.then(|| Self { uid: namespace.uid(), labels: namespace.labels().clone() })
    }
}

/// A pod that has no file yet.
#[derive(Debug)]
pub struct NewPod {
    pub namespace: String,
    pub state: state::Pod,
}

#[derive(Debug, Default)]
pub struct Model {
    pub namespaces: BTreeMap<String, Identity>,
    /// The namespaces that have changed since the agent last asked for the constraints.
    pub changed: BTreeSet<String>,
    /// Whether `namespaces` has been complete at some time.
    pub has_listed_namespaces: bool,
    /// The pods that wait for their file, by its path.
    pub new_pods: BTreeMap<PathBuf, NewPod>,
    /// The files of the objects that a list in progress has returned so far.
    listed_namespaces: HashSet<PathBuf>,
    listed_pods: HashSet<PathBuf>,
}

impl Model {
    pub fn handle_namespace(&mut self, event: Event<Namespace>, store: &Store) {
        match event {
            Event::Init => self.listed_namespaces.clear(),
            Event::InitApply(namespace) => {
                self.listed_namespaces.insert(state::namespace_path(&namespace.name_any()));
                self.set_namespace(namespace.name_any(), Identity::of(&namespace), store);
            }
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed_namespaces);
                self.namespaces.retain(|name, _| listed.contains(&state::namespace_path(name)));
                store.prune(state::NAMESPACES.as_ref(), &listed);
                self.has_listed_namespaces = true;
            }
            Event::Apply(namespace) => {
                self.set_namespace(namespace.name_any(), Identity::of(&namespace), store)
            }
            Event::Delete(namespace) => self.set_namespace(namespace.name_any(), None, store),
        }
    }

    fn set_namespace(&mut self, name: String, identity: Option<Identity>, store: &Store) {
        let file = state::namespace_path(&name);
        let Some(identity) = identity else {
            self.namespaces.remove(&name);
            return store.remove(&file);
        };
        let is_outdated = match self.namespaces.insert(name.clone(), identity.clone()) {
            Some(old) if old == identity => return,
            Some(_) => true,
            // The file, if there is one, is from before this agent started.
            None => (store.read_json::<state::Namespace>(&file))
                .is_some_and(|stored| stored.labels != identity.labels),
        };
        if is_outdated {
            store.remove(&file);
        }
        self.changed.insert(name);
    }

    pub fn handle_pod(&mut self, event: Event<Pod>, store: &Store) {
        match event {
            Event::Init => self.listed_pods.clear(),
            Event::InitApply(pod) => {
                self.listed_pods.extend(pod_path(&pod));
                self.set_pod(&pod, store);
            }
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed_pods);
                self.new_pods.retain(|path, _| listed.contains(path));
                store.prune(state::PODS.as_ref(), &listed);
            }
            Event::Apply(pod) => self.set_pod(&pod, store),
            Event::Delete(pod) => {
                if let Some(path) = pod_path(&pod) {
                    self.new_pods.remove(&path);
                    store.remove(&path);
                }
            }
        }
    }

    /// Writes the file of a new pod, given the `identity` that its namespace has just been found to
    /// have.
    pub fn confirm_pod(&mut self, path: &Path, identity: &Identity, store: &Store) {
        let Some(pod) = self.new_pods.get(path) else { return };
        if self.changed.contains(&pod.namespace) {
            return;
        }
        if self.namespaces.get(&pod.namespace) == Some(identity) {
            store.write_json(path, &pod.state);
            self.new_pods.remove(path);
        } else {
            // The namespaces' watch is behind. The namespace counts as unseen until it catches up.
            self.set_namespace(pod.namespace.clone(), None, store);
        }
    }

    fn set_pod(&mut self, pod: &Pod, store: &Store) {
        let Some((path, namespace)) = pod_path(pod).zip(pod.namespace()) else { return };
        let state = state::Pod { ephemeral_containers: pod.ephemeral_containers() };
        if store.contains(&path) {
            store.write_json(&path, &state);
        } else {
            self.new_pods.insert(path, NewPod { namespace, state });
        }
    }
}

fn pod_path(pod: &Pod) -> Option<PathBuf> {
    let uid = pod.annotations().get(MIRROR_ANNOTATION).or(pod.metadata.uid.as_ref());
    Some(state::pod_path(&pod.namespace()?, uid.filter(|uid| state::is_valid_name(uid))?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn namespace(uid: &str, tier: &str) -> Namespace {
        let metadata = json!({ "name": "team", "uid": uid, "labels": { "tier": tier } });
        serde_json::from_value(json!({ "metadata": metadata })).unwrap()
    }

    /// Returns a model that has seen `namespace("1", "free")` and a pod in it, after it has written
    /// the namespace's file.
    fn model_with_new_pod(store: &Store) -> (Model, PathBuf) {
        let (mut model, seen) = (Model::default(), namespace("1", "free"));
        let stored = state::Namespace { labels: seen.labels().clone(), ..Default::default() };
        model.handle_namespace(Event::Apply(seen), store);
        model.changed.clear();
        store.write_json(&state::namespace_path("team"), &stored);
        let pod = json!({ "metadata": { "namespace": "team", "uid": "pod" } });
        model.handle_pod(Event::Apply(serde_json::from_value(pod).unwrap()), store);
        (model, state::pod_path("team", "pod"))
    }

    #[test]
    fn a_pod_is_not_confirmed_while_the_watch_has_missed_a_change_to_its_namespace() {
        for (uid, tier, is_current) in
            [("1", "free", true), ("1", "tenant", false), ("2", "free", false)]
        {
            let root = tempfile::tempdir().unwrap();
            let store = Store::open(root.path()).unwrap();
            let (mut model, pod) = model_with_new_pod(&store);
            model.confirm_pod(&pod, &Identity::of(&namespace(uid, tier)).unwrap(), &store);
            let files = [pod, state::namespace_path("team")];
            assert_eq!(files.map(|path| store.contains(&path)), [is_current; 2], "{uid} {tier}");
        }
    }

    #[test]
    fn a_starting_agent_at_once_removes_the_file_of_a_namespace_that_was_relabelled() {
        for (tier, is_kept) in [("free", true), ("tenant", false)] {
            let root = tempfile::tempdir().unwrap();
            let store = Store::open(root.path()).unwrap();
            model_with_new_pod(&store);
            Model::default().handle_namespace(Event::InitApply(namespace("1", tier)), &store);
            assert_eq!(store.contains(&state::namespace_path("team")), is_kept);
        }
    }
}

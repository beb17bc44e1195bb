//! Copies each SandboxPolicy or ClusterSandboxPolicy to its file.
//!
//! A faulty policy is copied too. A task that names it then fails with its error, and gets neither
//! its last valid version nor another policy of that name.

use std::collections::HashSet;
use std::path::PathBuf;

use kube::runtime::watcher::Event;
use kube::{Api, Client};
use wasmlsm_policy::cluster::{self, Kind, state};

use super::condition::Readiness;
use super::status::{Key, StatusWriter};
use super::store::Store;
use super::watch;
use crate::object::Object;
use crate::resources::api_resource;

/// Follows the policies of `kind`. Once all of them are in `store`, and after each later change, it
/// calls `on_current`.
pub async fn follow(
    client: Client,
    kind: Kind,
    store: &Store,
    status: &StatusWriter,
    on_current: impl Fn(),
) {
    let resource = api_resource(kind);
    let directory =
        if kind == Kind::SandboxPolicy { state::POLICIES } else { state::CLUSTER_POLICIES };
    let apply = |object: &Object| {
        let (key, spec) = (Key::of(kind, object), &object.spec());
        let (namespace, file) = (key.namespace.as_deref(), path(&key));
        if cluster::check_policy_name(namespace, &key.name).is_ok() {
            store.write(&file, cluster::policy_text(spec));
        }
        let readiness = Readiness::of_policy(namespace, &key.name, spec);
        status.observe(key, object, readiness);
        file
    };
    let mut listed = HashSet::new();
    let handle = |event| {
        match event {
            Event::Init => return listed.clear(),
            Event::InitApply(object) => return listed.extend([apply(&object)]),
            Event::InitDone => {
                let listed = std::mem::take(&mut listed);
                store.prune(directory.as_ref(), &listed);
                status.retain(kind, |key| listed.contains(&path(key)));
            }
            Event::Apply(object) => drop(apply(&object)),
            Event::Delete(object) => {
                let key = Key::of(kind, &object);
                if cluster::check_policy_name(key.namespace.as_deref(), &key.name).is_ok() {
                    store.remove(&path(&key));
                }
                status.forget(&key);
            }
        }
        on_current();
    };
    watch::follow(Api::all_with(client, &resource), &resource.plural, None, handle).await;
}

fn path(key: &Key) -> PathBuf {
    state::policy_path(key.namespace.as_deref(), &key.name)
}

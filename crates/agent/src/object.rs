//! The forms in which the agent's watches receive the objects that tenants write.
//!
//! A tenant can write a policy of over a megabyte, which takes ten times as much as a tree of
//! values. A page of such objects must not exhaust every node's agent, so each `spec` is kept as
//! text, and labels and annotations are not kept at all. A pod grows a hundredfold in its usual type,
//! so only the fields that the agent needs are read.

use std::borrow::Cow;

use kube::Resource;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The annotation of a mirror pod that has the UID under which the kubelet runs the static pod.
pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Debug, Clone, Deserialize, Resource)]
#[resource(inherit = "k8s_openapi::api::core::v1::Pod")]
pub struct Pod {
    #[serde(deserialize_with = "identifying_fields")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: PodSpec,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSpec {
    ephemeral_containers: Option<Vec<Container>>,
}

#[derive(Debug, Clone, Deserialize)]
struct Container {
    name: String,
}

impl Pod {
    /// The names of the pod's ephemeral containers.
    pub fn ephemeral_containers(&self) -> Vec<String> {
        let containers = self.spec.ephemeral_containers.iter().flatten();
        containers.map(|container| container.name.clone()).collect()
    }
}

/// A resource of any of wasmlsm's kinds.
#[derive(Debug, Clone, Deserialize)]
pub struct Object {
    #[serde(deserialize_with = "identifying_fields")]
    pub metadata: ObjectMeta,
    #[serde(default, deserialize_with = "as_text")]
    spec: String,
    #[serde(default)]
    pub status: Value,
}

impl Object {
    /// The `spec`, which is null if the object has none.
    pub fn spec(&self) -> Value {
        serde_json::from_str(&self.spec).unwrap_or_default()
    }
}

fn as_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(Value::deserialize(deserializer)?.to_string())
}

fn identifying_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let ObjectMeta { name, namespace, uid, generation, resource_version, annotations, .. } =
        ObjectMeta::deserialize(deserializer)?;
    let mirror = annotations.and_then(|mut all| all.remove_entry(MIRROR_ANNOTATION));
    let annotations = mirror.map(|entry| [entry].into());
    Ok(ObjectMeta {
        name,
        namespace,
        uid,
        generation,
        resource_version,
        annotations,
        ..ObjectMeta::default()
    })
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_tenant_can_inflate_is_not_kept() {
        let container = json!({ "name": "shell", "env": [{ "name": "bulk" }] });
        let written = json!({
            "metadata": {
                "name": "web",
                "labels": { "bulk": "" },
                "annotations": { "bulk": "", MIRROR_ANNOTATION: "static" },
                "finalizers": ["bulk"],
            },
            "spec": { "volumes": [{ "name": "bulk" }], "ephemeralContainers": [container] },
        });
        let (pod, object) = (Pod::deserialize(&written).unwrap(), Object::deserialize(&written));
        assert!(!format!("{pod:?} {:?}", object.unwrap().metadata).contains("bulk"));
        assert_eq!(pod.ephemeral_containers(), ["shell"]);
        assert_eq!(pod.annotations()[MIRROR_ANNOTATION], "static");
        assert_eq!(Pod::url_path(&(), None), "/api/v1/pods");
    }
}

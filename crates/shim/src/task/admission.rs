//! Computes a task's policy from its annotations, its image's policy, the node's configuration and
//! the constraints of its namespace.

use std::path::Path;

use anyhow::{Context, Result};
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use prost::Message;
use wasmlsm_confine::cluster::StateDirectory;
use wasmlsm_confine::node::{self, PolicyDirectory};
use wasmlsm_policy::cluster::Scope;
use wasmlsm_policy::node::{Config, NamespaceConstraints};
use wasmlsm_policy::origins::Origins;
use wasmlsm_policy::{POD_NAMESPACE, POD_UID, Policy, Request};

use crate::containerd::image::Image;
use crate::oci::bundle::Bundle;
use crate::oci::image_policy;
use crate::spin::SpinTask;

/// The type of the options that containerd sends to a runtime that it has no special support for.
const OPTIONS_TYPE: &str = "runtimeoptions.v1.Options";

#[derive(Clone, PartialEq, Message)]
struct Options {
    #[prost(string, tag = "2")]
    config_path: String,
}

/// What decides a task's policy, except for the policy in its root file system.
pub struct Admission {
    config: Config,
    request: Request,
    /// The digest of the task's image, if the node has exemptions.
    digest: Option<String>,
}

/// Reads the task's annotations and the node's configuration. The configuration is read again for
/// each task, so that a change needs no restart.
pub fn begin(image: &Image, bundle: &Bundle, options: Option<&Any>) -> Result<Admission> {
    let options = options.filter(|options| options.type_url.ends_with(OPTIONS_TYPE));
    let options = options
        .map(|options| Options::decode(&*options.value))
        .transpose()
        .context("cannot read the runtime's options")?;
    let path =
        options.as_ref().map(|options| Path::new(&options.config_path)).filter(|path| *path != "");
    let policies = PolicyDirectory::default();
    let config = node::load(path, &policies).context("the node's configuration is broken")?;

    // A pod's pause container is refused here too. The kubelet then retries the pod, whereas the
    // refusal of another container would be final under `restartPolicy: Never`.
    let (state, namespace) = (StateDirectory::default(), bundle.annotation(POD_NAMESPACE));
    let uid = bundle.annotation(POD_UID);
    let pod = namespace.map(|name| state.wait_for_pod(name, uid)).transpose()?.unwrap_or_default();
    let scope = Scope { node: &policies, resources: &state, namespace };
    let config = config.with_constraints(NamespaceConstraints::resolve(&pod.constraints, scope)?);

    let cwd = Some(&**bundle.process()?.cwd());
    let request =
        Request::parse_in_pod(bundle.annotations(), cwd, &scope, &pod.ephemeral_containers)?;
    anyhow::ensure!(
        !request.is_pause() || bundle.pod() == Some(&bundle.id),
        "an annotation calls this task a pod's pause container, which it is not; remove that annotation"
    );
    // A container whose image cannot be determined is not exempt.
    let digest = || {
        let digest = image.proven_digest();
        digest
            .inspect_err(|error| log::info!("task {}: it is not exempt: {error:#}", bundle.id))
            .ok()
    };
    let digest = config.has_exemptions().then(digest).flatten();
    Ok(Admission { config, request, digest })
}

impl Admission {
    /// Returns the node's configuration, the task's policy and its sources, or refuses the task. The
    /// bundle's root file system must be mounted.
    ///
    /// The `allowed_outbound_hosts` of a `spin` application count as its image's policy, and they
    /// narrow the task's rules whether or not that is accepted.
    pub fn finish(
        self,
        bundle: &Bundle,
        spin: Option<&SpinTask>,
    ) -> Result<(Config, Policy, Origins)> {
        let Self { config, mut request, digest } = self;
        let cwd = bundle.process()?.cwd();
        let carried =
            if request.is_pause() { Ok(None) } else { image_policy::read(&bundle.root(), cwd) };
        let mut requested = spin.map(|spin| spin.application.requested_policy());
        match carried {
            Ok(None) => {}
            Ok(Some(policy)) => requested.get_or_insert_default().add(policy),
            Err(error) if config.accepts_image_policy(&request) => {
                return Err(error.context("the image's policy cannot be accepted"));
            }
            Err(error) => {
                log::info!("task {}: its image's ignored policy is broken: {error:#}", bundle.id)
            }
        }
        if let Some(policy) = requested {
            request = request.with_image_policy(policy, cwd);
        }
        let is_ephemeral = request.is_ephemeral();
        let origins = config.origins(&request, digest.as_deref());
        let mut policy = config.admit(request, digest.as_deref())?;
        // The pod's `fs-review` names volumes that an ephemeral container usually does not mount.
        if is_ephemeral && !has_writable_directory_volume(bundle) {
            policy.reviewed.clear();
        }
        spin.map(|spin| spin.adjust(&mut policy, bundle)).transpose()?;
        Ok((config, policy, origins))
    }
}

/// Whether the task has a volume whose changes could be held for review. Every container of a pod
/// has `/dev/shm`, which does not count.
fn has_writable_directory_volume(bundle: &Bundle) -> bool {
    bundle.spec.mounts().iter().flatten().any(|mount| {
        mount.destination() != "/dev/shm"
            && !mount.options().iter().flatten().any(|option| option == "ro" || option == "rro")
            && bundle.bind_source(mount).is_some_and(|source| !source.is_file())
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::containerd::Containerd;

    /// Admits a task on a node whose configuration file contains `config`.
    fn admit_with(config: &str, annotations: Value) -> Result<Policy> {
        let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
        std::fs::write(file.path(), config).unwrap();
        let value = Options { config_path: file.path().display().to_string() }.encode_to_vec();
        let options = Any { type_url: OPTIONS_TYPE.into(), value, ..Any::default() };
        let containerd = Containerd { address: String::new(), namespace: String::new() };
        let bundle = Bundle::for_test(json!({ "annotations": annotations }));
        Ok(begin(&Image::of(&containerd, "task"), &bundle, Some(&options))?
            .finish(&bundle, None)?
            .1)
    }

    #[test]
    fn a_broken_configuration_stops_every_task() {
        assert!(admit_with("version = 1", json!({})).is_ok());
        let error = admit_with("version = [", json!({})).unwrap_err();
        assert_eq!(error.to_string(), "the node's configuration is broken");
    }

    #[test]
    fn only_a_pods_own_pause_container_may_call_itself_one() {
        let pause_of = |pod| json!({ "io.kubernetes.cri.container-type": "sandbox", "io.kubernetes.cri.sandbox-id": pod });
        assert!(admit_with("version = 1", pause_of("task")).is_ok());
        let error = admit_with("version = 1", pause_of("other")).unwrap_err();
        assert!(error.to_string().contains("pause container"));
    }
}

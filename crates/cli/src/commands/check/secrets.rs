//! Finds the paths at which a Kubernetes manifest or a Compose file gives a container its secrets.

use std::path::{Path, PathBuf};

use serde_json::Value;
use wasmlsm_policy::edit::is_within;
use wasmlsm_policy::path::absolute;
use wasmlsm_policy::secrets::{self, SECRET_DIRECTORIES};
use wasmlsm_policy::{Policy, printable};

/// Where Kubernetes mounts the token of a pod's service account.
const TOKEN_DIRECTORY: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The sources of a projected volume that are secret.
const SECRET_PROJECTIONS: [&str; 3] = ["secret", "serviceAccountToken", "podCertificate"];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The warnings about the secrets that `policy` lets `container` of `pod` read without naming them.
pub fn warnings(policy: &Policy, pod: &Value, container: &Value) -> Vec<String> {
    let (name, cwd) = (container["name"].as_str(), container["workingDir"].as_str().map(Path::new));
    let name = printable(name.unwrap_or_default());
    let warnings =
        secrets::warnings(policy.requested(), cwd, &of_container(&pod["spec"], container));
    warnings.into_iter().map(|warning| format!("in the container {name}, {warning}")).collect()
}

/// The mount points of the secrets of `container`, which belongs to the pod with `spec`.
fn of_container(spec: &Value, container: &Value) -> Vec<PathBuf> {
    let is_secret = |volume: &Value| {
        let is_secret_source =
            |source: &Value| SECRET_PROJECTIONS.iter().any(|key| source.get(key).is_some());
        volume.get("secret").is_some()
            || items(&volume["projected"]["sources"]).any(is_secret_source)
            || volume["csi"]["driver"] == "secrets-store.csi.k8s.io"
    };
    let secret_path = |mount: &Value| {
        let path = absolute(Path::new("/"), mount["mountPath"].as_str()?.as_ref());
        let volume = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]);
        (volume.is_some_and(is_secret) || is_within(&path, &SECRET_DIRECTORIES)).then_some(path)
    };
    let mut paths = Vec::from_iter(items(&container["volumeMounts"]).filter_map(secret_path));
    if spec["automountServiceAccountToken"] != false && !paths.contains(&TOKEN_DIRECTORY.into()) {
        paths.push(TOKEN_DIRECTORY.into());
    }
    paths
}

/// The paths of the secrets of a Compose `service`.
pub fn of_service(service: &Value) -> Vec<PathBuf> {
    let path = |secret: &Value| {
        let target = secret.as_str().or(secret["target"].as_str()).or(secret["source"].as_str())?;
        Some(absolute(SECRET_DIRECTORIES[0].as_ref(), target.as_ref()))
    };
    items(&service["secrets"]).filter_map(path).collect()
}

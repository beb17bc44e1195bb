//! Tells from a mount's destination and its source on the node whether it contains a secret.

use std::path::Path;

use wasmlsm_policy::edit::is_within;
use wasmlsm_policy::secrets::SECRET_DIRECTORIES;

/// The kubelet's directories for Secret volumes and for projected volumes, which have its tokens.
const KUBELET_PLUGINS: [&str; 2] = ["kubernetes.io~secret", "kubernetes.io~projected"];
const CSI_PLUGIN: &str = "kubernetes.io~csi";
/// The name of the Secrets Store CSI driver, as it is in a volume's `vol_data.json`.
const CSI_SECRETS_DRIVER: &str = r#""driverName":"secrets-store.csi.k8s.io""#;

/// Whether the mount at `destination` contains a secret. `source` is the source of a bind mount.
pub(crate) fn is_secret_volume(destination: &Path, source: Option<&Path>) -> bool {
    let is_secret_source = |source: &Path| {
        is_within(source, &SECRET_DIRECTORIES)
            || source.ancestors().any(|path| is_kubelet_secret(path) || is_swarm_secret(path))
    };
    is_within(destination, &SECRET_DIRECTORIES) || source.is_some_and(is_secret_source)
}

/// Whether `path` is the kubelet's directory for a secret volume, `POD/volumes/PLUGIN/NAME`, or for
/// its `subPath` mounts, `POD/volume-subpaths/NAME`. The latter does not say what kind of volume it
/// belongs to, so the former is looked up.
fn is_kubelet_secret(path: &Path) -> bool {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return false };
    if parent.ends_with("volume-subpaths") {
        let volumes = parent.with_file_name("volumes");
        let plugins = KUBELET_PLUGINS.into_iter().chain([CSI_PLUGIN]);
        let mut volumes = plugins.map(|plugin| volumes.join(plugin).join(name));
        return volumes.any(|volume| volume.exists() && is_kubelet_secret(&volume));
    }
    if parent.ends_with(CSI_PLUGIN) {
        let description = Some(path.join("vol_data.json")).filter(|file| file.is_file());
        let description = description.and_then(|file| std::fs::read_to_string(file).ok());
        return description.is_some_and(|text| text.contains(CSI_SECRETS_DRIVER));
    }
    KUBELET_PLUGINS.iter().any(|plugin| parent.ends_with(plugin))
}

/// Whether `path` is `containers/ID/mounts/secrets`, where Docker keeps a Swarm service's secrets.
fn is_swarm_secret(path: &Path) -> bool {
    path.ends_with("mounts/secrets")
        && path.ancestors().nth(3).is_some_and(|directory| directory.ends_with("containers"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_volume_is_secret_by_its_kind_wherever_it_is_mounted() {
        let pod = tempfile::tempdir().unwrap();
        let volumes = ["secret/db", "projected/token", "configmap/site", "csi/vault", "csi/disk"];
        for volume in volumes {
            fs::create_dir_all(pod.path().join(format!("volumes/kubernetes.io~{volume}"))).unwrap();
        }
        for (name, driver) in [("vault", "secrets-store.csi.k8s.io"), ("disk", "ebs.csi.aws.com")] {
            let file = format!("volumes/kubernetes.io~csi/{name}/vol_data.json");
            fs::write(pod.path().join(file), format!(r#"{{"driverName":"{driver}"}}"#)).unwrap();
        }
        for (source, is_secret) in [
            ("volumes/kubernetes.io~secret/db", true),
            ("volumes/kubernetes.io~configmap/site", false),
            ("volumes/kubernetes.io~csi/vault/mount", true),
            ("volumes/kubernetes.io~csi/disk/mount", false),
            ("volume-subpaths/db/app/0", true),
            ("volume-subpaths/token/app/1", true),
            ("volume-subpaths/vault/app/2", true),
            ("volume-subpaths/site/app/3", false),
            ("containers/ab12/mounts/secrets/cd34", true),
            ("containers/ab12/mounts/shm", false),
        ] {
            let found = is_secret_volume("/etc/app".as_ref(), Some(&pod.path().join(source)));
            assert_eq!(found, is_secret, "{source}");
        }
        assert!(is_secret_volume("/run/secrets/db".as_ref(), None));
    }
}

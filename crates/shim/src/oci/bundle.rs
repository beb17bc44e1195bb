//! A task's OCI bundle: the directory in which containerd puts the spec and the root file system.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::{Hooks, Linux, LinuxIdMapping, LinuxNamespaceType, Process, Spec};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wasmlsm_audit::Identity;
use wasmlsm_confine::files::Volume;
use wasmlsm_policy::{CONTAINER_NAME, POD_NAMESPACE, POD_UID, path};

use super::docker::DockerContainer;
use super::process::drop_unknown_capabilities;
use crate::cgroups::Cgroup;
use crate::sys::json::as_json;

const SPEC_FILE: &str = "config.json";
const ROOTFS: &str = "rootfs";
/// The shim's directory in the bundle. It exists for as long as there may be something to tear
/// down.
const STATE_DIRECTORY: &str = "wasmlsm";
const POD_ID: &str = "io.kubernetes.cri.sandbox-id";
const POD_NAME: &str = "io.kubernetes.cri.sandbox-name";
const NERDCTL_NAME: &str = "nerdctl/name";

/// A task's bundle, with its spec as the client sent it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bundle {
    pub id: String,
    pub namespace: String,
    pub path: PathBuf,
    pub cgroup: Cgroup,
    #[serde(with = "as_json")]
    pub spec: Spec,
}

impl Bundle {
    pub fn load(id: &str, namespace: &str, path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let file = path.join(SPEC_FILE);
        let spec = fs::read(&file).map_err(anyhow::Error::from);
        let spec = spec.and_then(|text| {
            let mut spec: Value = serde_json::from_slice(&text)?;
            spec.get_mut("process").map(drop_unknown_capabilities);
            Ok(serde_json::from_value::<Spec>(spec)?)
        });
        let spec = spec.with_context(|| format!("cannot read {}", file.display()))?;
        let named = spec.linux().as_ref().and_then(|linux| linux.cgroups_path().as_deref());
        let cgroup = Cgroup::new(named, namespace, id)?;
        Ok(Self { id: id.into(), namespace: namespace.into(), path, cgroup, spec })
    }

    /// Returns the id of the pod that the bundle at `path` belongs to, without parsing the whole
    /// spec.
    pub fn pod_of(path: &Path) -> Option<String> {
        #[derive(Deserialize)]
        struct Annotated {
            annotations: HashMap<String, String>,
        }
        let mut spec: Annotated =
            serde_json::from_slice(&fs::read(path.join(SPEC_FILE)).ok()?).ok()?;
        spec.annotations.remove(POD_ID)
    }

    /// Returns the shim's own directory in the bundle at `path`.
    pub fn state_directory(path: &Path) -> PathBuf {
        path.join(STATE_DIRECTORY)
    }

    pub fn pid_file(&self) -> PathBuf {
        Self::state_directory(&self.path).join("init.pid")
    }

    pub fn process(&self) -> Result<&Process> {
        self.spec.process().as_ref().context("the spec has no process")
    }

    pub fn linux(&self) -> Result<&Linux> {
        self.spec.linux().as_ref().context("the spec is not for Linux")
    }

    pub fn hooks(&self) -> Hooks {
        self.spec.hooks().clone().unwrap_or_default()
    }

    /// Whether init runs `startContainer` hooks, which are native programs inside the sandbox.
    pub fn has_start_hooks(&self) -> bool {
        self.hooks().start_container().iter().flatten().next().is_some()
    }

    pub fn annotations(&self) -> impl Iterator<Item = (&str, &str)> {
        self.spec.annotations().iter().flatten().map(|(key, value)| (&**key, &**value))
    }

    pub fn annotation(&self, wanted: &str) -> Option<&str> {
        self.annotations().find(|(key, _)| *key == wanted).map(|(_, value)| value)
    }

    /// The id of the task's pod, if the CRI has created it.
    pub fn pod(&self) -> Option<&str> {
        self.annotation(POD_ID)
    }

    /// The names by which audit records and reviews refer to the task.
    pub fn identity(&self) -> Identity {
        let name = self.annotation(CONTAINER_NAME).or(self.annotation(NERDCTL_NAME));
        let docker = name.is_none().then(|| self.docker_container()).flatten();
        let name = name.or(docker.as_ref().map(DockerContainer::name));
        Identity {
            namespace: self.annotation(POD_NAMESPACE).unwrap_or(&self.namespace).into(),
            pod: self.annotation(POD_NAME).map(String::from),
            container: name.unwrap_or(&self.id).into(),
            task: self.id.clone(),
        }
    }

    /// `PROJECT/SERVICE`, if Docker Compose has created the task.
    pub fn compose_service(&self) -> Option<String> {
        self.docker_container()?.compose_service()
    }

    fn docker_container(&self) -> Option<DockerContainer> {
        let sources =
            self.spec.mounts().iter().flatten().filter_map(|mount| mount.source().as_deref());
        DockerContainer::find(&self.id, sources)
    }

    /// Lets `change` edit the spec as JSON, and writes the result to the file that libcontainer
    /// reads.
    pub fn rewrite_spec<T>(&self, change: impl FnOnce(&mut Value) -> Result<T>) -> Result<T> {
        let (file, staged) =
            (self.path.join(SPEC_FILE), Self::state_directory(&self.path).join(SPEC_FILE));
        let mut spec: Value = serde_json::from_slice(&fs::read(&file)?)?;
        let outcome = change(&mut spec)?;
        let written = fs::write(&staged, serde_json::to_vec(&spec)?);
        written.and_then(|()| fs::rename(staged, file)).context("cannot rewrite the spec")?;
        Ok(outcome)
    }

    /// The path of the task's root file system on the node.
    pub fn root(&self) -> PathBuf {
        self.path.join(self.spec.root().as_ref().map_or(ROOTFS.as_ref(), |root| &**root.path()))
    }

    /// Returns the path on the node that `mount` binds, or `None` if it is not a bind mount.
    pub fn bind_source(&self, mount: &oci_spec::runtime::Mount) -> Option<PathBuf> {
        let is_bind = |option: &String| option == "bind" || option == "rbind";
        let binds = mount.typ().iter().chain(mount.options().iter().flatten()).any(is_bind);
        mount.source().as_ref().filter(|_| binds).map(|source| self.path.join(source))
    }

    /// Whether the task gets a new namespace of `kind`, as opposed to joining one or sharing the
    /// node's.
    pub fn has_new_namespace(&self, kind: LinuxNamespaceType) -> bool {
        let mut namespaces =
            self.spec.linux().iter().flat_map(|linux| linux.namespaces()).flatten();
        namespaces.any(|namespace| {
            namespace.typ() == kind
                && namespace.path().as_ref().is_none_or(|path| path.as_os_str().is_empty())
        })
    }

    /// Maps the container's user `uid` to the corresponding user of the node.
    pub fn node_uid(&self, uid: u32) -> u32 {
        self.node_id(Linux::uid_mappings, uid)
    }

    /// Maps the container's group `gid` to the corresponding group of the node.
    pub fn node_gid(&self, gid: u32) -> u32 {
        self.node_id(Linux::gid_mappings, gid)
    }

    fn node_id(&self, mappings: fn(&Linux) -> &Option<Vec<LinuxIdMapping>>, id: u32) -> u32 {
        let mapped = self.spec.linux().iter().flat_map(mappings).flatten().find_map(|range| {
            let offset =
                id.checked_sub(range.container_id()).filter(|offset| *offset < range.size())?;
            range.host_id().checked_add(offset)
        });
        mapped.unwrap_or(id)
    }

    /// Returns the source of the mount at `destination`, if that source is a regular file.
    pub fn source_of(&self, destination: &Path) -> Result<Option<PathBuf>> {
        let mut mounts = self.spec.mounts().iter().flatten();
        let mount = mounts.rfind(|mount| mount.destination() == destination);
        let Some(source) = mount.and_then(|mount| mount.source().as_ref()) else { return Ok(None) };
        let source = self.path.join(source);
        match source.metadata() {
            Ok(metadata) => Ok(metadata.is_file().then_some(source)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot find {}", source.display())),
        }
    }

    /// Returns where the kubelet has mounted the file for this container's termination message. The
    /// pod chooses that place, so the file is recognised by its directory on the node.
    pub fn termination_log(&self) -> Option<PathBuf> {
        let (uid, name) = (self.annotation(POD_UID)?, self.annotation(CONTAINER_NAME)?);
        let directory = PathBuf::from_iter(["pods", uid, "containers", name]);
        let mount = self.spec.mounts().iter().flatten().find(|mount| {
            let source = self.bind_source(mount);
            source.as_deref().and_then(Path::parent).is_some_and(|at| at.ends_with(&directory))
        })?;
        Some(path::absolute(Path::new("/"), mount.destination()))
    }

    pub fn volumes(&self) -> Result<Vec<Volume>> {
        let volume = |mount: &oci_spec::runtime::Mount| {
            Ok(Volume::new(mount.destination(), self.bind_source(mount).as_deref())?)
        };
        self.spec.mounts().iter().flatten().map(volume).collect()
    }

    /// Kills every process of the task. A failure is only logged, since the teardown tries again.
    pub fn kill_all(&self) {
        if let Err(error) = self.cgroup.signal_all(Signal::KILL) {
            log::warn!("task {}: cannot kill its processes: {error:#}", self.id);
        }
    }

    /// The directory on which the snapshotter's mounts are made.
    pub fn rootfs_mount_point(&self) -> PathBuf {
        self.path.join(ROOTFS)
    }
}

#[cfg(test)]
impl Bundle {
    /// Loads a bundle from a temporary directory. Its spec is a minimal one with `fields` on top.
    pub fn for_test(mut fields: Value) -> Self {
        let process =
            serde_json::json!({ "cwd": "/", "args": ["app"], "user": { "uid": 0, "gid": 0 } });
        let defaults = [
            ("ociVersion", "1.0.2".into()),
            ("process", process),
            ("linux", serde_json::json!({})),
        ];
        for (key, value) in defaults {
            fields.as_object_mut().unwrap().entry(key).or_insert(value);
        }
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(SPEC_FILE), fields.to_string()).unwrap();
        Self::load("task", "default", directory.path()).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_namespace_is_new_only_if_it_has_no_path() {
        let namespaces = json!([
            { "type": "mount" },
            { "type": "pid", "path": "" },
            { "type": "network", "path": "/run/netns/pod" },
        ]);
        let bundle = Bundle::for_test(json!({ "linux": { "namespaces": namespaces } }));
        use LinuxNamespaceType::{Ipc, Mount, Network, Pid};
        let is_new = [Mount, Pid, Network, Ipc].map(|kind| bundle.has_new_namespace(kind));
        assert_eq!(is_new, [true, true, false, false]);
    }

    #[test]
    fn a_uid_is_mapped_only_within_its_range() {
        let ranges = json!([{ "containerID": 10, "hostID": 1000, "size": 5 }]);
        let bundle = Bundle::for_test(json!({ "linux": { "uidMappings": ranges } }));
        assert_eq!([9, 10, 14, 15].map(|uid| bundle.node_uid(uid)), [9, 1000, 1004, 15]);
    }

    #[test]
    fn a_bind_mount_is_recognised_by_its_type_or_by_an_option() {
        let bundle = Bundle::for_test(json!({ "mounts": [
            { "destination": "/a", "type": "bind", "source": "/node/a" },
            { "destination": "/b", "type": "none", "source": "relative", "options": ["rbind"] },
            { "destination": "/c", "type": "tmpfs", "source": "tmpfs" },
        ] }));
        let mounts = bundle.spec.mounts().iter().flatten();
        let sources = Vec::from_iter(mounts.map(|mount| bundle.bind_source(mount)));
        assert_eq!(sources, [Some("/node/a".into()), Some(bundle.path.join("relative")), None]);
    }
}

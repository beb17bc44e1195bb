//! A task's folder, as containerd made it: the spec and the root file system.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use containerd_shim::protos::api::Mount;
use oci_spec::runtime::{Hooks, Linux, LinuxIdMapping, LinuxNamespaceType, Process, Spec};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wasmlsm_audit::Identity;
use wasmlsm_confine::files::Volume;
use wasmlsm_policy::{CONTAINER_NAME, POD_NAMESPACE};

use crate::cgroups::Cgroup;

const SPEC: &str = "config.json";
const ROOTFS: &str = "rootfs";
/// It exists from when there may be something to tear down until that is done.
const OWN_FOLDER: &str = "wasmlsm";
const POD: &str = "io.kubernetes.cri.sandbox-id";
const POD_NAME: &str = "io.kubernetes.cri.sandbox-name";
const NERDCTL_NAME: &str = "nerdctl/name";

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
        let file = path.join(SPEC);
        let spec = fs::read(&file).map_err(anyhow::Error::from);
        let spec = spec.and_then(|text| {
            let mut spec: Value = serde_json::from_slice(&text)?;
            spec.get_mut("process").map(crate::spec_fixups::process::drop_unknown_capabilities);
            Ok(serde_json::from_value::<Spec>(spec)?)
        });
        let spec = spec.with_context(|| format!("cannot read {}", file.display()))?;
        let named = spec.linux().as_ref().and_then(|linux| linux.cgroups_path().as_deref());
        let cgroup = Cgroup::new(named, namespace, id)?;
        Ok(Self { id: id.into(), namespace: namespace.into(), path, cgroup, spec })
    }

    /// The pod of the bundle at `path`.
    pub fn group(path: &Path) -> Option<String> {
        #[derive(Deserialize)]
        struct Annotated {
            annotations: HashMap<String, String>,
        }
        let mut spec: Annotated = serde_json::from_slice(&fs::read(path.join(SPEC)).ok()?).ok()?;
        spec.annotations.remove(POD)
    }

    pub fn own_folder(path: &Path) -> PathBuf {
        path.join(OWN_FOLDER)
    }

    pub fn pid_file(&self) -> PathBuf {
        Self::own_folder(&self.path).join("init.pid")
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

    pub fn annotations(&self) -> impl Iterator<Item = (&str, &str)> {
        self.spec.annotations().iter().flatten().map(|(key, value)| (&**key, &**value))
    }

    fn annotation(&self, wanted: &str) -> Option<&str> {
        self.annotations().find(|(key, _)| *key == wanted).map(|(_, value)| value)
    }

    pub fn pod(&self) -> Option<&str> {
        self.annotation(POD)
    }

    /// What records and reviews call the task.
    pub fn identity(&self) -> Identity {
        let name = self.annotation(CONTAINER_NAME).or(self.annotation(NERDCTL_NAME));
        Identity {
            namespace: self.annotation(POD_NAMESPACE).unwrap_or(&self.namespace).into(),
            pod: self.annotation(POD_NAME).map(String::from),
            container: name.unwrap_or(&self.id).into(),
            task: self.id.clone(),
        }
    }

    /// Replaces the spec that libcontainer reads by what `change` makes of it.
    pub fn rewrite_spec<T>(&self, change: impl FnOnce(&mut Value) -> Result<T>) -> Result<T> {
        let (file, staged) = (self.path.join(SPEC), Self::own_folder(&self.path).join(SPEC));
        let mut spec: Value = serde_json::from_slice(&fs::read(&file)?)?;
        let outcome = change(&mut spec)?;
        let written = fs::write(&staged, serde_json::to_vec(&spec)?);
        written.and_then(|()| fs::rename(staged, file)).context("cannot rewrite the spec")?;
        Ok(outcome)
    }

    /// Where the task's root file system is on the node.
    pub fn root(&self) -> PathBuf {
        self.path.join(self.spec.root().as_ref().map_or(ROOTFS.as_ref(), |root| &**root.path()))
    }

    /// The file or folder of the node that `mount` binds, if it binds one.
    pub fn bound_by(&self, mount: &oci_spec::runtime::Mount) -> Option<PathBuf> {
        let is_bind = |word: &String| word == "bind" || word == "rbind";
        let binds = mount.typ().iter().chain(mount.options().iter().flatten()).any(is_bind);
        mount.source().as_ref().filter(|_| binds).map(|source| self.path.join(source))
    }

    /// Whether the task gets a new namespace of `kind`, and neither joins one nor keeps the node's.
    pub fn has_own(&self, kind: LinuxNamespaceType) -> bool {
        let mut namespaces =
            self.spec.linux().iter().flat_map(|linux| linux.namespaces()).flatten();
        namespaces.any(|own| {
            own.typ() == kind && own.path().as_ref().is_none_or(|path| path.as_os_str().is_empty())
        })
    }

    /// What the node calls the container's user `uid`.
    pub fn node_uid(&self, uid: u32) -> u32 {
        self.node_id(Linux::uid_mappings, uid)
    }

    /// What the node calls the container's group `gid`.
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

    /// What the spec mounts at `destination`, if it is a regular file of the node.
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

    pub fn volumes(&self) -> Result<Vec<Volume>> {
        let volume = |mount: &oci_spec::runtime::Mount| {
            Ok(Volume::new(mount.destination(), self.bound_by(mount).as_deref())?)
        };
        self.spec.mounts().iter().flatten().map(volume).collect()
    }

    /// Checks that the task will have things of its own to confine, and mounts its root.
    pub fn claim(&self, rootfs: &[Mount]) -> Result<()> {
        ensure!(
            self.has_own(LinuxNamespaceType::Mount),
            "the spec gives the task no mount namespace of its own, which its file rules need; add one"
        );
        self.cgroup.check_vacant()?;
        let own = Self::own_folder(&self.path);
        fs::create_dir(&own).with_context(|| format!("cannot make {}", own.display()))?;
        crate::bundle_lock::create(self)?;
        rootfs.iter().try_for_each(|mount| crate::rootfs::mount(mount, &self.path.join(ROOTFS)))
    }

    /// Kills every process of the task. A failure is only logged, since the teardown tries again.
    pub fn kill_all(&self) {
        if let Err(error) = self.cgroup.signal_all(Signal::KILL) {
            log::warn!("task {}: cannot kill its processes: {error:#}", self.id);
        }
    }

    pub fn unmount_root(&self) -> Result<()> {
        loop {
            match rustix::mount::unmount(self.path.join(ROOTFS), UnmountFlags::DETACH) {
                Ok(()) => {}
                // There is nothing left to unmount.
                Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
                Err(error) => return Err(error).context("cannot unmount the root file system"),
            }
        }
    }
}

/// The spec's types leave out empty fields, which only a self-describing format can carry.
pub mod as_json {
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    pub fn serialize<T: Serialize, S: Serializer>(
        value: &T,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serde_json::to_string(value).map_err(ser::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'a, T: DeserializeOwned, D: Deserializer<'a>>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        serde_json::from_str(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

//! Lists the shims that are running on the node. They are found through `/proc`, because a shim
//! keeps running when its containerd stops.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use wasmlsm_policy::{POD_NAMESPACE, printable};

use super::layout::{Layout, Target};
use super::root::Root;
use crate::support::runtime_names::SHIM;

/// The shim of one task or pod.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Shim {
    namespace: String,
    id: String,
    /// The socket of the containerd that started the shim.
    address: PathBuf,
}

pub fn list(root: &Root) -> Result<Vec<Shim>> {
    let processes = root.glob(Path::new("/proc/*"))?;
    let found = processes.iter().filter_map(|process| Shim::from_process(&root.resolve(process)));
    // The set removes duplicates: a shim's workers and Wasm processes have the same arguments.
    Ok(BTreeSet::from_iter(found).into_iter().collect())
}

impl Shim {
    /// Reads a `/proc/PID` directory. Returns `None` if the process is not a shim or has exited.
    fn from_process(directory: &Path) -> Option<Self> {
        let cmdline = fs::read(directory.join("cmdline")).ok()?;
        let cmdline = String::from_utf8_lossy(&cmdline);
        let arguments = Vec::from_iter(cmdline.split('\0'));
        if !Path::new(arguments[0]).ends_with(SHIM) {
            return None;
        }
        let flag = |name| arguments.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1]);
        Some(Self {
            namespace: flag("-namespace")?.into(),
            id: flag("-id")?.into(),
            address: flag("-address")?.into(),
        })
    }

    pub fn belongs_to(&self, root: &Root, layout: &Layout) -> bool {
        // Docker always uses the `moby` namespace, whether it starts a containerd or uses the
        // node's.
        let is_docker_task = self.namespace == "moby";
        match layout.target {
            Target::Docker => is_docker_task,
            _ => !is_docker_task && root.resolve(&self.address) == root.resolve(&layout.socket),
        }
    }

    pub fn name(&self, root: &Root) -> String {
        let pod = self.pod(root).map(|pod| format!(" (pod {pod})")).unwrap_or_default();
        printable(&format!("{}/{}{pod}", self.namespace, self.id))
    }

    /// Returns the pod's `NAMESPACE/NAME`, if containerd's state directory is in its default place
    /// next to the socket.
    fn pod(&self, root: &Root) -> Option<String> {
        let Self { namespace, id, address } = self;
        let spec = ["", "containerd/"].iter().find_map(|state| {
            let spec = format!("{state}io.containerd.runtime.v2.task/{namespace}/{id}/config.json");
            root.read(address.with_file_name(spec)).ok()?
        })?;
        let spec: Value = serde_json::from_str(&spec).ok()?;
        let annotation = |key: &str| spec["annotations"][key].as_str();
        let name = annotation("io.kubernetes.cri.sandbox-name")?;
        Some(format!("{}/{name}", annotation(POD_NAMESPACE)?))
    }
}

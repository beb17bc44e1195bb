//! The shims that run on the node. They are found in `/proc`, since they outlive their containerd.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use wasmlsm_policy::{POD_NAMESPACE, printable};

use super::root::Root;
use super::target::{Layout, Target};
use crate::doctor::SHIM;

/// The shim of one task or pod.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Shim {
    namespace: String,
    id: String,
    /// Its containerd's socket.
    address: PathBuf,
}

pub fn running(root: &Root) -> Result<Vec<Shim>> {
    let processes = root.glob(Path::new("/proc/*"))?;
    let found = processes.iter().filter_map(|process| Shim::of_process(&root.at(process)));
    // A shim's workers and Wasm processes have its arguments too.
    Ok(BTreeSet::from_iter(found).into_iter().collect())
}

impl Shim {
    /// `None` for another program, and for a process that has ended.
    fn of_process(directory: &Path) -> Option<Self> {
        let line = fs::read(directory.join("cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line);
        let words = Vec::from_iter(line.split('\0'));
        if !Path::new(words[0]).ends_with(SHIM) {
            return None;
        }
        let flag = |name| words.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1]);
        Some(Self {
            namespace: flag("-namespace")?.into(),
            id: flag("-id")?.into(),
            address: flag("-address")?.into(),
        })
    }

    pub fn belongs_to(&self, root: &Root, layout: &Layout) -> bool {
        // Docker uses the node's containerd or starts one, and either way has this namespace.
        let is_dockers = self.namespace == "moby";
        match layout.target {
            Target::Docker => is_dockers,
            _ => !is_dockers && root.at(&self.address) == root.at(&layout.socket),
        }
    }

    pub fn name(&self, root: &Root) -> String {
        let pod = self.pod(root).map(|pod| format!(" (pod {pod})")).unwrap_or_default();
        printable(&format!("{}/{}{pod}", self.namespace, self.id))
    }

    /// The pod's name, if containerd's state directory is in its usual place beside the socket.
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

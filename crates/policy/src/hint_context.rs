//! The facts about a node and a container that decide which rule a denial can suggest.

use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::rule::{DevNumbers, DevRule, IpcRule};
use crate::{Acceptance, Plan, Rights};

/// What a suggested rule must take into account, so that the next start accepts it and the
/// operation then succeeds. With the default value, every rule is taken to do both.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HintContext {
    /// The limits of the node's kernel and ceilings.
    pub acceptance: Acceptance,
    /// The process that `/proc/self` stands for in a rule.
    pub init_pid: Option<i32>,
    /// The mount points that the task was given, each with whether the mount is writable.
    pub mounts: Vec<(OsString, bool)>,
    /// The paths of the node's code cache that a write rule on a parent directory could replace.
    pub code_caches: Vec<OsString>,
    /// The device nodes in `/dev`. They are listed only if a ceiling or a deny rule names a device.
    pub devices: Vec<(OsString, DevNumbers)>,
    /// The task's `dev-deny` rules.
    pub device_denies: Vec<DevRule>,
    /// The task's `ipc-allow` rules.
    pub ipc_allows: Vec<IpcRule>,
    /// The task's `ipc-deny` rules.
    pub ipc_denies: Vec<IpcRule>,
    /// The absolute path and the rights of each of the task's `fs-allow` rules.
    pub file_allows: Vec<(OsString, Rights)>,
    /// Where the user will put a suggested file rule.
    pub destination: RuleDestination,
}

/// Where the user will put a suggested file rule, which decides how its path is written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RuleDestination {
    /// The policy of a container, which has the guest's paths.
    #[default]
    Container,
    /// The `--fs-allow` flag of `wasmlsm run`, which takes the host's paths.
    Flag,
    /// The policy document of `wasmlsm run`, which has the guest's paths.
    Document,
}

impl HintContext {
    /// The facts that follow from `plan` alone. Relative paths start from `cwd`.
    pub fn new(plan: &Plan, acceptance: Acceptance, cwd: &Path) -> Self {
        let policy = plan.policy().requested();
        let file_allows = policy.allow.fs.iter();
        Self {
            acceptance,
            device_denies: policy.deny.dev.clone(),
            ipc_allows: policy.allow.ipc.clone(),
            ipc_denies: policy.deny.ipc.clone(),
            file_allows: file_allows
                .map(|rule| (rule.path.absolute(cwd).into(), rule.rights()))
                .collect(),
            ..Self::default()
        }
    }

    /// The mount point of the mount that contains `path`, and whether that mount is writable.
    pub fn mount_containing(&self, path: &Path) -> Option<(&Path, bool)> {
        let enclosing = self.mounts.iter().filter(|(point, _)| path.starts_with(point));
        let (point, is_writable) = enclosing.max_by_key(|(point, _)| point.len())?;
        Some((Path::new(point), *is_writable))
    }
}

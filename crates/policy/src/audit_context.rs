//! The facts about a container, other than its access rights, that are needed to audit and taint
//! its task.

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{FileAccess, HintContext};

/// The `audit` and `taint` file rules as resolved in one container, and the paths of that container
/// that audit records depend on.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AuditContext {
    /// The paths and rights that the `audit` rules match.
    pub audit: FileAccess,
    /// The paths and rights that the `taint` rules match.
    pub taint: FileAccess,
    /// In audit mode, the access that the task's requested policy would allow.
    pub trial: Option<FileAccess>,
    /// Each volume that a symlink in the image has redirected, as a pair of its real path and its
    /// mount point in the OCI spec.
    pub moved: Vec<(OsString, OsString)>,
    /// The mount points of the secret and token volumes.
    pub secrets: Vec<String>,
    /// The native entrypoint and its interpreters, which the task may execute without a rule.
    pub programs: Vec<String>,
    /// What the rule that a denial suggests must take into account.
    #[serde(default)]
    pub hints: HintContext,
}

impl AuditContext {
    /// Translates the real `path` to the path that the guest, and therefore a rule, uses for the
    /// same file.
    pub fn guest_path<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let volumes = self.moved.iter().filter_map(|(real_path, mount_point)| {
            Some((path.strip_prefix(real_path).ok()?, mount_point))
        });
        match volumes.min_by_key(|(rest, _)| rest.as_os_str().len()) {
            Some((rest, mount_point)) => {
                Cow::Owned(Path::new(mount_point).iter().chain(rest).collect())
            }
            None => Cow::Borrowed(path),
        }
    }

    /// The nearest path at or above `path` that is suitable for a rule.
    ///
    /// A rule's path must be UTF-8 and within the length limit. It must also avoid the kubelet's
    /// `..data` symlink and its dated directories, which are replaced at each update of the volume.
    pub fn rule_path(&self, path: &Path) -> PathBuf {
        let is_stable = |name: &&std::ffi::OsStr| {
            name.to_str().is_some_and(|name| name != "..data" && !name.starts_with("..20"))
        };
        let mut nearest: PathBuf = self.guest_path(path).iter().take_while(is_stable).collect();
        while nearest.as_os_str().len() > crate::path::MAX_PATH_BYTES && nearest.pop() {}
        nearest
    }
}

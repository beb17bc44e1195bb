//! What a task's audit records need to know of its container, besides its rights.

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::FileAccess;

/// The file rules that grant nothing, resolved in one container.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Watched {
    /// What the `audit` rules match.
    pub audit: FileAccess,
    /// What the `taint` rules match.
    pub taint: FileAccess,
    /// In audit mode, what the task's own policy would allow.
    pub trial: Option<FileAccess>,
    /// Each volume that the image's links have moved: where it is, and where the spec put it.
    pub moved: Vec<(OsString, OsString)>,
    /// The secret and token volumes.
    pub secrets: Vec<String>,
    /// The native entrypoint and its interpreters, which run with no rule.
    pub programs: Vec<String>,
}

impl Watched {
    /// What the guest, and so a rule, calls `path`.
    pub fn guest_path<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let inside =
            self.moved.iter().filter_map(|(at, name)| Some((path.strip_prefix(at).ok()?, name)));
        match inside.min_by_key(|(rest, _)| rest.as_os_str().len()) {
            Some((rest, name)) => Cow::Owned(Path::new(name).iter().chain(rest).collect()),
            None => Cow::Borrowed(path),
        }
    }

    /// The nearest path at or above `path` that a lasting rule can name.
    ///
    /// A rule is UTF-8 and of limited length, and the kubelet's `..data` and its dated folders go with each update.
    pub fn rule_path(&self, path: &Path) -> PathBuf {
        let lasts = |name: &&std::ffi::OsStr| {
            name.to_str().is_some_and(|name| name != "..data" && !name.starts_with("..20"))
        };
        let mut nearest: PathBuf = self.guest_path(path).iter().take_while(lasts).collect();
        while nearest.as_os_str().len() > crate::limits::PATH && nearest.pop() {}
        nearest
    }
}

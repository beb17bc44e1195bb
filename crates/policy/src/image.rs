//! The policy document that an image may carry. It is only a request, and grants nothing unless the
//! deployer or the node's operator accepts it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::document::{self, Format};
use crate::path::{self, Segment};
use crate::rule::{FileRule, RulePath};
use crate::{Diagnostics, NetAccess, Policy, Rights};

/// Where an image has its policy. It is a file and not a label, because Docker does not tell a
/// runtime which image it runs.
pub const POLICY_PATH: &str = "/wasmlsm-policy.yaml";
/// The maximum size of an image's policy. It is lower than that of other documents, because root
/// parses the file even if nobody has accepted it.
pub const MAX_POLICY_BYTES: usize = 256 << 10;

/// Parses the content of an image's policy file. Errors refer to the file as `name`.
///
/// An empty file means that the image has no policy.
pub fn parse_policy(
    name: &str,
    content: &[u8],
    cwd: Option<&Path>,
) -> Result<Option<Policy>, Diagnostics> {
    if content.is_empty() {
        return Ok(None);
    }
    if content.len() > MAX_POLICY_BYTES {
        let message = format!("an image's policy may have at most {} KiB", MAX_POLICY_BYTES >> 10);
        let help = "write rules for directories, not for each file";
        return Err(Diagnostics::about_file(Path::new(name), message, help));
    }
    document::parse(name, &document::decode(name, content)?, Format::Yaml, cwd).map(Some)
}

/// The `image-policy` setting of a task, a namespace or a node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Consent {
    #[default]
    Ignore,
    Accept,
    /// The policy is ignored, and a task may not accept it. Only the operator can set this.
    Forbid,
}

impl Consent {
    pub const FOR_TASK: [(&str, Self); 2] = [("ignore", Self::Ignore), ("accept", Self::Accept)];
    pub const FOR_NODE: [(&str, Self); 3] =
        [("ignore", Self::Ignore), ("accept", Self::Accept), ("forbid", Self::Forbid)];
}

/// What a task's admission has done with the policy of its image.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImagePolicy {
    /// The task does not accept an image's policy, and its image has none.
    #[default]
    Absent,
    /// The task accepts an image's policy. If its image has one, the rules have been added.
    Accepted,
    /// The image has this policy, which has no effect.
    Ignored(Box<UnacceptedPolicy>),
}

/// An image's policy that nobody has accepted. It is kept only to explain denials.
///
/// Its paths are matched as they are written. Resolving them would let an image alone make root
/// search the task's volumes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnacceptedPolicy {
    pub(crate) policy: Policy,
    /// The directory that the policy's relative paths start from.
    pub(crate) cwd: PathBuf,
    /// Whether the node would refuse a task that accepts the policy.
    pub is_forbidden: bool,
}

impl UnacceptedPolicy {
    /// Whether the policy would grant `rights` on the absolute `path`.
    pub fn grants(&self, path: &Path, rights: Rights) -> bool {
        let path: Vec<Segment> = RulePath::of(path).segments(Path::new("/"));
        let covers = |rule: &&FileRule| path::covers(&rule.path.segments(&self.cwd), &path);
        let granted = self.policy.file_grants().map(|(_, rule)| rule).filter(covers);
        let denied = self.policy.deny.fs.iter().filter(covers);
        let granted: Rights = granted.map(FileRule::rights).collect();
        let denied: Rights = denied.map(|rule| rule.rights().as_denied()).collect();
        (granted - denied).contains(rights)
    }

    /// The policy's network rules.
    pub fn network(&self) -> NetAccess {
        NetAccess::of(&self.policy)
    }
}

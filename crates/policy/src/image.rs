//! The policy document that an image may carry. It is only a request, and grants nothing unless the
//! deployer or the node's operator accepts it.

use std::path::Path;

use crate::document::tree::{Node, Value};
use crate::document::{self, Format};
use crate::path::{self, Segment};
pub use crate::policy::{ImagePolicy, UnacceptedPolicy};
use crate::rule::{FileRule, RulePath};
use crate::{Diagnostics, NetAccess, Policy, Rights};

/// Where an image has its policy. It is a file and not a label, because Docker does not tell a
/// runtime which image it runs.
pub const POLICY_PATH: &str = "/wasmlsm-policy.yaml";
/// The maximum size of an image's policy. It is lower than that of other documents, because root
/// parses the file even if nobody has accepted it.
pub const MAX_POLICY_BYTES: usize = 64 << 10;
/// A deeper path is not compared with an unaccepted policy. The task chooses both the path and the
/// patterns, and the cost of a comparison is the product of their lengths.
const MAX_COMPARED_DEPTH: usize = 64;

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
    let too_large = || {
        let message = format!("an image's policy may have at most {} KiB", MAX_POLICY_BYTES >> 10);
        let help = "write rules for directories, not for each file";
        Diagnostics::about_file(Path::new(name), message, help)
    };
    if content.len() > MAX_POLICY_BYTES {
        return Err(too_large());
    }
    let text = document::decode(name, content)?;
    if Node::parse(&text, Format::Yaml).is_ok_and(|root| expanded_size(&root) > MAX_POLICY_BYTES) {
        return Err(too_large());
    }
    document::parse(name, &text, Format::Yaml, cwd).map(Some)
}

/// The size of a document's values, with each alias counted in full.
fn expanded_size(node: &Node) -> usize {
    match &node.value {
        Value::Null => 1,
        Value::Scalar(text) => text.len().max(1),
        Value::List(items) => items.iter().map(expanded_size).sum(),
        Value::Map(entries) => {
            entries.iter().map(|(key, value)| expanded_size(key) + expanded_size(value)).sum()
        }
    }
}

/// The `image-policy` setting of a task, a namespace or a node. A stricter one compares as greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Consent {
    Accept,
    #[default]
    Ignore,
    /// The policy is ignored, and a task may not accept it. Only the operator can set this.
    Forbid,
}

impl Consent {
    pub const FOR_TASK: [(&str, Self); 2] = [("ignore", Self::Ignore), ("accept", Self::Accept)];
    pub const FOR_NODE: [(&str, Self); 3] =
        [("ignore", Self::Ignore), ("accept", Self::Accept), ("forbid", Self::Forbid)];
}

impl UnacceptedPolicy {
    /// Whether the policy would grant `rights` on the absolute `path`.
    pub fn grants(&self, path: &Path, rights: Rights) -> bool {
        let path: Vec<Segment> = RulePath::of(path).segments(Path::new("/"));
        if path.len() > MAX_COMPARED_DEPTH {
            return false;
        }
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

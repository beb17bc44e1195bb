//! Keeps a task that accepts its image's policy from changing that policy.
//!
//! Docker and nerdctl keep a container's root file system across restarts. A task that could write
//! the policy file would choose its own rules for the next start.

use std::path::Path;

use wasmlsm_policy::image::{ImagePolicy, POLICY_PATH};
use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{Policy, Rights};

use super::grants::{Grants, targets};
use super::tree::FileTree;
use crate::Result;

/// Whether the task would accept a policy file, and has a rule that lets it create one.
///
/// The caller must then create an empty file first, because only an existing file can be protected.
pub fn can_create_image_policy(tree: &FileTree, policy: &Policy) -> bool {
    let changes_root = |rule: &FileRule| {
        // A rule that cannot be resolved stops the task later.
        let matches = || targets(tree, rule, "", &tree.kernel_mounts()).unwrap_or_default();
        rule.rights().intersects(Rights::CHANGE)
            && matches().iter().any(|(_, found)| found.path == Path::new("/"))
    };
    policy.image_policy == ImagePolicy::Accepted
        && policy.file_grants().any(|(_, rule)| changes_root(rule))
}

/// Makes the policy file read-only if the task accepts it and a rule would allow changing it.
pub(super) fn protect(tree: &FileTree, policy: &Policy, grants: &mut Grants) -> Result<()> {
    let path = Path::new(POLICY_PATH);
    if policy.image_policy == ImagePolicy::Accepted
        && grants.access.granted(path).intersects(Rights::CHANGE)
        && tree.find(path)?.is_some()
    {
        grants.add_exception(path, Rights::CHANGE, "the protection of the image's policy");
    }
    Ok(())
}

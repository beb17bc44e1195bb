//! Holds a task's file rules to a ceiling's.

use std::path::PathBuf;

use wasmlsm_policy::{Ceiling, FileAccess, Rights};

use super::grants::{Grants, targets};
use super::tree::Tree;
use crate::{Error, Result};

/// Refuses a grant beyond `ceiling`, and returns what the ceiling itself grants.
///
/// A rule must be within it both as written and where it leads, so that no link helps it over.
pub(super) fn check(
    tree: &Tree,
    ceiling: &Ceiling,
    grants: &Grants,
) -> Result<Vec<(PathBuf, Rights)>> {
    let (mut as_written, mut resolved) = (FileAccess::default(), FileAccess::default());
    let sealed: Vec<_> = grants.sealed.iter().map(PathBuf::as_path).collect();
    for folder in &sealed {
        resolved.seal(folder);
    }
    let mut granted = Vec::new();
    for rule in &ceiling.policy.allow.fs {
        // A rule that cannot be resolved in this container grants nothing in it.
        for (written, found) in targets(tree, rule, "", &sealed).unwrap_or_default() {
            as_written.allow(&written, found.kind, rule.rights());
            resolved.allow(&found.path, found.kind, rule.rights());
            granted.push((found.path, rule.rights() & found.kind.rights()));
        }
    }
    // The task has these denies too. They are here only to tell a rule that they would defeat.
    for rule in &ceiling.policy.deny.fs {
        for (_, found) in targets(tree, rule, "", &[]).unwrap_or_default() {
            resolved.deny(&found.path, rule.rights(), String::new());
        }
    }
    for grant in &grants.list {
        let most = as_written.granted(&grant.written) & resolved.allowed(&grant.path);
        if !most.contains(grant.rights) {
            let (cause, remedy) = ceiling.excess();
            let cause = format!("{cause}, which does not give `{}` there", grant.rights - most);
            return Err(Error::refused(&grant.item, cause, remedy));
        }
    }
    Ok(granted)
}

//! Holds a task's file rules to a ceiling's.

use std::path::{Path, PathBuf};

use wasmlsm_policy::{Ceiling, FileAccess, Rights, Workload};

use super::grants::{Grants, sealed, targets};
use super::tree::Tree;
use crate::{Error, Result};

/// A ceiling's file rules in one container.
pub(super) struct Bound<'a> {
    pub ceiling: &'a Ceiling,
    /// What it grants.
    pub granted: Vec<(PathBuf, Rights)>,
    as_written: FileAccess,
    resolved: FileAccess,
}

impl<'a> Bound<'a> {
    pub fn resolve(tree: &Tree, ceiling: &'a Ceiling, workload: Workload) -> Self {
        let (mut as_written, mut resolved) = (FileAccess::default(), FileAccess::default());
        let sealed = sealed(tree, workload);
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
        Self { ceiling, granted, as_written, resolved }
    }

    /// A rule must be within it both as written and where it leads, so that no link helps it over.
    pub fn most(&self, written: &Path, path: &Path) -> Rights {
        self.as_written.granted(written) & self.resolved.allowed(path)
    }

    /// Refuses a grant beyond it.
    pub fn check(&self, grants: &Grants) -> Result<()> {
        for grant in &grants.list {
            let excess = grant.rights - self.most(&grant.written, &grant.path);
            if !excess.is_empty() {
                let (cause, remedy) = self.ceiling.excess();
                let cause = format!("{cause}, which does not give `{excess}` there");
                return Err(Error::refused(&grant.item, cause, remedy));
            }
        }
        Ok(())
    }
}

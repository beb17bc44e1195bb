//! Checks that a task's file rules stay within a ceiling.

use std::path::PathBuf;

use wasmlsm_policy::{Ceiling, CeilingFiles, FileAccess, FileKind, Rights, Workload};

use super::grants::{Grants, sealed_directories, standard_stream, targets};
use super::tree::FileTree;
use crate::{Error, Result};

/// A ceiling's file rules, resolved in one container.
pub(super) struct ResolvedCeiling<'a> {
    pub ceiling: &'a Ceiling,
    /// The resolved paths on which the ceiling grants rights.
    pub granted: Vec<(PathBuf, Rights)>,
    pub files: CeilingFiles,
}

impl<'a> ResolvedCeiling<'a> {
    pub fn resolve(tree: &FileTree, ceiling: &'a Ceiling, workload: Workload) -> Self {
        let (mut as_written, mut resolved) = (FileAccess::default(), FileAccess::default());
        let sealed = sealed_directories(tree, workload);
        for directory in &sealed {
            resolved.stop_inheritance(directory);
        }
        let (mut granted, mut symlinked) = (Vec::new(), Vec::new());
        for rule in &ceiling.policy.allow.fs {
            if let Some(path) = standard_stream(tree, rule) {
                as_written.allow(path, FileKind::Fifo, rule.rights());
                resolved.allow(path, FileKind::Fifo, rule.rights());
                continue;
            }
            // A rule that cannot be resolved in this container grants nothing here.
            for (written, found) in targets(tree, rule, "", &sealed).unwrap_or_default() {
                as_written.allow(&written, found.kind, rule.rights());
                resolved.allow(&found.path, found.kind, rule.rights());
                if written != found.path {
                    symlinked.push((found.path.clone().into(), written.into()));
                }
                granted.push((found.path, rule.rights() & found.kind.rights()));
            }
        }
        // The task's policy already includes these deny rules. They are added here only to detect
        // an allow rule that they would override.
        for rule in &ceiling.policy.deny.fs {
            for (_, found) in targets(tree, rule, "", &[]).unwrap_or_default() {
                resolved.deny(&found.path, rule.rights(), String::new());
            }
        }
        Self { ceiling, granted, files: CeilingFiles { as_written, resolved, symlinked } }
    }

    /// Fails if any grant exceeds the ceiling.
    pub fn check(&self, grants: &Grants) -> Result<()> {
        for grant in grants.list.iter().chain(&grants.streams) {
            let excess = grant.rights - self.files.max_rights(&grant.written, &grant.path);
            if !excess.is_empty() {
                let (cause, remedy) = self.ceiling.cause_and_remedy();
                let cause = format!("{cause}, which does not give `{excess}` there");
                return Err(Error::refused(&grant.item, cause, remedy));
            }
        }
        Ok(())
    }
}

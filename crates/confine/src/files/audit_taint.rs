//! Resolves the `audit` and `taint` rules, which match files but grant and deny nothing.

use std::path::PathBuf;

use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{AuditContext, FileAccess, FileKind, Plan, Policy, Rights, When, Workload};

use super::entrypoint::Program;
use super::grants::{Grants, standard_stream, targets};
use super::secrets;
use super::tree::FileTree;
use crate::{Error, Result};

/// The files that a list of rules matches.
#[derive(Debug, Default)]
pub(super) struct MatchedFiles {
    pub access: FileAccess,
    pub paths: Vec<PathBuf>,
    /// A warning for each optional rule that matches nothing.
    pub warnings: Vec<String>,
}

impl MatchedFiles {
    pub fn resolve(tree: &FileTree, key: &str, rules: &[FileRule]) -> Result<Self> {
        let mut matched = Self::default();
        for rule in rules {
            let text = format!("{key}={rule}");
            let targets = targets(tree, rule, &format!("`{text}`"), &[])?;
            matched.warnings.extend(targets.is_empty().then(|| {
                format!(
                    "`{text}` matches nothing, and will not match a file that is created later; name its directory"
                )
            }));
            let mut rights = rule.rights();
            // The right to write includes appending, so a rule for appending matches writes too.
            rights.set(Rights::WRITE, rights.intersects(Rights::WRITE | Rights::APPEND));
            // The gate knows a standard stream by its path in `/dev`, wherever that symlink leads.
            if let Some(path) = standard_stream(tree, rule) {
                matched.access.allow_when(path, FileKind::Dir, rights, When::Always, &text);
            }
            for (_, found) in targets {
                // The rule also applies at every other mount of the same files, which would
                // otherwise bypass it.
                let aliases = tree.mounts.paths_into(&tree.mounts.locate(&found.path)?);
                for path in aliases
                    .into_iter()
                    .filter(|alias| !alias.starts_with(&found.path))
                    .chain([found.path.clone()])
                {
                    // The path is added as a directory, so that `*` on a file also matches its
                    // removal.
                    matched.access.allow_when(&path, FileKind::Dir, rights, When::Always, &text);
                    matched.paths.push(path);
                }
            }
        }
        Ok(matched)
    }
}

/// Resolves the `taint` rules of `plan`.
///
/// A native task with startup rules needs a taint rule that ends them. Whether a Wasm guest needs
/// one depends on its exports, so that is not checked here.
pub(super) fn resolve_taint(
    tree: &FileTree,
    plan: &Plan,
    grants: &mut Grants,
) -> Result<MatchedFiles> {
    let Policy { startup, taint, .. } = plan.policy().requested();
    let mut matched = MatchedFiles::resolve(tree, "taint.fs", &taint.fs)?;
    let startup_never_ends =
        !startup.is_empty() && taint.net.is_empty() && matched.paths.is_empty();
    if startup_never_ends && plan.workload() == Workload::Native {
        let cause = "nothing would ever end them";
        return Err(Error::refused(
            "the `startup` rules",
            cause,
            "add a `taint` rule that matches",
        ));
    }
    matched.warnings.drain(..).for_each(|warning| grants.warn(warning));
    Ok(matched)
}

/// Resolves the `audit` rules and collects what the audit log needs to know about the container.
///
/// `taint` is the result of [`resolve_taint`]. In audit mode, `recorded_only` is the access that
/// `policy` would grant if it were enforced.
pub(super) fn resolve_watched(
    tree: &FileTree,
    policy: &Policy,
    taint: &MatchedFiles,
    recorded_only: Option<FileAccess>,
    program: Option<&Program>,
    grants: &mut Grants,
) -> Result<AuditContext> {
    let audit = MatchedFiles::resolve(tree, "audit.fs", &policy.audit.fs)?;
    audit.warnings.into_iter().for_each(|warning| grants.warn(warning));
    let moved = tree.volumes.iter().filter(|volume| volume.path != volume.destination);
    Ok(AuditContext {
        audit: audit.access,
        taint: taint.access.clone(),
        trial: recorded_only,
        moved: moved
            .map(|volume| (volume.path.clone().into(), volume.destination.clone().into()))
            .collect(),
        secrets: secrets::find(tree)
            .iter()
            .map(|secret| secret.name.to_string_lossy().into())
            .collect(),
        programs: program
            .iter()
            .flat_map(|program| program.files())
            .map(|file| file.to_string_lossy().into())
            .collect(),
        ..AuditContext::default()
    })
}

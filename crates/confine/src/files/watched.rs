//! Resolves the rules that only match: `audit` and `taint`.

use std::path::PathBuf;

use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{FileAccess, FileKind, Plan, Policy, Rights, Watched, When, Workload};

use super::entrypoint::Program;
use super::grants::{Grants, targets};
use super::tree::Tree;
use crate::{Error, Result};

/// The files that some rules match.
#[derive(Debug, Default)]
pub(super) struct Listed {
    pub access: FileAccess,
    pub paths: Vec<PathBuf>,
    /// One for each optional rule that matches nothing.
    pub warnings: Vec<String>,
}

impl Listed {
    pub fn resolve(tree: &Tree, key: &str, rules: &[FileRule]) -> Result<Self> {
        let mut listed = Self::default();
        for rule in rules {
            let text = format!("{key}={rule}");
            let targets = targets(tree, rule, &format!("`{text}`"), &[])?;
            listed.warnings.extend(targets.is_empty().then(|| {
                format!(
                    "`{text}` matches nothing, nor will it a file that comes later; name its folder"
                )
            }));
            let mut rights = rule.rights();
            // Whoever may write anywhere may write at the end.
            rights.set(Rights::WRITE, rights.intersects(Rights::WRITE | Rights::APPEND));
            for (_, found) in targets {
                // So that no other mount of the same files is a way round.
                let aliases = tree.mounts.paths_into(&tree.mounts.locate(&found.path)?);
                for path in aliases
                    .into_iter()
                    .filter(|own| !own.starts_with(&found.path))
                    .chain([found.path.clone()])
                {
                    // As for a folder, so that `*` on a file matches its removal too.
                    listed.access.allow_when(&path, FileKind::Dir, rights, When::Always, &text);
                    listed.paths.push(path);
                }
            }
        }
        Ok(listed)
    }
}

/// What the `taint` rules of `plan` match. Whether a Wasm guest needs any depends on its exports.
pub(super) fn taint(tree: &Tree, plan: &Plan, grants: &mut Grants) -> Result<Listed> {
    let Policy { startup, taint, .. } = plan.policy().stated();
    let mut listed = Listed::resolve(tree, "taint.fs", &taint.fs)?;
    let is_endless = !startup.is_empty() && taint.net.is_empty() && listed.paths.is_empty();
    if is_endless && plan.workload() == Workload::Native {
        let cause = "nothing would ever end them";
        return Err(Error::refused(
            "the `startup` rules",
            cause,
            "add a `taint` rule that matches",
        ));
    }
    listed.warnings.drain(..).for_each(|warning| grants.warn(warning));
    Ok(listed)
}

/// `taint` is what the taint rules of `policy` match, and `trial` its rights if they are not enforced.
pub(super) fn of(
    tree: &Tree,
    policy: &Policy,
    taint: &Listed,
    trial: Option<FileAccess>,
    program: Option<&Program>,
    grants: &mut Grants,
) -> Result<Watched> {
    let audit = Listed::resolve(tree, "audit.fs", &policy.audit.fs)?;
    audit.warnings.into_iter().for_each(|warning| grants.warn(warning));
    let moved = tree.volumes.iter().filter(|volume| volume.path != volume.destination);
    let secrets = tree.volumes.iter().filter(|volume| volume.secret);
    Ok(Watched {
        audit: audit.access,
        taint: taint.access.clone(),
        trial,
        moved: moved.map(|own| (own.path.clone().into(), own.destination.clone().into())).collect(),
        secrets: secrets.map(|own| own.destination.to_string_lossy().into()).collect(),
        programs: program
            .iter()
            .flat_map(|own| own.files())
            .map(|own| own.to_string_lossy().into())
            .collect(),
    })
}

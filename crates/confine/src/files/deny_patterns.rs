//! Turns deny rules into patterns for files that are created after the task has started.
//!
//! No mount can cover a file that does not exist yet, so only the gate enforces these patterns.

use std::io;
use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{DenyPattern, FileKind, Policy, Workload};

use super::glob;
use super::grants::{Grant, Grants, targets};
use super::tree::{FileTree, is_missing};
use crate::{Error, Result};

/// The patterns with which the gate enforces the deny rules of `policy` on files created later.
///
/// The gate does not check a native program, so such a task gets a warning for each of these rules
/// instead. A deny rule that overlaps no grant needs neither a pattern nor a warning.
pub(super) fn resolve(
    tree: &FileTree,
    policy: &Policy,
    workload: Workload,
    grants: &mut Grants,
) -> Result<Vec<DenyPattern>> {
    let mut all = Vec::new();
    for rule in policy.deny.fs.iter().filter(|rule| rule.may_match_later()) {
        let item = format!("`fs-deny={rule}`");
        let mut patterns = patterns(tree, rule, &item, &grants.sealed)
            .map_err(|error| Error::refused(&item, error.to_string(), "name another path"))?;
        for volume in &tree.volumes {
            let reaching = patterns.iter().filter(|pattern| pattern.reaches_into(&volume.path));
            // A key that the kubelet adds is a symlink into a new directory such as `..2026_01_02`.
            let in_data_directories: Vec<_> = reaching
                .flat_map(|pattern| pattern.rebased_to_subdirectories(&volume.path, "..*"))
                .collect();
            if !in_data_directories.is_empty() && volume.is_updated_by_kubelet()? {
                patterns.extend(in_data_directories);
            }
        }
        patterns.retain(|pattern| grants.list.iter().any(|grant| reaches(grant, pattern)));
        if workload == Workload::Native && !patterns.is_empty() {
            grants.warn(native_warning(&item));
        } else {
            all.extend(patterns);
        }
    }
    Ok(all)
}

/// Makes the gate enforce all deny rules of `policy`, for a Wasm guest whose files have no mounts.
///
/// Each existing file gets a pattern too, which does what its mount would do: it keeps the file and
/// the directories above it from being moved, linked or removed.
pub(super) fn enforce_in_gate(tree: &FileTree, policy: &Policy, grants: &mut Grants) -> Result<()> {
    let mut patterns = resolve(tree, policy, Workload::Wasm, grants)?;
    for rule in &policy.deny.fs {
        let item = format!("`fs-deny={rule}`");
        grants.deny_standard_stream(tree, rule, &item);
        for (_, found) in targets(tree, rule, &item, &[])? {
            let aliases = tree.mounts.paths_into(&tree.mounts.locate(&found.path)?);
            for path in aliases.iter().chain([&found.path]) {
                patterns.push(DenyPattern::new(path, &[], rule.rights(), &item));
            }
        }
        grants.warn(format!(
            "outside a container only the gate enforces {item}, and the kernel does not"
        ));
    }
    patterns.dedup();
    grants.access.deny_matching(patterns);
    Ok(())
}

/// The warning that the rule `item` is not fully enforced on a native program.
pub(super) fn native_warning(item: &str) -> String {
    format!(
        "{item} is not enforced on a native program for a file that appears after the task has \
         started; create the file first, or deny its directory"
    )
}

fn reaches(grant: &Grant, pattern: &DenyPattern) -> bool {
    grant.rights.intersects(pattern.rights())
        && pattern.reaches_into(&grant.path)
        // An implicit grant on a directory of devices or queues has the kind of those files.
        && (grant.kind == FileKind::Dir || grant.path.is_dir())
}

/// Converts `rule` into patterns that match resolved paths, at every mount of the same directories.
fn patterns(
    tree: &FileTree,
    rule: &FileRule,
    item: &str,
    sealed: &[PathBuf],
) -> io::Result<Vec<DenyPattern>> {
    if matches!(rule.path, RulePath::Literal(_)) {
        match tree.resolve(&rule.path.absolute(&tree.layout.cwd)) {
            Err(error) if is_missing(&error) => {}
            found => return found.map(|_| Vec::new()),
        }
    }
    let segments = rule.path.segments(&tree.layout.cwd);
    let pattern =
        |base: &Path, index: usize| DenyPattern::new(base, &segments[index..], rule.rights(), item);
    let mut patterns = vec![pattern(Path::new("/"), 0)];
    let sealed: Vec<_> = sealed.iter().map(|path| &**path).collect();
    glob::walk(tree, &segments, &sealed, |written, index| {
        let (Some(parent), Some(name)) = (written.parent(), written.file_name()) else {
            return Ok(());
        };
        let path = tree.resolve_allowing_missing(written)?;
        // If the last component is a symlink, the rest of the rule applies to its target.
        if path != written && path != tree.resolve_allowing_missing(parent)?.join(name) {
            patterns.push(pattern(&path, index));
        }
        Ok(())
    })?;

    let mut aliased = Vec::new();
    for mount in tree.mounts.iter() {
        for alias in tree.mounts.paths_of(&mount.root).iter().filter(|path| **path != mount.point) {
            for (from, to) in [(alias, &mount.point), (&mount.point, alias)] {
                let reaching = patterns.iter().filter(|pattern| pattern.reaches_into(from));
                aliased.extend(reaching.flat_map(|pattern| pattern.rebased(from, to)));
            }
        }
    }
    for pattern in aliased {
        if !patterns.contains(&pattern) {
            patterns.push(pattern);
        }
    }
    Ok(patterns)
}

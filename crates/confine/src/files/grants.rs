//! Resolves `fs-allow` and `fs-deny` rules to the files that they apply to.

use std::path::{Path, PathBuf};

use wasmlsm_policy::path::{self, STANDARD_STREAMS};
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{FileAccess, FileKind, Policy, Preopen, Rights, When, Workload};

use super::glob;
use super::secrets::Exposures;
use super::tree::{FileTree, MountedVolume, ResolvedPath, is_missing};
use crate::error::display_path;
use crate::{Error, Result};

const MAX_WARNINGS: usize = 100;

/// The rights that one rule grants on one file or directory.
#[derive(Debug)]
pub(super) struct Grant {
    /// The rule in backticks, as messages show it, or the path if the grant is implicit.
    pub item: String,
    /// The path as the rule spells it, made absolute.
    pub written: PathBuf,
    /// The path with all symlinks resolved.
    pub path: PathBuf,
    pub kind: FileKind,
    pub rights: Rights,
    pub when: When,
}

/// The resolved file rules of one task.
#[derive(Debug, Default)]
pub(super) struct Grants {
    pub list: Vec<Grant>,
    /// The grants on the task's own stdin, stdout and stderr. They name no file that a mount or a
    /// Landlock rule could apply to, so they are not in `list`.
    pub streams: Vec<Grant>,
    pub access: FileAccess,
    /// The paths at which exceptions start.
    pub exceptions: Vec<PathBuf>,
    /// The directories that become mount points so that they cannot be renamed.
    pub unrenamable: Vec<PathBuf>,
    /// The mount points of procfs and sysfs, if a rule for a parent directory must not apply inside
    /// them.
    pub sealed: Vec<PathBuf>,
    /// The symlinks that were followed to resolve the rules, each with its target.
    pub symlinks: Vec<(PathBuf, PathBuf)>,
    pub warnings: Vec<String>,
}

impl Grants {
    /// Resolves the file rules of `policy`. `max_rights` limits what a rule grants, given its
    /// written path and its resolved path.
    pub fn resolve(
        tree: &FileTree,
        policy: &Policy,
        workload: Workload,
        max_rights: impl Fn(&Path, &Path) -> Rights,
    ) -> Result<Self> {
        let mut grants = Self::default();
        let sealed = sealed_directories(tree, workload);
        for path in &sealed {
            grants.access.stop_inheritance(path);
            grants.sealed.push(path.into());
        }
        let mut exposures = Exposures::new(tree);
        for (when, rule) in policy.file_grants() {
            let item = format!("`{}={rule}`", policy.file_key(when));
            if let Some(path) = standard_stream(tree, rule) {
                let kind = FileKind::Fifo;
                let rights = rule.rights() & max_rights(path, path) & kind.rights();
                grants.access.allow_when(path, kind, rights, when, item.trim_matches('`'));
                let (written, path) = (path.into(), path.into());
                grants.streams.push(Grant { item, written, path, kind, rights, when });
                continue;
            }
            for (written, found) in targets(tree, rule, &item, &sealed)? {
                let rights = rule.rights() & max_rights(&written, &found.path);
                exposures.add(rule, &item, &found.path, rights);
                grants.allow(tree, &item, written, found, (rights, when))?;
            }
        }
        for rule in &policy.deny.fs {
            let item = format!("`fs-deny={rule}`");
            grants.deny_standard_stream(tree, rule, &item);
            for (_, found) in targets(tree, rule, &item, &[])? {
                grants.deny(tree, policy, &item, &found, rule.rights())?;
            }
        }
        exposures.warnings(&grants.access).into_iter().for_each(|warning| grants.warn(warning));
        Ok(grants)
    }

    /// If the deny `rule` names a standard stream, denies the path by which the gate knows it.
    pub fn deny_standard_stream(&mut self, tree: &FileTree, rule: &FileRule, item: &str) {
        if let Some(path) = standard_stream(tree, rule) {
            self.access.deny(path, rule.rights(), item.into());
        }
    }

    fn allow(
        &mut self,
        tree: &FileTree,
        item: &str,
        written: PathBuf,
        found: ResolvedPath,
        (rights, when): (Rights, When),
    ) -> Result<()> {
        let ResolvedPath { path, kind, symlinks, .. } = found;
        let volume = tree.volume_containing(&path);
        if let Some(volume) = volume
            && volume.path != path
            && volume.is_updated_by_kubelet()?
        {
            self.warn(format!(
                "{item} stops working when its volume is updated; write the rule for {} instead",
                display_path(&volume.destination)
            ));
        }
        self.symlinks.extend(symlinks);
        self.add(Grant { item: item.into(), written, path, kind, rights, when });
        Ok(())
    }

    pub fn add(&mut self, mut grant: Grant) {
        grant.rights &= grant.kind.rights();
        // An implicit grant has a path as its item, and so gets an empty rule text.
        let rule = grant
            .item
            .strip_prefix('`')
            .and_then(|rest| rest.strip_suffix('`'))
            .unwrap_or_default();
        self.access.allow_when(&grant.path, grant.kind, grant.rights, grant.when, rule);
        self.list.push(grant);
    }

    fn deny(
        &mut self,
        tree: &FileTree,
        policy: &Policy,
        item: &str,
        found: &ResolvedPath,
        rights: Rights,
    ) -> Result<()> {
        let volume = tree.volume_containing(&found.path);
        if let Some(volume) = volume
            && volume.path != found.path
            && volume.is_updated_by_kubelet()?
        {
            return Err(Error::refused(
                item,
                "it would stop applying when its ConfigMap or Secret volume is updated",
                "list the keys that the task may have under the volume's `items:`",
            ));
        }
        if found.kind == FileKind::Socket && !rights.is_all() {
            return Err(Error::refused(
                item,
                "any right on a socket allows connecting to it",
                "deny `*`",
            ));
        }
        self.warn_if_movable(tree, item, &found.path);
        let ignores_mounts =
            matches!(found.kind, FileKind::Char | FileKind::Block | FileKind::Fifo);
        if ignores_mounts && rights == Rights::CHANGE && !policy.needs_file_hooks() {
            let cause = "a read-only mount does not stop writes to a device or a FIFO";
            return Err(Error::refused(item, cause, "deny `*`, or `W`, which needs the BPF LSM"));
        }
        // The deny also covers the volumes beneath a directory, which may be mounted elsewhere too.
        let beneath = tree.mounts.iter().filter(|mount| mount.point.starts_with(&found.path));
        let locations =
            beneath.map(|mount| mount.root.clone()).chain([tree.mounts.locate(&found.path)?]);
        let mut paths: Vec<_> =
            locations.flat_map(|location| tree.mounts.paths_into(&location)).collect();
        // The runtime masks files by mounting `/dev/null` over them. Denying their directory must
        // not deny `/dev/null` itself.
        paths.retain(|path| {
            !path.starts_with(&found.path) && (path != "/dev/null" || found.kind != FileKind::Dir)
        });
        for path in paths.iter().chain([&found.path]) {
            self.add_exception(path, rights, item);
        }
        Ok(())
    }

    /// Warns if the task can rename a parent of `path`. The exception follows the renamed directory
    /// while the task runs, but the next start resolves the old path again.
    fn warn_if_movable(&mut self, tree: &FileTree, item: &str, path: &Path) {
        let is_movable = |directory: &&Path| {
            let parent = directory
                .parent()
                .filter(|_| tree.mounts.iter().all(|mount| mount.point != *directory));
            parent.is_some_and(|parent| {
                self.access.allowed(parent).contains(Rights::REMOVE_DIR | Rights::MAKE_DIR)
            })
        };
        let on_volume = |directory: &&Path| tree.volume_containing(directory).is_some();
        if let Some(directory) =
            path.ancestors().skip(1).filter(on_volume).filter(is_movable).last()
        {
            self.warn(format!(
                "{item} is not enforced at a later start if the task renames {}; deny that whole directory, or leave `DDir` out",
                display_path(directory)
            ));
        }
    }

    /// Denies `rights` at and beneath `path`. `reason` is what a denial message names as the cause.
    pub fn add_exception(&mut self, path: &Path, rights: Rights, reason: &str) {
        self.access.deny(path, rights, reason.into());
        self.exceptions.push(path.into());
    }

    /// Adds a warning, unless it is a duplicate or there are already too many.
    pub fn warn(&mut self, warning: String) {
        match self.warnings.len() {
            _ if self.warnings.contains(&warning) => {}
            ..MAX_WARNINGS => self.warnings.push(warning),
            MAX_WARNINGS => {
                self.warnings.push("further warnings about the file rules are left out".into())
            }
            _ => {}
        }
    }

    /// The preopens of a Wasm guest: `/`, and then each directory volume in which a rule grants
    /// something.
    pub fn preopens(&self, tree: &FileTree) -> Vec<Preopen> {
        let is_reached = |volume: &&MountedVolume| {
            let inside = |grant: &Grant| {
                tree.volume_containing(&grant.path)
                    .is_some_and(|containing| std::ptr::eq(containing, *volume))
            };
            volume.path.parent().is_some()
                && volume.kind == FileKind::Dir
                && !self.access.denied(&volume.path).is_all()
                && (!self.access.granted(&volume.path).is_empty() || self.list.iter().any(inside))
        };
        let volumes = tree.volumes.iter().filter(is_reached);
        let volumes = volumes.map(|volume| Preopen::new(&volume.destination, &volume.path));
        [Preopen::new(Path::new("/"), Path::new("/"))].into_iter().chain(volumes).collect()
    }
}

/// The directories in which a rule for a parent directory does not apply: procfs and sysfs for a
/// Wasm guest, and none for a native program.
pub(super) fn sealed_directories(tree: &FileTree, workload: Workload) -> Vec<&Path> {
    if workload == Workload::Wasm { tree.kernel_mounts() } else { Vec::new() }
}

/// If `rule` names one of the task's own streams, returns that stream's symlink in `/dev`. A volume
/// that is mounted over the symlink is an ordinary file.
pub(super) fn standard_stream(tree: &FileTree, rule: &FileRule) -> Option<&'static Path> {
    let index = path::standard_stream(&rule.path.absolute(&tree.layout.cwd))?;
    Some(Path::new(STANDARD_STREAMS[index])).filter(|path| path.is_symlink())
}

/// Finds the files that `rule` applies to, each with its written path. Wildcards do not match the
/// directories in `sealed`.
pub(super) fn targets(
    tree: &FileTree,
    rule: &FileRule,
    item: &str,
    sealed: &[&Path],
) -> Result<Vec<(PathBuf, ResolvedPath)>> {
    let to_error =
        |error: std::io::Error| Error::refused(item, error.to_string(), "name another path");
    let paths =
        glob::expand(tree, &rule.path.segments(&tree.layout.cwd), sealed).map_err(to_error)?;
    let mut targets = Vec::new();
    for written in paths {
        let found = match tree.resolve(&written) {
            Err(error) if is_missing(&error) => continue,
            found => found.map_err(to_error)?,
        };
        check_not_redirected(tree, item, &written, &found.path)?;
        if let Some(flag) = rule.directory_only_flag().filter(|_| found.kind != FileKind::Dir) {
            let cause = format!(
                "`{flag}` is a right on directories, and {} is not one",
                display_path(&written)
            );
            return Err(Error::refused(
                item,
                cause,
                "give it to the directory, or use a group such as `rw`",
            ));
        }
        targets.push((written, found));
    }
    if targets.is_empty() && !rule.optional {
        let (place, remedy) = match tree.is_container {
            true => ("in the container", "mount it, correct the path"),
            false => ("on this machine", "give this machine's path and not the guest's"),
        };
        let cause = match rule.path {
            RulePath::Glob(_) => format!("nothing {place} matches it"),
            RulePath::Literal(_) => {
                format!(
                    "{} does not exist {place}",
                    display_path(&rule.path.absolute(&tree.layout.cwd))
                )
            }
        };
        let remedy = format!("{remedy}, or make the rule optional: `?{rule}`");
        return Err(Error::refused(item, cause, remedy));
    }
    Ok(targets)
}

/// Fails if a symlink redirects `written` to a `path` in a different volume than the written path
/// is in. The image counts as a volume here.
pub(super) fn check_not_redirected(
    tree: &FileTree,
    item: &str,
    written: &Path,
    path: &Path,
) -> Result<()> {
    let expected = tree.volume_by_destination(written).map(|volume| &volume.destination);
    let actual = tree.volume_containing(path);
    if expected == actual.map(|volume| &volume.destination) {
        return Ok(());
    }
    let place = actual.map_or("the image".into(), |volume| {
        format!("the volume {}", display_path(&volume.destination))
    });
    Err(Error::refused(
        item,
        format!("a symlink leads {} into another mount, {place}", display_path(written)),
        "if that is meant, write the path as it is in that mount",
    ))
}

//! Resolves each file rule to the files that it is about.

use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{FileAccess, FileKind, Policy, Preopen, Rights, When, Workload};

use super::glob;
use super::tree::{Found, Placed, Tree, is_missing};
use crate::error::show;
use crate::{Error, Result};

const MOST_WARNINGS: usize = 100;

/// Rights on one file or folder.
#[derive(Debug)]
pub(super) struct Grant {
    /// The rule, as messages show it.
    pub item: String,
    /// The path as the rule has it, made absolute.
    pub written: PathBuf,
    /// The path with no link in it.
    pub path: PathBuf,
    pub kind: FileKind,
    pub rights: Rights,
    pub when: When,
}

/// The rules of one task, resolved.
#[derive(Debug, Default)]
pub(super) struct Grants {
    pub list: Vec<Grant>,
    pub access: FileAccess,
    /// The paths at which exceptions start.
    pub exceptions: Vec<PathBuf>,
    /// The folders that must not be renamed.
    pub pinned: Vec<PathBuf>,
    /// The kernel's file systems, if rules from outside must not reach into them.
    pub sealed: Vec<PathBuf>,
    /// The links that rules went through, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
    pub warnings: Vec<String>,
}

impl Grants {
    /// `most` says what a rule may give at most, by its path as written and by where that leads.
    pub fn resolve(
        tree: &Tree,
        policy: &Policy,
        workload: Workload,
        most: impl Fn(&Path, &Path) -> Rights,
    ) -> Result<Self> {
        let mut grants = Self::default();
        let sealed = sealed(tree, workload);
        for path in &sealed {
            grants.access.seal(path);
            grants.sealed.push(path.into());
        }
        for (when, rule) in policy.file_grants() {
            let item = format!("`{}={rule}`", policy.file_key(when));
            for (written, found) in targets(tree, rule, &item, &sealed)? {
                let rights = rule.rights() & most(&written, &found.path);
                grants.allow(tree, &item, written, found, (rights, when))?;
            }
        }
        for rule in &policy.deny.fs {
            let item = format!("`fs-deny={rule}`");
            for (_, found) in targets(tree, rule, &item, &[])? {
                grants.deny(tree, policy, &item, &found, rule.rights())?;
            }
        }
        Ok(grants)
    }

    fn allow(
        &mut self,
        tree: &Tree,
        item: &str,
        written: PathBuf,
        found: Found,
        (rights, when): (Rights, When),
    ) -> Result<()> {
        let Found { path, kind, links, .. } = found;
        let volume = tree.volume_holding(&path);
        if let Some(volume) = volume
            && volume.path != path
            && volume.is_swapped()?
        {
            self.warn(format!(
                "{item} stops working when its volume is updated; write the rule for {} instead",
                show(&volume.destination)
            ));
        }
        let taken_in =
            |own: &&Placed| own.secret && own.path != path && own.path.starts_with(&path);
        for volume in tree.volumes.iter().filter(taken_in).filter(|_| rights.contains(Rights::READ))
        {
            let secret = RulePath::of(&volume.destination);
            self.warn(format!(
                "{item} takes in the secret volume {secret}; `fs-deny={secret}:*` leaves it out"
            ));
        }
        self.links.extend(links);
        self.add(Grant { item: item.into(), written, path, kind, rights, when });
        Ok(())
    }

    pub fn add(&mut self, mut grant: Grant) {
        grant.rights &= grant.kind.rights();
        // What has no rule has a path for its item.
        let rule =
            grant.item.strip_prefix('`').and_then(|own| own.strip_suffix('`')).unwrap_or_default();
        self.access.allow_when(&grant.path, grant.kind, grant.rights, grant.when, rule);
        self.list.push(grant);
    }

    fn deny(
        &mut self,
        tree: &Tree,
        policy: &Policy,
        item: &str,
        found: &Found,
        rights: Rights,
    ) -> Result<()> {
        let volume = tree.volume_holding(&found.path);
        if let Some(volume) = volume
            && volume.path != found.path
            && volume.is_swapped()?
        {
            return Err(Error::refused(
                item,
                "it would lapse when its ConfigMap or Secret volume is updated",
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
        // The volumes beneath a folder are part of it, and may be mounted elsewhere too.
        let beneath = tree.mounts.iter().filter(|mount| mount.point.starts_with(&found.path));
        let locations =
            beneath.map(|mount| mount.root.clone()).chain([tree.mounts.locate(&found.path)?]);
        let mut paths: Vec<_> = locations.flat_map(|own| tree.mounts.paths_into(&own)).collect();
        // The runtime masks files with `/dev/null`, which is not to be denied along with them.
        paths.retain(|path| {
            !path.starts_with(&found.path) && (path != "/dev/null" || found.kind != FileKind::Dir)
        });
        for path in paths.iter().chain([&found.path]) {
            self.except(path, rights, item);
        }
        Ok(())
    }

    /// An exception follows a renamed folder, but the next start knows only the path.
    fn warn_if_movable(&mut self, tree: &Tree, item: &str, path: &Path) {
        let is_movable = |folder: &&Path| {
            let above =
                folder.parent().filter(|_| tree.mounts.iter().all(|mount| mount.point != *folder));
            above.is_some_and(|above| {
                self.access.allowed(above).contains(Rights::REMOVE_DIR | Rights::MAKE_DIR)
            })
        };
        let on_volume = |folder: &&Path| tree.volume_holding(folder).is_some();
        if let Some(folder) = path.ancestors().skip(1).filter(on_volume).filter(is_movable).last() {
            self.warn(format!(
                "{item} does not hold at a later start if the task renames {}; deny that whole folder, or leave `DDir` out",
                show(folder)
            ));
        }
    }

    pub fn except(&mut self, path: &Path, rights: Rights, why: &str) {
        self.access.deny(path, rights, why.into());
        self.exceptions.push(path.into());
    }

    pub fn warn(&mut self, warning: String) {
        match self.warnings.len() {
            _ if self.warnings.contains(&warning) => {}
            ..MOST_WARNINGS => self.warnings.push(warning),
            MOST_WARNINGS => {
                self.warnings.push("further warnings about the file rules are left out".into())
            }
            _ => {}
        }
    }

    /// `/`, then each folder volume that a rule reaches.
    pub fn preopens(&self, tree: &Tree) -> Vec<Preopen> {
        let is_reached = |volume: &&Placed| {
            let inside = |grant: &Grant| {
                tree.volume_holding(&grant.path).is_some_and(|own| std::ptr::eq(own, *volume))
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

/// The folders that rules from outside do not reach into.
pub(super) fn sealed(tree: &Tree, workload: Workload) -> Vec<&Path> {
    if workload == Workload::Wasm { tree.kernel_mounts() } else { Vec::new() }
}

/// What `rule` is about: each path as written, and where it leads.
pub(super) fn targets(
    tree: &Tree,
    rule: &FileRule,
    item: &str,
    closed: &[&Path],
) -> Result<Vec<(PathBuf, Found)>> {
    let failed =
        |error: std::io::Error| Error::refused(item, error.to_string(), "name another path");
    let paths =
        glob::expand(tree, &rule.path.segments(&tree.layout.cwd), closed).map_err(failed)?;
    let mut targets = Vec::new();
    for written in paths {
        let found = match tree.resolve(&written) {
            Err(error) if is_missing(&error) => continue,
            found => found.map_err(failed)?,
        };
        check_not_steered(tree, item, &written, &found.path)?;
        if let Some(flag) = rule.folder_only_flag().filter(|_| found.kind != FileKind::Dir) {
            let cause =
                format!("`{flag}` is a right on folders, and {} is not one", show(&written));
            return Err(Error::refused(
                item,
                cause,
                "give it to the folder, or use a group such as `rw`",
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
                format!("{} does not exist {place}", show(&rule.path.absolute(&tree.layout.cwd)))
            }
        };
        let remedy = format!("{remedy}, or make the rule optional: `?{rule}`");
        return Err(Error::refused(item, cause, remedy));
    }
    Ok(targets)
}

/// Refuses a path that ends up in another volume than its text names.
pub(super) fn check_not_steered(
    tree: &Tree,
    item: &str,
    written: &Path,
    path: &Path,
) -> Result<()> {
    let named = tree.volume_named(written).map(|volume| &volume.destination);
    let holding = tree.volume_holding(path);
    if named == holding.map(|volume| &volume.destination) {
        return Ok(());
    }
    let place =
        holding.map_or("the image".into(), |own| format!("the volume {}", show(&own.destination)));
    Err(Error::refused(
        item,
        format!("a symbolic link leads {} into another mount, {place}", show(written)),
        "if that is meant, write the path as it is in that mount",
    ))
}

//! Suggests the file rules that an operation needs.

use std::path::{Path, PathBuf};

use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{AuditContext, FileAccess, FileKind, FileOp, Rights, RuleDestination, Rules};

use super::history::FileHistory;
use super::{Advice, Suggestion, devices, lasting_path, rule_list};

const READ_ONLY: &str = "it is mounted read-only";
const OTHER_MOUNT: &str = "the two paths are on different mounts, so the file has to be copied";
const CODE_CACHE: &str = "the rule would reach the node's code cache";
const WHOLE_TREE: &str = "a rule for / covers every file";

/// Rights by resolved path.
type Grants<'a> = Vec<(&'a Path, Rights)>;

/// One file operation of a task, for which rules are to be found.
pub(crate) struct FileRequest<'a> {
    pub evaluator: &'a Evaluator,
    pub history: &'a FileHistory,
    pub operation: FileOp<'a>,
}

impl<'a> FileRequest<'a> {
    fn files(&self) -> &'a FileAccess {
        self.evaluator.requested_rules().files()
    }

    fn watched(&self) -> &'a AuditContext {
        self.evaluator.watched()
    }

    /// The annotation that would allow the operation if the policy had no other rule.
    pub fn needs(&self) -> Option<String> {
        // A FIFO can be written to on a read-only mount, and a `Use` does not say whether it is one.
        if self.check_mounts().is_err() && !matches!(self.operation, FileOp::Use { .. }) {
            return None;
        }
        let required = self.operation.required_rights();
        let beyond_implicit = |(path, rights)| (path, rights - self.files().implicit(path));
        let required = Vec::from_iter(required.map(beyond_implicit));
        let (grants, _) = self.lasting(&required);
        let next_time = self.history.needed_next_time(self.operation);
        let (complete, _) = self.lasting(&[required, Vec::from_iter(next_time)].concat());
        let rules = self.written([complete, grants], false);
        if let Some(device) = self.device_rule(rules.is_err()) {
            return Some(device.annotation);
        }
        rules.ok().filter(|rules| !rules.is_empty()).map(|rules| self.annotation(&rules, false))
    }

    /// The advice for a policy that lacks the rights in `missing`.
    pub fn advice(&self, missing: &[(&'a Path, Rights)]) -> Advice {
        let hints = &self.watched().hints;
        self.check_mounts()?;
        if let FileOp::Use { path, rights } = self.operation
            && let Some(rule) = devices::denying_rule(hints, path, rights)
        {
            return Err(format!("`dev-deny={rule}` forbids it"));
        }
        let (mut grants, reason) = self.lasting(missing);
        let (mut complete, _) = self.lasting(&[missing, &self.needed_next()].concat());
        self.complete_move(&mut grants);
        self.complete_move(&mut complete);
        let candidates = [complete, grants];
        let rules = self.written(candidates.clone(), hints.destination == RuleDestination::Flag);
        if let Some(device) = self.device_rule(rules.is_err()) {
            return Ok(device);
        }
        let (rules, has_conflict) = self.fitted(rules?);

        let is_whole_tree = rules.iter().any(|(path, _)| path.parent().is_none());
        let notes = [reason, is_whole_tree.then_some(WHOLE_TREE)].into_iter().flatten();
        let notes = notes.chain(has_conflict.then_some(rule_list::CONFLICT));
        let notes = Vec::from_iter(notes.map(String::from));
        let annotation = self.annotation(&rules, true);
        let is_for_document = hints.destination == RuleDestination::Document;
        let on_host = is_for_document.then(|| self.written(candidates, true)).transpose()?;
        let flag = on_host.map(|rules| self.annotation(&rules, true));
        Ok(Suggestion { flag: flag.filter(|flag| *flag != annotation), annotation, notes })
    }

    /// Calls [`rule_list::fit`]. If that widens the rule for the target of a move, the source is
    /// widened likewise, so that the file still gains no right.
    fn fitted(&self, rules: Vec<(PathBuf, Rights)>) -> (Vec<(PathBuf, Rights)>, bool) {
        let fit = |rules: &[_]| rule_list::fit(self.watched(), self.history, rules);
        let (fitted, has_conflict) = fit(&rules);
        let Some((from, to, kind)) = self.moved() else { return (fitted, has_conflict) };
        let [source, target] = [from, to].map(|path| path.parent().unwrap_or(path));
        let for_host = self.watched().hints.destination == RuleDestination::Flag;
        let granted = |rules: &[(PathBuf, Rights)], path: &Path| {
            let written = if for_host { path.into() } else { self.watched().guest_path(path) };
            let above = rules.iter().filter(|(above, _)| written.starts_with(above));
            above.fold(self.files().granted(path), |granted, (_, rights)| granted | *rights)
        };
        let widened = granted(&fitted, target) - granted(&rules, target);
        let gained = (widened - granted(&fitted, from)) & kind.rights();
        if gained.is_empty() || source == target {
            return (fitted, has_conflict);
        }
        let (source, _) = lasting_path::find(self.evaluator, self.history, source, Rights::REFER);
        match self.rules(source, gained.with_implied(), for_host).map(|more| fit(&more)) {
            Ok((more, is_conflicting)) => ([fitted, more].concat(), has_conflict || is_conflicting),
            Err(_) => (rules, true),
        }
    }

    /// Fails if the container's own mounts forbid the operation, whatever the rules are.
    fn check_mounts(&self) -> Result<(), String> {
        let mount_of = |path| self.watched().hints.mount_containing(path);
        let mounts = self.operation.required_rights().map(|(path, rights)| {
            let is_change = rights.intersects(Rights::CHANGE) && !path.starts_with("/dev");
            mount_of(path).map(|(point, is_writable)| (point, is_change && !is_writable))
        });
        match Vec::from_iter(mounts.flatten())[..] {
            [(_, true), ..] | [_, (_, true)] => Err(READ_ONLY.into()),
            [(source, _), (target, _)] if source != target => Err(OTHER_MOUNT.into()),
            _ => Ok(()),
        }
    }

    /// The rights that the same call will lack as soon as it has the ones that were denied.
    fn needed_next(&self) -> Grants<'a> {
        let next = self.operation.required_rights().map(|(path, rights)| match rights {
            // The kernel checks the creation of a file before it checks the open.
            Rights::MAKE_FILE if self.history.is_incomplete() && self.moved().is_none() => {
                (path, Rights::W)
            }
            // The kernel reads a file in order to execute it.
            _ if rights.contains(Rights::EXECUTE) => (path, Rights::READ),
            _ => (path, Rights::empty()),
        });
        let next = next.chain(self.history.needed_next_time(self.operation));
        let is_lacking = |(path, rights): &(&Path, Rights)| {
            !(self.files().granted(path) | self.files().denied(path)).intersects(*rights)
        };
        next.filter(is_lacking).collect()
    }

    /// Moves each of `grants` to a path that a rule can name, and says why if one was moved.
    fn lasting(&self, grants: &[(&'a Path, Rights)]) -> (Grants<'a>, Option<&'static str>) {
        let (mut lasting, mut reason) = (Grants::new(), None);
        for &(path, rights) in grants.iter().filter(|(_, rights)| !rights.is_empty()) {
            // A rule for a symlink would apply to its target.
            let path = match self.operation {
                FileOp::SetTimes { kind: FileKind::Symlink, .. } => path.parent().unwrap_or(path),
                _ => path,
            };
            let (path, why) = lasting_path::find(self.evaluator, self.history, path, rights);
            grant(&mut lasting, path, rights);
            reason = reason.or(why);
        }
        (lasting, reason)
    }

    /// The source, the target and the kind of file of a rename or a hard link.
    fn moved(&self) -> Option<(&'a Path, &'a Path, FileKind)> {
        match self.operation {
            FileOp::Rename { from, to, kind, .. } | FileOp::Link { from, to, kind } => {
                Some((from, to, kind))
            }
            _ => None,
        }
    }

    /// Adds what a move between directories needs besides its own rights. Landlock lets a file move
    /// only within one writable mount, and only if the file gains no right.
    fn complete_move(&self, grants: &mut Grants<'a>) {
        let Some((from, to, kind)) = self.moved() else { return };
        let directories =
            from.parent().zip(to.parent()).filter(|(source, target)| source != target);
        let Some((source, target)) = directories else { return };
        let lasting =
            |path| lasting_path::find(self.evaluator, self.history, path, Rights::REFER).0;
        let added = |grants: &Grants, path: &Path| -> Rights {
            let above = grants.iter().filter(|(above, _)| path.starts_with(above));
            above.map(|(_, rights)| rights.with_implied()).collect()
        };
        let common = source.ancestors().find(|directory| target.starts_with(directory));
        let common = common.unwrap_or(source);
        if self.files().write_root(common).is_none()
            && !added(grants, common).intersects(Rights::CHANGE)
        {
            grant(grants, lasting(common), Rights::REFER);
        }
        let granted = |path| self.files().granted(path) | added(grants, path);
        let gained = (granted(target) - granted(from)) & kind.rights();
        grant(grants, lasting(source), gained);

        let before = grants.clone();
        for (path, rights) in grants.iter_mut() {
            *rights -= path.parent().map_or(Rights::empty(), |parent| added(&before, parent));
        }
        grants.retain(|(_, rights)| !rights.is_empty());
    }

    /// Writes the first of `candidates` that the node accepts as rules, with the host's paths if
    /// `for_host` is set. `W` is preferred to a bare right to write, unless a ceiling forbids it.
    fn written(
        &self,
        [complete, minimal]: [Grants<'a>; 2],
        for_host: bool,
    ) -> Result<Vec<(PathBuf, Rights)>, String> {
        let write = |grants: &Grants, adjust: fn(Rights) -> Rights| {
            let rules =
                grants.iter().map(|(path, rights)| self.rules(path, adjust(*rights), for_host));
            rules.collect::<Result<Vec<_>, _>>().map(|rules| rules.concat())
        };
        write(&complete, Rights::with_implied)
            .or_else(|_| write(&minimal, Rights::with_implied))
            .or_else(|reason| {
                let truncates = |(_, rights): (_, Rights)| rights.contains(Rights::TRUNCATE);
                let without_truncation = |rights: Rights| rights.with_implied() - Rights::TRUNCATE;
                // A move may need that right too, so that the file gains none.
                let is_optional =
                    self.moved().is_none() && !self.operation.required_rights().any(truncates);
                let rules = is_optional.then(|| write(&minimal, without_truncation).ok());
                rules.flatten().ok_or(reason)
            })
    }

    /// The rules that grant `rights` on the resolved `path`, if the node accepts them.
    fn rules(
        &self,
        path: &Path,
        rights: Rights,
        for_host: bool,
    ) -> Result<Vec<(PathBuf, Rights)>, String> {
        let watched = self.watched();
        let hints = &watched.hints;
        let reaches_cache =
            hints.code_caches.iter().any(|cache| Path::new(cache).starts_with(path));
        if reaches_cache && rights.intersects(Rights::CHANGE) {
            return Err(CODE_CACHE.into());
        }
        let written = if for_host { path.into() } else { watched.guest_path(path) };
        let written = lasting_path::with_proc_self(watched, &written);
        let written = hints.acceptance.accepted_path(
            &written,
            &lasting_path::with_init_pid(watched, path),
            rights,
        )?;
        let fs = vec![FileRule::new(RulePath::of(&written), rights, false)];
        hints.acceptance.check_added(Rules { fs, ..Rules::default() })?;

        // Create refuses a rule that covers a volume only through a symlink, unless that volume has
        // a rule of its own.
        let mut rules = vec![(written.clone(), rights)];
        for (volume, mount_point) in &watched.moved {
            let (volume, mount_point) = (Path::new(volume), Path::new(mount_point));
            let is_read_only =
                hints.mount_containing(volume).is_some_and(|(_, writable)| !writable);
            let leaking = if is_read_only { rights - Rights::CHANGE } else { rights };
            let leaking = leaking - self.files().denied(volume);
            if hints.destination == RuleDestination::Container
                && volume != path
                && volume.starts_with(path)
                && !mount_point.starts_with(&written)
                && !leaking.is_empty()
            {
                rules
                    .push((hints.acceptance.accepted_path(mount_point, volume, leaking)?, leaking));
            }
        }
        Ok(rules)
    }

    /// The device rule to suggest for a pseudo-terminal, or in place of a file rule that `is_refused`.
    fn device_rule(&self, is_refused: bool) -> Option<Suggestion> {
        let FileOp::Use { path, rights } = self.operation else { return None };
        let is_needed = is_refused || devices::is_pseudo_terminal(path);
        is_needed.then(|| devices::suggest(&self.watched().hints, path, rights)).flatten()
    }

    /// Formats `rules`. With `marks_removable`, the rule for a file that the task may remove is
    /// optional, since the next start may not find that file.
    fn annotation(&self, rules: &[(PathBuf, Rights)], marks_removable: bool) -> String {
        let used = self.operation.path();
        let is_removable = marks_removable
            && matches!(self.operation, FileOp::Use { rights, .. } if Rights::ON_FILE.contains(rights))
            && used.parent().is_some_and(|directory| {
                self.files().allowed(directory).contains(Rights::REMOVE_FILE)
            });
        // A Wasm guest with a rule for `/` has an empty `/proc` and `/sys`, so the file may not exist.
        let enforced = self.evaluator.files();
        let is_hidden =
            enforced.granted(used).is_empty() && !enforced.granted("/".as_ref()).is_empty();
        let text = |(path, rights): &(PathBuf, Rights)| {
            let optional = is_hidden || (is_removable && path.file_name() == used.file_name());
            FileRule::new(RulePath::of(path), *rights, optional).to_string()
        };
        format!("fs-allow={}", Vec::from_iter(rules.iter().map(text)).join(";"))
    }
}

fn grant<'a>(grants: &mut Grants<'a>, path: &'a Path, rights: Rights) {
    match grants.iter_mut().find(|(granted, _)| *granted == path) {
        Some((_, granted)) => *granted |= rights,
        None => grants.push((path, rights)),
    }
}

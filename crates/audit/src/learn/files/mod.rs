//! Learns the file rules that events need.
//!
//! A rule can only name a path that exists when the task starts. The rights on a file that the task
//! created therefore go to the directory in which it was created, and the rule for a file that the
//! task removed is made optional.

mod lasting;
mod state;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

pub(super) use state::FileLearner;
use state::{entry_size, insert_path, parent};
use wasmlsm_policy::edit::PatternIndex;
use wasmlsm_policy::rule::{FileRule, RulePath, parse_list};
use wasmlsm_policy::{FileAccess, FileKind, FileOp, FileVerdict, Policy, Rights};

use super::error::Error;
use super::fold::{self, PathRights, Widening};
use super::stand_ins::Reason;
use crate::{Event, Op};

/// When the collected paths use this many bytes, they are folded until they use less than half.
const MAX_PATH_BYTES: usize = 48 << 20;
/// When memory is short, everything in a directory with this many created files counts as created.
const BUSY_DIRECTORY_THRESHOLD: usize = 64;

fn absolute(path: &str) -> PathBuf {
    wasmlsm_policy::path::absolute(Path::new("/"), Path::new(path))
}

impl FileLearner {
    pub fn new(base: &Policy) -> Self {
        let rules = || base.file_grants().map(|(_, rule)| rule);
        let is_absolute_literal = |rule: &&FileRule| matches!(&rule.path, RulePath::Literal(path) if path.starts_with('/'));
        let literal = rules()
            .filter(is_absolute_literal)
            .map(|rule| (rule.path.absolute(Path::new("/")), rule.rights()));
        Self {
            base_ever: PatternIndex::of(rules()),
            base_always: PatternIndex::of(&base.allow.fs),
            literal: literal.collect(),
            ..Self::default()
        }
    }

    pub fn add_fold_limits(&mut self, secrets: &[String], programs: &[String]) {
        self.fold_limits.secrets.extend(secrets.iter().map(|path| absolute(path)));
        self.fold_limits.programs.extend(programs.iter().map(|path| absolute(path)));
    }

    /// Learns from `event`, which needs the file rules in the list `rules`.
    pub fn observe(
        &mut self,
        event: &Event,
        rules: &str,
        function: Option<&str>,
    ) -> Result<(), Error> {
        let (path, to) = (event.path.as_deref().map(absolute), event.to.as_deref().map(absolute));
        let mut all_rights = Rights::empty();
        // A move is evaluated against all rules together, so its rights cannot go to one function.
        let function = function.filter(|_| to.is_none()).map(String::from);
        for (needed, _) in parse_list::<FileRule>(rules).into_iter().flatten() {
            let mut rights = needed.rights();
            all_rights |= rights;
            let base_rights =
                if event.is_denial_with_rule() { &self.base_always } else { &self.base_ever };
            if matches!(needed.path, RulePath::Glob(_))
                || base_rights.rights_for(&needed).contains(rights)
            {
                continue;
            }
            let rule_path = lasting::without_pid(needed.path.absolute(Path::new("/")));
            if needed.optional {
                self.bytes += insert_path(&mut self.removed, rule_path.clone());
            }
            // The other operations need their rights on the file's directory anyway.
            if !matches!(event.op, Op::Create | Op::Remove | Op::Rename | Op::Link) {
                path.iter().for_each(|used| self.note_wider_rule(&rule_path, used));
            }
            if matches!(event.op, Op::SetTimes | Op::SetAttributes) {
                self.bytes += insert_path(&mut self.times_set, rule_path);
                continue;
            }
            rights |= self.anticipate_successor(&rule_path, rights);
            let scope = self.scopes.entry(function.clone()).or_default();
            *scope.entry(rule_path).or_insert_with_key(|rule_path| {
                self.bytes += entry_size(rule_path);
                Rights::empty()
            }) |= rights;
        }
        if let Some((from, to)) =
            path.as_deref().zip(to.as_deref()).filter(|(from, to)| parent(from) != parent(to))
        {
            let is_directory = all_rights.intersects(Rights::MAKE_DIR | Rights::REMOVE_DIR);
            let is_new = self.moves.insert((parent(from).into(), parent(to).into(), is_directory));
            self.bytes += if is_new { entry_size(from) + entry_size(to) } else { 0 };
        }
        self.bytes += match (event.op, path) {
            (Op::Create, Some(path)) => insert_path(&mut self.created, path),
            (Op::Remove | Op::Rename, Some(path)) if !self.created.contains(&path) => {
                let directory = self.nearest_preexisting(parent(&path)).into();
                self.stand_ins.add(directory, Reason::Removed, RulePath::of(&path));
                insert_path(&mut self.removed, path)
            }
            _ => 0,
        };
        self.bytes += to.map_or(0, |to| insert_path(&mut self.created, to));
        if self.bytes > MAX_PATH_BYTES { self.compact() } else { Ok(()) }
    }

    /// Reduces the learned rights to the smallest set of rules under which every event is allowed.
    pub fn normalize(&mut self) {
        let mut scopes = BTreeMap::<_, PathRights>::from([(None, PathRights::new())]);
        for (function, paths) in &self.scopes {
            for (path, rights) in paths {
                let path = self.nearest_preexisting(path);
                // A path that a function rule names cannot be moved, so a path that disappears gets
                // an `allow` rule.
                let scope = function.clone().filter(|_| !self.may_be_missing(path));
                *scopes.entry(scope).or_default().entry(path.into()).or_default() |= *rights;
            }
        }
        self.scopes = scopes;
        let mut access = self.access();
        let mut extra_rules = Vec::new();
        for path in self.times_set.iter().map(|path| self.nearest_preexisting(path)) {
            let kind = if access.granted(path).contains(Rights::LIST) {
                FileKind::Dir
            } else {
                FileKind::Regular
            };
            if access.evaluate(FileOp::SetTimes { path, kind }) != FileVerdict::Allowed {
                extra_rules.push((path.to_owned(), Rights::W, Reason::Times, path.to_owned()));
            }
        }
        // Landlock lets a file move only within one writable mount, and only if the file gains no
        // right.
        loop {
            for (path, rights, reason, used) in extra_rules.drain(..) {
                self.stand_ins.add(path.clone(), reason, RulePath::of(&used));
                access.allow(&path, FileKind::Dir, rights);
                *self.scopes.entry(None).or_default().entry(path).or_default() |= rights;
            }
            extra_rules.extend(self.moves.iter().filter_map(|movement| {
                let (path, rights) = self.missing_for_move(&access, movement)?;
                Some((path, rights, Reason::Move, movement.0.clone()))
            }));
            if extra_rules.is_empty() {
                break;
            }
        }
        let everywhere = self.scopes.get(&None).cloned().unwrap_or_default();
        for (function, paths) in &mut self.scopes {
            fold::remove_redundant(paths, function.as_ref().map(|_| &everywhere));
        }
    }

    /// The learned and the literal base rules, for evaluating moves and timestamp changes.
    fn access(&self) -> FileAccess {
        let mut access = FileAccess::default();
        let learned = self
            .scopes
            .values()
            .flatten()
            .filter(|_| !self.moves.is_empty() || !self.times_set.is_empty());
        for (path, rights) in
            learned.chain(self.literal.iter().map(|(path, rights)| (path, rights)))
        {
            access.allow(path, FileKind::Dir, *rights);
        }
        access
    }

    /// A rule that must be added for a move to be allowed, or `None` if the move needs no more.
    fn missing_for_move(
        &self,
        access: &FileAccess,
        (source, target, is_directory): &(PathBuf, PathBuf, bool),
    ) -> Option<(PathBuf, Rights)> {
        let (source, target) = (self.nearest_preexisting(source), self.nearest_preexisting(target));
        let common = source.ancestors().find(|directory| target.starts_with(directory))?;
        let kind = if *is_directory { FileKind::Dir } else { FileKind::Regular };
        let missing = match access.write_root(source) == access.write_root(target) {
            true => (source, (access.granted(target) - access.granted(source)) & kind.rights()),
            false => (common, Rights::REFER - access.granted(common)),
        };
        (!missing.1.is_empty()).then(|| (missing.0.into(), missing.1))
    }

    /// Folds rules, aiming to save `excess` of them. Returns whether the number of rules has
    /// decreased.
    pub fn fold(&mut self, excess: usize) -> bool {
        let count = |files: &Self| files.scopes.values().map(PathRights::len).sum::<usize>();
        let mut order: Vec<_> = self.scopes.keys().cloned().collect();
        order.sort_by_key(|scope| std::cmp::Reverse(self.scopes[scope].len()));
        for scope in order {
            let (before, rules) = (self.scopes.clone(), count(self));
            let union = self.union();
            let risky_before = fold::writable_and_executable(&union);
            let Some(paths) = self.scopes.get_mut(&scope) else { continue };
            let widenings = fold::fold_once(paths, &union, &self.fold_limits, excess);
            self.normalize();
            // The rights that moves need after a fold can cancel the saving, or make a path both
            // writable and executable.
            if count(self) < rules
                && fold::writable_and_executable(&self.union()).is_subset(&risky_before)
            {
                self.widenings.extend(widenings);
                return true;
            }
            self.scopes = before;
        }
        false
    }

    /// The rights of all scopes, programs and literal base rules together, as the kernel will
    /// enforce them.
    fn union(&self) -> PathRights {
        let programs = self.fold_limits.programs.iter().map(|path| (path, &Rights::EXECUTE));
        let literal = self.literal.iter().map(|(path, rights)| (path, rights));
        let mut union = PathRights::new();
        for (path, rights) in self.scopes.values().flatten().chain(programs).chain(literal) {
            *union.entry(path.clone()).or_default() |= *rights;
        }
        union
    }

    /// Reduces memory use to less than half of `MAX_PATH_BYTES`, folding rules if necessary.
    fn compact(&mut self) -> Result<(), Error> {
        let mut children = HashMap::<&Path, usize>::new();
        self.created.iter().for_each(|path| *children.entry(parent(path)).or_default() += 1);
        let busy = children.into_iter().filter(|(directory, count)| {
            *count >= BUSY_DIRECTORY_THRESHOLD && self.fold_limits.may_fold_into(directory)
        });
        self.busy_directories
            .extend(busy.map(|(directory, _)| directory.to_owned()).collect::<Vec<_>>());
        let outermost = self.created.iter().filter(|path| {
            self.nearest_preexisting(path) == parent(path)
                && !self.busy_directories.contains(parent(path))
        });
        self.created = outermost.cloned().collect();
        self.anticipated.retain(|path| self.created.contains(path));
        self.moves = (self.moves.iter())
            .map(|(source, target, is_directory)| {
                (
                    self.nearest_preexisting(source).into(),
                    self.nearest_preexisting(target).into(),
                    *is_directory,
                )
            })
            .collect();
        self.normalize();
        // The paths whose timestamps were set now have their rights. A removed path matters only if
        // a rule names it or a path beneath it.
        self.times_set.clear();
        loop {
            let named: HashSet<_> =
                self.scopes.values().flatten().flat_map(|(path, _)| path.ancestors()).collect();
            self.removed.retain(|path| named.contains(&**path));
            let sets = [&self.created, &self.busy_directories, &self.removed].into_iter().flatten();
            let moves = self.moves.iter().flat_map(|(source, target, _)| [source, target]);
            let rules = self.scopes.values().flat_map(PathRights::keys);
            self.bytes = sets.chain(moves).chain(rules.clone()).map(|path| entry_size(path)).sum();
            if self.bytes < MAX_PATH_BYTES / 2 {
                return Ok(());
            }
            if !self.fold(rules.count()) {
                return Err(Error::Endless("files"));
            }
        }
    }

    /// Each learned rule with the function that gets it, sorted by function and then by path.
    pub fn rules(&self) -> impl Iterator<Item = (Option<&str>, FileRule)> {
        self.scopes.iter().flat_map(|(function, paths)| {
            let paths: BTreeMap<_, _> = paths.iter().collect();
            paths
                .into_iter()
                .map(|(path, rights)| (function.as_deref(), self.rule_for(path, *rights)))
        })
    }

    /// The paths that the rules make both writable and executable.
    pub fn writable_and_executable(&self) -> BTreeSet<PathBuf> {
        fold::writable_and_executable(&self.union()).into_iter().collect()
    }

    /// The widenings that a later fold has not absorbed.
    pub fn widenings(&self) -> Vec<Widening> {
        let is_still_present = |widening: &&Widening| {
            self.scopes.values().any(|paths| {
                paths.get(&widening.folder).is_some_and(|rights| rights.intersects(widening.rights))
            })
        };
        self.widenings.iter().filter(is_still_present).cloned().collect()
    }
}

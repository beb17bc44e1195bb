//! Learns the file rules that events need.
//!
//! A rule can only name a path that exists when the task starts. The rights on a file that the task
//! created therefore go to the directory in which it was created, and the rule for a file that the
//! task removed is made optional.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use wasmlsm_policy::edit::PatternIndex;
use wasmlsm_policy::rule::{FileRule, RulePath, parse_list};
use wasmlsm_policy::{FileAccess, FileKind, FileOp, FileVerdict, Policy, Rights};

use super::error::Error;
use super::fold::{self, FoldLimits, PathRights, Widening};
use crate::{Event, Op};

/// When the collected paths use this many bytes, they are folded until they use less than half.
const MAX_PATH_BYTES: usize = 48 << 20;
/// The estimated bytes that an entry uses in addition to its path.
const ENTRY_OVERHEAD: usize = 96;
/// When memory is short, everything in a directory with this many created files counts as created.
const BUSY_DIRECTORY_THRESHOLD: usize = 64;

#[derive(Debug, Default)]
pub(super) struct FileLearner {
    /// The rights that the base policy grants, including through startup rules and function rules.
    base_ever: PatternIndex,
    /// The rights that the base policy grants at all times.
    base_always: PatternIndex,
    /// The base policy's rules on literal absolute paths. They affect which moves are allowed.
    literal: Vec<(PathBuf, Rights)>,
    /// The learned rights, by the Wasm function that gets them. The key `None` stands for the
    /// `allow` section.
    scopes: BTreeMap<Option<String>, PathRights>,
    /// The paths that were created at run time, which a rule cannot name.
    created: HashSet<PathBuf>,
    /// The directories in which every entry counts as created at run time.
    busy_directories: HashSet<PathBuf>,
    /// The paths that were removed, and so may be missing at the next start.
    removed: HashSet<PathBuf>,
    /// The paths whose timestamps were set. Any right to modify a file allows that.
    times_set: HashSet<PathBuf>,
    /// The moves between directories: the source, the target, and whether a directory was moved.
    moves: BTreeSet<(PathBuf, PathBuf, bool)>,
    fold_limits: FoldLimits,
    widenings: Vec<Widening>,
    /// The estimated memory use of the collected paths.
    bytes: usize,
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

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
        let scope =
            self.scopes.entry(function.filter(|_| to.is_none()).map(String::from)).or_default();
        let base_rights =
            if event.is_denial_with_rule() { &self.base_always } else { &self.base_ever };
        for (needed, _) in parse_list::<FileRule>(rules).into_iter().flatten() {
            all_rights |= needed.rights();
            let is_new = matches!(needed.path, RulePath::Literal(_))
                && !base_rights.rights_for(&needed).contains(needed.rights());
            let rule_path = needed.path.absolute(Path::new("/"));
            match event.op {
                _ if !is_new => {}
                Op::SetTimes => self.bytes += insert_path(&mut self.times_set, rule_path),
                _ => {
                    *scope.entry(rule_path).or_insert_with_key(|rule_path| {
                        self.bytes += entry_size(rule_path);
                        Rights::empty()
                    }) |= needed.rights();
                }
            }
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
                insert_path(&mut self.removed, path)
            }
            _ => 0,
        };
        self.bytes += to.map_or(0, |to| insert_path(&mut self.created, to));
        if self.bytes > MAX_PATH_BYTES { self.compact() } else { Ok(()) }
    }

    /// Returns `path` if it exists when a task starts, or else its nearest ancestor that does.
    fn nearest_preexisting<'a>(&self, path: &'a Path) -> &'a Path {
        let is_created = |ancestor: &&Path| {
            self.created.contains(*ancestor) || self.busy_directories.contains(parent(ancestor))
        };
        path.ancestors().filter(is_created).last().map_or(path, parent)
    }

    fn may_be_missing(&self, path: &Path) -> bool {
        // A path under `/proc/PID` may be missing, because every process except the container's
        // init gets a different id in each run.
        let proc_pid = path
            .strip_prefix("/proc")
            .ok()
            .and_then(|rest| rest.iter().next()?.to_str()?.parse::<u32>().ok());
        path.ancestors().any(|ancestor| self.removed.contains(ancestor))
            || proc_pid.is_some_and(|pid| pid != 1)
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
                extra_rules.push((path.to_owned(), Rights::W));
            }
        }
        // Landlock lets a file move only within one writable mount, and only if the file gains no
        // right.
        loop {
            for (path, rights) in extra_rules.drain(..) {
                access.allow(&path, FileKind::Dir, rights);
                *self.scopes.entry(None).or_default().entry(path).or_default() |= rights;
            }
            extra_rules.extend(
                self.moves.iter().filter_map(|movement| self.missing_for_move(&access, movement)),
            );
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
            paths.into_iter().map(|(path, rights)| {
                (
                    function.as_deref(),
                    FileRule::new(RulePath::of(path), *rights, self.may_be_missing(path)),
                )
            })
        })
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

fn entry_size(path: &Path) -> usize {
    path.as_os_str().len() + ENTRY_OVERHEAD
}

/// Adds `path` to `set`, and returns the number of bytes by which the set has grown.
fn insert_path(set: &mut HashSet<PathBuf>, path: PathBuf) -> usize {
    let bytes = entry_size(&path);
    if set.insert(path) { bytes } else { 0 }
}

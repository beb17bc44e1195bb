//! The file rights that events need.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use wasmlsm_policy::edit::Patterns;
use wasmlsm_policy::rule::{FileRule, RulePath, parse_list};
use wasmlsm_policy::{FileAccess, FileKind, FileOp, FileVerdict, Policy, Rights};

use super::fold::{self, Guards, Widening};
use super::{Error, Paths, has_lapsed, rule};
use crate::{Event, Op};

/// When the paths take this many bytes, they are folded until they take under half as many.
const MEMORY: usize = 48 << 20;
/// What an entry takes besides its path.
const OVERHEAD: usize = 96;
/// When memory is short, all in a folder with this many new files counts as new.
const CHURN: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Files {
    /// What the merged policy gives, at one time or another.
    given: Patterns,
    /// What it gives at all times.
    always: Patterns,
    /// Its literal rules, which bear on moves.
    literal: Vec<(PathBuf, Rights)>,
    /// By function; `None` is `allow`.
    scopes: BTreeMap<Option<String>, Paths>,
    /// What was made at run time, and so is not there for a rule to name.
    made: HashSet<PathBuf>,
    /// Folders in which everything counts as made.
    churning: HashSet<PathBuf>,
    /// What was removed, and so may be missing at the next start.
    gone: HashSet<PathBuf>,
    /// What had its times set, for which any right to change it will do.
    touched: HashSet<PathBuf>,
    /// From a folder to another, and whether a folder moved.
    moves: BTreeSet<(PathBuf, PathBuf, bool)>,
    guards: Guards,
    widenings: Vec<Widening>,
    bytes: usize,
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn absolute(path: &str) -> PathBuf {
    wasmlsm_policy::path::absolute(Path::new("/"), Path::new(path))
}

impl Files {
    pub fn new(base: &Policy) -> Self {
        let rules = || base.file_grants().map(|(_, rule)| rule);
        let is_plain = |rule: &&FileRule| matches!(&rule.path, RulePath::Literal(path) if path.starts_with('/'));
        let literal =
            rules().filter(is_plain).map(|own| (own.path.absolute(Path::new("/")), own.rights()));
        Self {
            given: Patterns::of(rules()),
            always: Patterns::of(&base.allow.fs),
            literal: literal.collect(),
            ..Self::default()
        }
    }

    pub fn guard(&mut self, secrets: &[String], programs: &[String]) {
        self.guards.secrets.extend(secrets.iter().map(|path| absolute(path)));
        self.guards.programs.extend(programs.iter().map(|path| absolute(path)));
    }

    pub fn observe(
        &mut self,
        event: &Event,
        rules: &str,
        function: Option<&str>,
    ) -> Result<(), Error> {
        let (path, to) = (event.path.as_deref().map(absolute), event.to.as_deref().map(absolute));
        let mut all = Rights::empty();
        // A move is judged by all the rules together, so no function has it to itself.
        let scope =
            self.scopes.entry(function.filter(|_| to.is_none()).map(String::from)).or_default();
        let given = if has_lapsed(event) { &self.always } else { &self.given };
        for (needed, _) in parse_list::<FileRule>(rules).into_iter().flatten() {
            all |= needed.rights();
            let is_new = matches!(needed.path, RulePath::Literal(_))
                && !given.on(&needed).contains(needed.rights());
            let at = needed.path.absolute(Path::new("/"));
            match event.op {
                _ if !is_new => {}
                Op::SetTimes => self.bytes += note(&mut self.touched, at),
                _ => {
                    *scope.entry(at).or_insert_with_key(|at| {
                        self.bytes += size(at);
                        Rights::empty()
                    }) |= needed.rights();
                }
            }
        }
        if let Some((from, to)) =
            path.as_deref().zip(to.as_deref()).filter(|(from, to)| parent(from) != parent(to))
        {
            let is_folder = all.intersects(Rights::MAKE_DIR | Rights::REMOVE_DIR);
            let is_new = self.moves.insert((parent(from).into(), parent(to).into(), is_folder));
            self.bytes += if is_new { size(from) + size(to) } else { 0 };
        }
        self.bytes += match (event.op, path) {
            (Op::Create, Some(path)) => note(&mut self.made, path),
            (Op::Remove | Op::Rename, Some(path)) if !self.made.contains(&path) => {
                note(&mut self.gone, path)
            }
            _ => 0,
        };
        self.bytes += to.map_or(0, |to| note(&mut self.made, to));
        if self.bytes > MEMORY { self.compact() } else { Ok(()) }
    }

    /// `path` if it is there when a task starts, or else the folder that it is made in.
    fn lasting<'a>(&self, path: &'a Path) -> &'a Path {
        let is_made = |own: &&Path| self.made.contains(*own) || self.churning.contains(parent(own));
        path.ancestors().filter(is_made).last().map_or(path, parent)
    }

    fn is_gone(&self, path: &Path) -> bool {
        // A process has another id each time, but for the first of a container.
        let of_process = path
            .strip_prefix("/proc")
            .ok()
            .and_then(|rest| rest.iter().next()?.to_str()?.parse::<u32>().ok());
        path.ancestors().any(|own| self.gone.contains(own))
            || of_process.is_some_and(|pid| pid != 1)
    }

    /// Brings the rights into their least form, in which every event is allowed.
    pub fn settle(&mut self) {
        let mut scopes = BTreeMap::<_, Paths>::from([(None, Paths::new())]);
        for (function, paths) in &self.scopes {
            for (path, rights) in paths {
                let path = self.lasting(path);
                // What a function's rule names cannot be moved.
                let scope = function.clone().filter(|_| !self.is_gone(path));
                *scopes.entry(scope).or_default().entry(path.into()).or_default() |= *rights;
            }
        }
        self.scopes = scopes;
        let mut access = self.access();
        let mut more = Vec::new();
        for path in self.touched.iter().map(|path| self.lasting(path)) {
            let kind = if access.granted(path).contains(Rights::LIST) {
                FileKind::Dir
            } else {
                FileKind::Regular
            };
            if access.judge(FileOp::SetTimes { path, kind }) != FileVerdict::Allowed {
                more.push((path.to_owned(), Rights::W));
            }
        }
        // Landlock lets a file move only within one writable place, and only if it gains no right.
        loop {
            for (path, rights) in more.drain(..) {
                access.allow(&path, FileKind::Dir, rights);
                *self.scopes.entry(None).or_default().entry(path).or_default() |= rights;
            }
            more.extend(self.moves.iter().filter_map(|own| self.lack_of_move(&access, own)));
            if more.is_empty() {
                break;
            }
        }
        let everywhere = self.scopes.get(&None).cloned().unwrap_or_default();
        for (function, paths) in &mut self.scopes {
            fold::minimise(paths, function.as_ref().map(|_| &everywhere));
        }
    }

    fn access(&self) -> FileAccess {
        let mut access = FileAccess::default();
        let learned = self
            .scopes
            .values()
            .flatten()
            .filter(|_| !self.moves.is_empty() || !self.touched.is_empty());
        for (path, rights) in
            learned.chain(self.literal.iter().map(|(path, rights)| (path, rights)))
        {
            access.allow(path, FileKind::Dir, *rights);
        }
        access
    }

    fn lack_of_move(
        &self,
        access: &FileAccess,
        (source, target, is_folder): &(PathBuf, PathBuf, bool),
    ) -> Option<(PathBuf, Rights)> {
        let (source, target) = (self.lasting(source), self.lasting(target));
        let common = source.ancestors().find(|folder| target.starts_with(folder))?;
        let kind = if *is_folder { FileKind::Dir } else { FileKind::Regular };
        let lack = match access.write_root(source) == access.write_root(target) {
            true => (source, (access.granted(target) - access.granted(source)) & kind.rights()),
            false => (common, Rights::REFER - access.granted(common)),
        };
        (!lack.1.is_empty()).then(|| (lack.0.into(), lack.1))
    }

    /// Folds away up to `excess` rules, and returns whether there are fewer now.
    pub fn fold(&mut self, excess: usize) -> bool {
        let count = |files: &Self| files.scopes.values().map(Paths::len).sum::<usize>();
        let mut order: Vec<_> = self.scopes.keys().cloned().collect();
        order.sort_by_key(|scope| std::cmp::Reverse(self.scopes[scope].len()));
        for scope in order {
            let (before, rules) = (self.scopes.clone(), count(self));
            let union = self.union();
            let exposed = fold::exposed(&union);
            let union = self.union();
            let Some(paths) = self.scopes.get_mut(&scope) else { continue };
            let widenings = fold::round(paths, &union, &self.guards, excess);
            self.settle();
            // What a move then needs can undo the gain, or bring writing and executing together.
            if count(self) < rules && fold::exposed(&self.union()).is_subset(&exposed) {
                self.widenings.extend(widenings);
                return true;
            }
            self.scopes = before;
        }
        false
    }

    /// All that the kernel will hold.
    fn union(&self) -> Paths {
        let programs = self.guards.programs.iter().map(|path| (path, &Rights::EXECUTE));
        let literal = self.literal.iter().map(|(path, rights)| (path, rights));
        let mut union = Paths::new();
        for (path, rights) in self.scopes.values().flatten().chain(programs).chain(literal) {
            *union.entry(path.clone()).or_default() |= *rights;
        }
        union
    }

    fn compact(&mut self) -> Result<(), Error> {
        let mut children = HashMap::<&Path, usize>::new();
        self.made.iter().for_each(|path| *children.entry(parent(path)).or_default() += 1);
        let busy = children
            .into_iter()
            .filter(|(folder, count)| *count >= CHURN && self.guards.may_fold_into(folder));
        self.churning.extend(busy.map(|(folder, _)| folder.to_owned()).collect::<Vec<_>>());
        let outermost = self.made.iter().filter(|path| {
            self.lasting(path) == parent(path) && !self.churning.contains(parent(path))
        });
        self.made = outermost.cloned().collect();
        self.moves = (self.moves.iter())
            .map(|(source, target, kind)| {
                (self.lasting(source).into(), self.lasting(target).into(), *kind)
            })
            .collect();
        self.settle();
        // They have their rights now, and only a path with a rule need be known to be gone.
        self.touched.clear();
        loop {
            let named: HashSet<_> =
                self.scopes.values().flatten().flat_map(|(path, _)| path.ancestors()).collect();
            self.gone.retain(|path| named.contains(&**path));
            let sets = [&self.made, &self.churning, &self.gone].into_iter().flatten();
            let moves = self.moves.iter().flat_map(|(source, target, _)| [source, target]);
            let rules = self.scopes.values().flat_map(Paths::keys);
            self.bytes = sets.chain(moves).chain(rules.clone()).map(|path| size(path)).sum();
            if self.bytes < MEMORY / 2 {
                return Ok(());
            }
            if !self.fold(rules.count()) {
                return Err(Error::Endless("files"));
            }
        }
    }

    /// Each rule with its function, in the order of their paths.
    pub fn rules(&self) -> impl Iterator<Item = (Option<&str>, FileRule)> {
        self.scopes.iter().flat_map(|(function, paths)| {
            let paths: BTreeMap<_, _> = paths.iter().collect();
            paths.into_iter().map(|(path, rights)| {
                (function.as_deref(), rule(path, *rights, self.is_gone(path)))
            })
        })
    }

    /// Those that no later one has taken in.
    pub fn widenings(&self) -> Vec<Widening> {
        let stands = |own: &&Widening| {
            self.scopes
                .values()
                .any(|paths| paths.get(&own.folder).is_some_and(|has| has.intersects(own.rights)))
        };
        self.widenings.iter().filter(stands).cloned().collect()
    }
}

fn size(path: &Path) -> usize {
    path.as_os_str().len() + OVERHEAD
}

/// Adds `path` to `set`, and returns by how many bytes that has grown.
fn note(set: &mut HashSet<PathBuf>, path: PathBuf) -> usize {
    let bytes = size(&path);
    if set.insert(path) { bytes } else { 0 }
}

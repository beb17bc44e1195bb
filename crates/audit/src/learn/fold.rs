//! Shortens a policy by folding: a directory is granted the rights of the rules beneath it, which
//! makes those rules unnecessary.
//!
//! The learner does not know what else a directory contains, so it estimates how much a fold widens
//! the policy. The estimate grows as the directory gets closer to `/` and as the rights get more
//! dangerous. The fold that widens least per rule saved is made first.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use wasmlsm_policy::Rights;
use wasmlsm_policy::edit::is_within;
use wasmlsm_policy::path::{INTERFACE_DIRECTORY, KERNEL_DIRECTORIES};
use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::secrets::SECRET_DIRECTORIES;

/// The rights that rules grant, by the path of the rule.
pub(super) type PathRights = HashMap<PathBuf, Rights>;

/// The rights with which a task can put new content in a file.
const CONTENT_WRITE_RIGHTS: Rights = Rights::WRITE.union(Rights::APPEND).union(Rights::MAKE_FILE);
/// A directory is assumed to contain this many times as much as one of its subdirectories.
const FAN_OUT: f64 = 8.0;

/// Rights that were granted on a directory to make the policy shorter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Widening {
    /// The directory.
    pub folder: PathBuf,
    /// The rights that the directory gained.
    pub rights: Rights,
    /// The number of rules beneath the directory that this one rule replaces.
    pub replaces: usize,
}

impl Widening {
    /// The text of the rule.
    pub fn rule(&self) -> String {
        FileRule::text_for(&self.folder, self.rights)
    }
}

impl fmt::Display for Widening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.replaces == 1 { "" } else { "s" };
        write!(f, "{} stands for {} rule{plural}", self.rule(), self.replaces)
    }
}

/// The paths from the logs' start records that restrict folding.
#[derive(Debug, Default)]
pub(super) struct FoldLimits {
    /// The secret volumes. Nothing is folded into a directory above or within one.
    pub secrets: HashSet<PathBuf>,
    /// The programs that are executable without a rule. Folding must not make them writable.
    pub programs: HashSet<PathBuf>,
}

impl FoldLimits {
    pub fn may_fold_into(&self, directory: &Path) -> bool {
        let mut secrets =
            self.secrets.iter().map(PathBuf::as_path).chain(SECRET_DIRECTORIES.map(Path::new));
        directory.parent().is_some()
            && !is_within(directory, &["/proc", "/sys", "/dev"])
            && !secrets.any(|secret| secret.starts_with(directory) || directory.starts_with(secret))
    }
}

/// The rights that the rules in `paths` grant on `path`, directly or through a directory above it.
fn granted(paths: &PathRights, path: &Path) -> Rights {
    // For a Wasm guest, a rule on `/` does not apply within the kernel's file systems.
    let applicable = path
        .ancestors()
        .filter(|ancestor| ancestor.parent().is_some() || !is_within(path, &KERNEL_DIRECTORIES));
    applicable.filter_map(|ancestor| paths.get(ancestor).copied()).collect()
}

/// Removes from each rule the rights that a rule above it or a rule in `wider` already grants, and
/// drops the rules that are left with no rights.
pub(super) fn remove_redundant(paths: &mut PathRights, wider: Option<&PathRights>) {
    let reduce = |(path, rights): (&PathBuf, &Rights)| {
        let above = path
            .parent()
            .filter(|_| !KERNEL_DIRECTORIES.iter().any(|directory| path == *directory))
            .filter(|_| path != INTERFACE_DIRECTORY);
        let above = above.map_or(Rights::empty(), |directory| granted(paths, directory));
        let remaining =
            *rights - above - wider.map_or(Rights::empty(), |wider| granted(wider, path));
        (!remaining.is_empty()).then(|| (path.clone(), remaining.with_implied()))
    };
    *paths = paths.iter().filter_map(reduce).collect();
}

fn is_writable_and_executable(rights: Rights) -> bool {
    rights.contains(Rights::EXECUTE) && rights.intersects(CONTENT_WRITE_RIGHTS)
}

/// The paths that are both writable and executable.
pub(super) fn writable_and_executable(paths: &PathRights) -> HashSet<PathBuf> {
    if !paths.values().any(|rights| rights.contains(Rights::EXECUTE)) {
        return HashSet::new();
    }
    paths.keys().filter(|path| is_writable_and_executable(granted(paths, path))).cloned().collect()
}

/// Estimates how much access a grant of `rights` on `directory` gives. Only the ratios matter.
fn width(directory: &Path, rights: Rights) -> f64 {
    let risk = |right: Rights| match right {
        Rights::LIST | Rights::REFER | Rights::APPEND | Rights::TRUNCATE => 0.25,
        Rights::READ => 1.0,
        _ => 4.0,
    };
    directory.ancestors().fold(rights.iter().map(risk).sum(), |width, _| width / FAN_OUT)
}

/// For each directory, counts the rules beneath it that have each distinct set of rights.
fn count_by_directory(paths: &PathRights) -> HashMap<&Path, Vec<(Rights, usize)>> {
    let mut counts = HashMap::<_, Vec<_>>::new();
    for (path, rights) in paths {
        for directory in path.ancestors().skip(1) {
            let sets = counts.entry(directory).or_default();
            match sets.iter_mut().find(|(set, _)| set == rights) {
                Some((_, count)) => *count += 1,
                None => sets.push((*rights, 1)),
            }
        }
    }
    counts
}

/// Makes one round of the narrowest folds, aiming to save `excess` rules, and returns them. `union`
/// contains the rights of all the task's rules, of which `paths` is one scope.
pub(super) fn fold_once(
    paths: &mut PathRights,
    union: &PathRights,
    limits: &FoldLimits,
    excess: usize,
) -> Vec<Widening> {
    let in_union = count_by_directory(union);
    let mut candidates = Vec::new();
    for (directory, sets) in count_by_directory(paths)
        .into_iter()
        .filter(|(directory, _)| limits.may_fold_into(directory))
    {
        let (existing, in_any_scope) = (granted(paths, directory), granted(union, directory));
        let beneath: Rights =
            in_union.get(directory).into_iter().flatten().map(|(set, _)| *set).collect();
        let rights_sets = sets.iter().map(|(set, _)| *set);
        let read_only = rights_sets.clone().filter(|set| !set.intersects(Rights::CHANGE)).collect();
        for mask in rights_sets.clone().chain([read_only, rights_sets.collect()]) {
            let rights = (mask - existing).with_implied();
            let replaces: usize = sets
                .iter()
                .filter(|(set, _)| (rights | existing).contains(*set))
                .map(|(_, count)| count)
                .sum();
            let saved = replaces.saturating_sub((!paths.contains_key(directory)).into());
            let nearby = rights | in_any_scope | beneath;
            let adds_write_and_execute = (rights.intersects(CONTENT_WRITE_RIGHTS)
                && nearby.contains(Rights::EXECUTE))
                || (rights.contains(Rights::EXECUTE) && nearby.intersects(CONTENT_WRITE_RIGHTS));
            if saved > 0 && !rights.is_empty() && !adds_write_and_execute {
                let useful = u32::try_from(saved.min(excess)).unwrap_or(u32::MAX);
                let cost = width(directory, rights) / f64::from(useful);
                candidates.push((
                    cost,
                    saved,
                    Widening { folder: directory.into(), rights, replaces },
                ));
            }
        }
    }
    let order = |widening: &Widening| (widening.folder.clone(), widening.rights.bits());
    candidates.sort_by(|left, right| {
        left.0.total_cmp(&right.0).then_with(|| order(&left.2).cmp(&order(&right.2)))
    });

    // A fold changes the cost of the folds above and beneath it, so those wait for the next round.
    let (mut widenings, mut remaining) = (Vec::new(), excess);
    let (mut folded, mut above) = (HashSet::<PathBuf>::new(), HashSet::<PathBuf>::new());
    let cheapest = candidates.first().map_or(0.0, |(cost, ..)| *cost);
    for (_, saved, widening) in
        candidates.into_iter().take_while(|(cost, ..)| *cost <= 2.0 * cheapest)
    {
        let directory = &widening.folder;
        let overlaps_fold = above.contains(directory)
            || directory.ancestors().any(|ancestor| folded.contains(ancestor));
        if overlaps_fold || (saved > remaining && !widenings.is_empty()) {
            continue;
        }
        above.extend(directory.ancestors().map(PathBuf::from));
        folded.insert(directory.clone());
        *paths.entry(directory.clone()).or_default() |= widening.rights;
        remaining = remaining.saturating_sub(saved);
        widenings.push(widening);
    }
    widenings
}

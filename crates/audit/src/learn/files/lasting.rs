//! Adapts the learned file rules to the next run, in which names and process ids will differ, and
//! lists the rules that have become wider for that reason.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use wasmlsm_policy::Rights;
use wasmlsm_policy::rule::{FileRule, RulePath};

use super::state::{FileLearner, insert_path, parent};
use crate::learn::stand_ins::{Reason, StandIn};
use crate::learn::volatile;

/// Replaces a process id in `path`. Only the records of earlier releases have one, and they do not
/// say which process was init, so that is taken to be process 1.
pub(super) fn without_pid(path: PathBuf) -> PathBuf {
    let Ok(rest) = path.strip_prefix("/proc") else { return path };
    let mut names = rest.iter();
    match names.next().and_then(|name| name.to_str()?.parse::<u32>().ok()) {
        None => path,
        Some(1) if names.as_path().starts_with("task") => "/proc/self/task".into(),
        Some(1) => Path::new("/proc/self").iter().chain(names).collect(),
        Some(_) => "/proc".into(),
    }
}

impl FileLearner {
    /// Notes that the rule for `rule_path` is wider than the file at `used`, if it is.
    pub(super) fn note_wider_rule(&mut self, rule_path: &Path, used: &Path) {
        let reason = match used.strip_prefix(rule_path).map(|rest| rest.iter().next()) {
            _ if rule_path == "/proc/self/task" && !used.ends_with("task") => Reason::OtherProcess,
            Ok(Some(_)) if rule_path.starts_with("/proc") => Reason::OtherProcess,
            Ok(Some(name)) if name.as_encoded_bytes().starts_with(b"..") => Reason::UpdatedVolume,
            Ok(Some(_)) => Reason::UnusablePath,
            Ok(None) | Err(_) => return,
        };
        self.stand_ins.add(rule_path.into(), reason, RulePath::of(used));
    }

    /// If a later run will create a successor of `path`, treats `path` as created at run time, and
    /// returns the rights that creating it takes.
    pub(super) fn anticipate_successor(&mut self, path: &Path, rights: Rights) -> Rights {
        let successor = volatile::successor(path, rights).filter(|(outermost, _)| {
            self.nearest_preexisting(path) == path
                && self.fold_limits.may_fold_into(parent(outermost))
        });
        let Some((outermost, to_create)) = successor else { return Rights::empty() };
        self.bytes += insert_path(&mut self.anticipated, outermost.into());
        self.bytes += insert_path(&mut self.created, outermost.into());
        to_create
    }

    /// Keeps one rule of those that will become the same pattern, so that folding counts them once.
    /// A rule that allows changes is kept, because moves are evaluated on its literal path.
    pub fn merge_volatile(&mut self) {
        for paths in self.scopes.values_mut() {
            let mut first_by_pattern = HashMap::new();
            for (path, rights) in BTreeMap::from_iter(std::mem::take(paths)) {
                let mut kept = path.clone();
                if let Some(pattern) = pattern_for(&path, rights) {
                    if !rights.intersects(Rights::CHANGE) {
                        kept.clone_from(
                            first_by_pattern.entry(pattern.to_string()).or_insert(path.clone()),
                        );
                    }
                    self.stand_ins.add(kept.clone(), Reason::Volatile, RulePath::of(&path));
                }
                *paths.entry(kept).or_default() |= rights;
            }
        }
    }

    /// The rule that grants `rights` on `path`, or on what will be in its place in the next run.
    pub(super) fn rule_for(&self, path: &Path, rights: Rights) -> FileRule {
        match pattern_for(path, rights) {
            Some(pattern) => FileRule::new(pattern, rights, true),
            None => {
                let may_be_missing = self.may_be_missing(path);
                FileRule::new(RulePath::of(path), rights, may_be_missing)
            }
        }
    }

    /// The learned rules that are wider than the files which the task used, apart from folds.
    pub fn stand_ins(&self) -> Vec<StandIn> {
        let mut stand_ins = self.stand_ins.clone();
        for path in &self.created {
            let reason =
                if self.anticipated.contains(path) { Reason::Successor } else { Reason::Created };
            stand_ins.add(self.nearest_preexisting(path).into(), reason, RulePath::of(path));
        }
        for directory in &self.busy_directories {
            stand_ins.add(self.nearest_preexisting(directory).into(), Reason::Created, "its files");
        }
        stand_ins.resolve(|path| {
            let rights: Rights =
                self.scopes.values().filter_map(|paths| paths.get(path)).copied().collect();
            (!rights.is_empty()).then(|| self.rule_for(path, rights).to_string())
        })
    }
}

/// A program keeps its literal path, so that a pattern never makes other files executable.
fn pattern_for(path: &Path, rights: Rights) -> Option<RulePath> {
    volatile::pattern(path).filter(|_| !rights.contains(Rights::EXECUTE))
}

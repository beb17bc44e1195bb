//! What the file learner has collected, and which of those paths exist when a task starts.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use wasmlsm_policy::Rights;
use wasmlsm_policy::edit::PatternIndex;

use crate::learn::fold::{FoldLimits, PathRights, Widening};
use crate::learn::stand_ins::StandIns;

/// The estimated bytes that an entry uses in addition to its path.
const ENTRY_OVERHEAD: usize = 96;

#[derive(Debug, Default)]
pub(in crate::learn) struct FileLearner {
    /// The rights that the base policy grants, including through startup rules and function rules.
    pub(super) base_ever: PatternIndex,
    /// The rights that the base policy grants at all times.
    pub(super) base_always: PatternIndex,
    /// The base policy's rules on literal absolute paths. They affect which moves are allowed.
    pub(super) literal: Vec<(PathBuf, Rights)>,
    /// The learned rights, by the Wasm function that gets them. The key `None` stands for the
    /// `allow` section.
    pub(super) scopes: BTreeMap<Option<String>, PathRights>,
    /// The paths that were created at run time, which a rule cannot name.
    pub(super) created: HashSet<PathBuf>,
    /// The paths among `created` that existed, but whose successors a later run will create.
    pub(super) anticipated: HashSet<PathBuf>,
    /// The directories in which every entry counts as created at run time.
    pub(super) busy_directories: HashSet<PathBuf>,
    /// The paths that were removed, and so may be missing at the next start.
    pub(super) removed: HashSet<PathBuf>,
    /// The paths whose timestamps were set. Any right to modify a file allows that.
    pub(super) times_set: HashSet<PathBuf>,
    /// The moves between directories: the source, the target, and whether a directory was moved.
    pub(super) moves: BTreeSet<(PathBuf, PathBuf, bool)>,
    pub(super) fold_limits: FoldLimits,
    pub(super) widenings: Vec<Widening>,
    /// The files that a rule's path stands in for, other than created files.
    pub(super) stand_ins: StandIns<PathBuf>,
    /// The estimated memory use of the collected paths.
    pub(super) bytes: usize,
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl FileLearner {
    /// Returns `path` if it exists when a task starts, or else its nearest ancestor that does.
    pub(super) fn nearest_preexisting<'a>(&self, path: &'a Path) -> &'a Path {
        let is_created = |ancestor: &&Path| {
            self.created.contains(*ancestor) || self.busy_directories.contains(parent(ancestor))
        };
        path.ancestors().filter(is_created).last().map_or(path, parent)
    }

    pub(super) fn may_be_missing(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.removed.contains(ancestor))
    }
}

pub(super) fn entry_size(path: &Path) -> usize {
    path.as_os_str().len() + ENTRY_OVERHEAD
}

/// Adds `path` to `set`, and returns the number of bytes by which the set has grown.
pub(super) fn insert_path(set: &mut HashSet<PathBuf>, path: PathBuf) -> usize {
    let bytes = entry_size(&path);
    if set.insert(path) { bytes } else { 0 }
}

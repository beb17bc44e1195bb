//! Remembers what a task has done to its files, as far as later suggestions depend on it.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use wasmlsm_policy::{FileOp, Rights};

/// The most bytes of paths that each list keeps. In the gate they count against the task's memory.
const MAX_PATH_BYTES: usize = 256 << 10;
/// The estimated bytes that an entry uses in addition to its path.
const ENTRY_OVERHEAD: usize = 64;
/// After this many missing paths all are forgotten. A program creates a file soon after it has
/// found it missing.
const MAX_MISSING: usize = 16_384;

/// The files that one task has created or found missing, and the rules that it was suggested.
#[derive(Debug, Default)]
pub struct FileHistory(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The outermost paths that the task has created.
    created: HashSet<PathBuf>,
    created_bytes: usize,
    /// Whether the task may have created files that are not in `created`.
    is_incomplete: bool,
    /// The rights that the task would have needed on paths that did not exist, by the path's hash.
    missing: HashMap<u64, Rights>,
    hasher: RandomState,
    suggested: Vec<(PathBuf, Rights)>,
    suggested_bytes: usize,
}

impl FileHistory {
    /// The history of a task whose allowed operations are not reported.
    pub fn incomplete() -> Self {
        Self(Mutex::new(State { is_incomplete: true, ..State::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that `operation` goes ahead. Call this after its event has been built.
    pub fn note_allowed(&self, operation: FileOp<'_>) {
        let Some(path) = created_by(operation) else { return };
        let state = &mut *self.state();
        if state.created_bytes > MAX_PATH_BYTES {
            state.is_incomplete = true;
        } else if !path.ancestors().any(|ancestor| state.created.contains(ancestor)) {
            state.created_bytes += path.as_os_str().len() + ENTRY_OVERHEAD;
            state.created.insert(path.into());
        }
    }

    /// Notes that `operation` fails because its file does not exist.
    ///
    /// Such a call needs no rule now. But if the task goes on to create the file, as a database
    /// does on its first start, the same call finds the file in the next run.
    pub fn note_missing(&self, operation: FileOp<'_>) {
        let rights: Rights = operation.required_rights().map(|(_, rights)| rights).collect();
        let state = &mut *self.state();
        if state.missing.len() == MAX_MISSING {
            state.missing.clear();
        }
        *state.missing.entry(state.hasher.hash_one(operation.path())).or_default() |= rights;
    }

    /// If `operation` creates a path that the task has found missing, the directory of that path
    /// and the rights that the earlier call will need on it.
    pub(super) fn needed_next_time<'a>(&self, operation: FileOp<'a>) -> Option<(&'a Path, Rights)> {
        let (path, state) = (created_by(operation)?, self.state());
        Some((path.parent()?, *state.missing.get(&state.hasher.hash_one(path))?))
    }

    /// The outermost path at or above `path` that the task is known to have created.
    pub(super) fn outermost_created<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let state = self.state();
        path.ancestors().filter(|ancestor| state.created.contains(*ancestor)).last()
    }

    pub(super) fn is_incomplete(&self) -> bool {
        self.state().is_incomplete
    }

    /// The first rule suggested so far that `matches`.
    pub(super) fn find_suggested(
        &self,
        matches: impl Fn(&Path, Rights) -> bool,
    ) -> Option<(PathBuf, Rights)> {
        self.state().suggested.iter().find(|(path, rights)| matches(path, *rights)).cloned()
    }

    pub(super) fn note_suggested(&self, rule: &(PathBuf, Rights)) {
        let state = &mut *self.state();
        if state.suggested_bytes < MAX_PATH_BYTES && !state.suggested.contains(rule) {
            state.suggested_bytes += rule.0.as_os_str().len() + ENTRY_OVERHEAD;
            state.suggested.push(rule.clone());
        }
    }
}

fn created_by(operation: FileOp<'_>) -> Option<&Path> {
    match operation {
        FileOp::Create { path, .. } => Some(path),
        FileOp::Rename { to, .. } | FileOp::Link { to, .. } => Some(to),
        FileOp::Use { .. } | FileOp::Remove { .. } | FileOp::SetTimes { .. } => None,
    }
}

//! Finds the nearest path that a rule can name, and that will mean the same in the next run.
//!
//! A rule applies to the file that is at its path when the task starts, so it cannot name a file
//! that appears later.

use std::path::{Path, PathBuf};

use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{AuditContext, Rights};

use super::history::FileHistory;

const CREATED: &str = "the task created it, so the rule names a directory above it";
const MAY_BE_CREATED: &str = "the task may have created it, so the rule names a directory above it";
const OTHER_PROCESS: &str = "a process id changes with each run, so the rule names all of /proc";
const SYMLINK: &str = "a rule for a symlink applies to its target, so this one names its directory";
const UNUSABLE_NAME: &str = "a rule cannot have that name, so it names a directory above it";
/// The directories of a process in `/proc` whose entries are numbered differently in each run.
const NUMBERED_DIRECTORIES: [&str; 4] = ["task", "fd", "fdinfo", "map_files"];
/// The symlinks that lead out of a process's directory in `/proc`.
const SYMLINKS: [&str; 3] = ["cwd", "exe", "root"];
const MAKE_ANY_FILE: Rights = Rights::MAKE_FILE.union(Rights::MAKE_SOCKET).union(Rights::MAKE_FIFO);

/// Returns the resolved path on which a rule must grant `rights` for them to apply to `path` in the
/// next run. If that is a directory above `path`, also returns the reason.
pub(super) fn find<'a>(
    evaluator: &Evaluator,
    history: &FileHistory,
    path: &'a Path,
    rights: Rights,
) -> (&'a Path, Option<&'static str>) {
    let watched = evaluator.watched();
    let (lasting, reason) = match history.outermost_created(path).and_then(Path::parent) {
        _ if path.starts_with("/proc") => in_proc(watched, path),
        Some(directory) => (directory, Some(CREATED)),
        None if history.is_incomplete() => {
            let directory = above_possible_creations(evaluator, path, rights);
            (directory, (directory != path).then_some(MAY_BE_CREATED))
        }
        None => (path, None),
    };
    let guest_path = watched.guest_path(lasting);
    let kept = watched.rule_path(lasting).iter().count();
    let mut unusable = guest_path.iter().skip(kept);
    let nameable = lasting.ancestors().nth(unusable.clone().count()).unwrap_or(lasting);
    // The volume's directory is the usual way to name the files of a ConfigMap or a Secret.
    let is_expected = unusable.next().is_none_or(|name| name.as_encoded_bytes().starts_with(b".."));
    (nameable, reason.or((!is_expected).then_some(UNUSABLE_NAME)))
}

/// Only init's directory in `/proc` can be named, because it alone exists when the task starts.
fn in_proc<'a>(watched: &AuditContext, path: &'a Path) -> (&'a Path, Option<&'static str>) {
    let name = |index| path.iter().nth(index).and_then(|name| name.to_str());
    let prefix = |length: usize| path.ancestors().find(|path| path.iter().count() <= length);
    let pid = name(2).and_then(|name| name.parse::<i32>().ok());
    let is_init = pid.zip(watched.hints.init_pid).map(|(pid, init_pid)| pid == init_pid);
    let (prefix, reason) = match (is_init.or((name(2) == Some("self")).then_some(true)), name(3)) {
        (Some(false), _) => (prefix(2), Some(OTHER_PROCESS)),
        (Some(true), Some(name)) if NUMBERED_DIRECTORIES.contains(&name) => (prefix(4), None),
        (Some(true), Some(name)) if SYMLINKS.contains(&name) => (prefix(3), Some(SYMLINK)),
        _ => (None, None),
    };
    (prefix.unwrap_or(path), reason)
}

/// The nearest path at or above `path` that the rules did not let the task create.
///
/// This is a guess, so it never leads to `/`, and never makes a directory executable.
fn above_possible_creations<'a>(evaluator: &Evaluator, path: &'a Path, rights: Rights) -> &'a Path {
    let (files, hints) = (evaluator.requested_rules().files(), &evaluator.watched().hints);
    let mut to_create =
        if Rights::ON_FILE.contains(rights) { MAKE_ANY_FILE } else { Rights::MAKE_DIR };
    let mut nearest = path;
    while let Some(directory) = nearest.parent().filter(|directory| directory.parent().is_some())
        && !rights.contains(Rights::EXECUTE)
        && files.allowed(directory).intersects(to_create)
        && hints.mount_containing(nearest).is_none_or(|(point, _)| point != nearest)
    {
        (nearest, to_create) = (directory, Rights::MAKE_DIR);
    }
    nearest
}

/// Writes init's directory in `/proc` as `/proc/self`, since init has another id if the task shares
/// a PID namespace.
pub(super) fn with_proc_self(watched: &AuditContext, path: &Path) -> PathBuf {
    let of_init = watched.hints.init_pid.map(|pid| format!("/proc/{pid}"));
    match of_init.and_then(|directory| path.strip_prefix(directory).ok()) {
        Some(rest) => Path::new("/proc/self").iter().chain(rest).collect(),
        None => path.into(),
    }
}

/// Resolves `/proc/self` as a rule does. The gate cannot, if `/proc` is hidden from the guest.
pub(super) fn with_init_pid(watched: &AuditContext, path: &Path) -> PathBuf {
    match path.strip_prefix("/proc/self").ok().zip(watched.hints.init_pid) {
        Some((rest, pid)) => Path::new(&format!("/proc/{pid}")).iter().chain(rest).collect(),
        None => path.into(),
    }
}

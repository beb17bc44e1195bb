//! Makes relative paths start at the working directory in guests that are built on wasi-libc, such
//! as those in C, Rust and Python.
//!
//! wasi-libc believes that it starts in `/`, and removes the leading slash of an absolute path. It
//! therefore makes the same WASI call for `in.txt` as for `/in.txt`, and no host can tell them
//! apart. It does prefer a preopen named `.` to one named `/`, whereas Go, which reads `PWD`, never
//! uses it. So the working directory is preopened as `.`, and a path that arrives there is taken as
//! absolute or as relative according to the files that exist.
//!
//! This only chooses where the path starts. The policy then decides on the file that it leads to.

use std::path::Path;
use std::sync::{Arc, Once};

use wasmlsm_longpath::lstat;
use wasmlsm_policy::{FileKind, printable};
use wasmtime::WasmBacktrace;

use super::descriptors::{FileGate, PathAt};

/// How many leading components of a path are compared, if both directories have the first one.
const MAX_COMPARED_COMPONENTS: usize = 32;

/// What a call does with its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Read,
    Change,
}

impl FileGate {
    /// Moves a path from the working directory's preopen to that of `/`, if the guest seems to have
    /// written it as an absolute path. Every other path is returned as it is.
    pub(super) fn choose_start<'a>(&self, at: PathAt<'a>, purpose: Purpose) -> PathAt<'a> {
        let (fd, path) = at;
        if !self.is_working_directory(fd) {
            return at;
        }
        let root = self.preopen_names().filter(|(_, name)| *name == "/").map(|(fd, _)| fd).max();
        let is_absolute = |root: &u32| match (self.descriptor(*root), self.descriptor(fd)) {
            _ if self.has_called_chdir.get() => true,
            (Ok(root), Ok(cwd)) => self.seems_absolute(path, &root.path, &cwd.path, purpose),
            _ => false,
        };
        (root.filter(is_absolute).unwrap_or(fd), path)
    }

    fn seems_absolute(&self, path: &str, root: &Path, cwd: &Path, purpose: Purpose) -> bool {
        let first = path.split('/').next().unwrap_or_default();
        if matches!(first, "" | "." | "..") {
            return false;
        }
        let Ok(in_root) = lstat(&root.join(first)) else { return false };
        if lstat(&cwd.join(first)).is_err() {
            return true;
        }
        // A change is never moved out of a directory of `/`. A program that creates or removes
        // `/tmp/x` must not overwrite or remove `tmp/x` in its place.
        let is_absolute = FileKind::from_mode(in_root.st_mode) != FileKind::Regular
            && (purpose == Purpose::Change
                || existing_components(root, path) >= existing_components(cwd, path));
        if [root, cwd].iter().all(|start| lstat(&start.join(path)).is_ok()) {
            static WARNING: Once = Once::new();
            let place = if is_absolute { "`/`" } else { "the working directory" };
            WARNING.call_once(|| {
                self.gate.reporter.print(&format!(
                    "`{}` exists in both `/` and the working directory, and the guest's libc does not \
                     say which it means, so the one in {place} is used; to make paths exact, call \
                     chdir(getenv(\"PWD\")) when the guest starts",
                    printable(path)
                ));
            });
        }
        is_absolute
    }

    /// Notices that the guest has entered its working directory with `chdir`. From then on
    /// wasi-libc makes every path absolute, so nothing needs to be guessed.
    ///
    /// The host sees `chdir` only as a `stat`, which here went from the descriptor `start` to
    /// `path`. The function's name on the stack distinguishes it from any other `stat`.
    pub(super) fn detect_chdir(
        &self,
        start: u32,
        path: &Path,
        stack: &dyn Fn() -> Arc<WasmBacktrace>,
    ) {
        let is_target = |(fd, directory)| self.is_working_directory(fd) && directory == path;
        if !self.has_called_chdir.get()
            && !self.is_working_directory(start)
            && self.preopen_paths().any(is_target)
            && stack().frames().iter().any(|frame| frame.func_name() == Some("chdir"))
        {
            self.has_called_chdir.set(true);
        }
    }
}

/// Counts the leading components of `path` that exist beneath `start`.
fn existing_components(start: &Path, path: &str) -> usize {
    let mut prefix = start.to_owned();
    let exists = |component: &&str| {
        prefix.push(component);
        lstat(&prefix).is_ok()
    };
    path.split('/').take(MAX_COMPARED_COMPONENTS).take_while(exists).count()
}

//! Builds the events for system calls on files.

use std::path::Path;

use libc::c_int;
use rustix::fs::Statx;
use wasmlsm_audit::{Event, Layer, Op, SharedState, Verdict};
use wasmlsm_confine::bpf::failed_calls::PathCall;
use wasmlsm_confine::files::{MAX_INTERPRETERS, Program, interpreter_of};
use wasmlsm_policy::{FileOp, Rights};

use super::CallMapper;
use super::container_root::{Resolved, Viewpoint};
use super::file_call::FileCall;
use super::table::Action;

/// The kernel reads a file in order to execute it.
const RIGHTS_TO_EXECUTE: Rights = Rights::READ.union(Rights::EXECUTE);

impl CallMapper {
    /// Returns the denial that has made `call` fail with `error`, if one of our mounts has caused
    /// it. The other denials have their own reports, from Landlock or the BPF LSM.
    pub fn map_failed_call(
        &self,
        call: &PathCall,
        pid: u32,
        error: c_int,
        state: &SharedState,
    ) -> Option<Event> {
        if self.wasm_pid == Some(pid) && error != libc::EROFS {
            return None;
        }
        let mut call = FileCall::resolve(call, pid, &self.root)?;
        let is_covered = self.is_covered(&call);
        let operation = match error {
            _ if is_covered => self.covered_operation(&mut call),
            libc::EROFS => call.operation(self.evaluator()),
            libc::EXDEV if self.crosses_only_our_mounts(&call) => call.operation(self.evaluator()),
            _ => None,
        };
        let event = self.operations.map_file(operation?, Some(error), state).0?;
        let layer =
            event.layer.map(|layer| if layer == Layer::Kernel { layer } else { Layer::Mounts });
        // Only `EROFS` is a denial even if the rules allow the call.
        (error == libc::EROFS || layer == Some(Layer::Mounts))
            .then(|| with_action(Event { layer, ..event }, call.action))
    }

    /// Passes the events for `call` to `each`, before the kernel has begun that call.
    pub(super) fn map_observed_call(
        &self,
        call: &PathCall,
        pid: u32,
        state: &SharedState,
        mut each: impl FnMut(Event),
    ) {
        let Some(mut file_call) = FileCall::resolve(call, pid, &self.root) else { return };
        let action = file_call.action;
        let mut map = |operation| {
            self.map_observed(operation, state).for_each(|event| each(with_action(event, action)));
        };
        if self.is_covered(&file_call) {
            return self.covered_operation(&mut file_call).into_iter().for_each(map);
        }
        // No rule can make a move between two volumes work, so none should be learned from it.
        if self.compare_directories(&file_call, |status| status.stx_mnt_id) == Some(false)
            && !self.crosses_only_our_mounts(&file_call)
        {
            return;
        }
        let Some(operation) = file_call.operation(self.evaluator()) else {
            return self.note_if_missing(file_call);
        };
        if action != Action::Execute {
            return map(operation);
        }
        let viewpoint = Viewpoint { root: &call.root, pid };
        let files = self.files_to_execute(operation.path(), viewpoint, &call.paths[0].0);
        for path in &files {
            self.map_observed(FileOp::Use { path, rights: RIGHTS_TO_EXECUTE }, state)
                .for_each(&mut each);
        }
    }

    /// Returns the denials that keep `program` from being exec'd.
    pub fn map_refused_program(&self, program: &Program) -> Vec<Event> {
        let operations =
            program.files().map(|path| FileOp::Use { path, rights: RIGHTS_TO_EXECUTE });
        let events =
            operations.flat_map(|operation| self.map_observed(operation, &SharedState::default()));
        events.filter(|event| event.verdict == Some(Verdict::Denied)).collect()
    }

    /// Returns the denial for an exec of `path`, if that was not found because a mount covers it.
    pub fn map_missing_program(&self, path: &Path) -> Option<Event> {
        let (root, arguments) = ("/".into(), Default::default());
        let paths = vec![("/".into(), path.into())];
        let call = PathCall { number: libc::SYS_execve, arguments, root, paths };
        self.map_failed_call(&call, 0, libc::ENOENT, &SharedState::default())
    }

    /// The events for an operation whose result is not known yet, and follows from the rules.
    fn map_observed(
        &self,
        operation: FileOp<'_>,
        state: &SharedState,
    ) -> impl Iterator<Item = Event> + use<> {
        let is_denied =
            self.evaluator().evaluate_file(operation, &|_| true).verdict == Verdict::Denied;
        let (event, taint) =
            self.operations.map_file(operation, is_denied.then_some(libc::EACCES), state);
        let events = event.into_iter().chain(taint);
        events.map(move |event| match is_denied {
            true => event,
            false => Event { layer: Some(Layer::Seccomp), ..event },
        })
    }

    /// If the task goes on to create a file that it has found missing, the same call needs a rule in
    /// the next run.
    fn note_if_missing(&self, mut call: FileCall) {
        if call.file.kind.is_none() && matches!(call.action, Action::Open | Action::Remove) {
            call.assume_file_exists();
            let operation = call.operation(self.evaluator());
            let needs_file = |operation: &FileOp| !matches!(operation, FileOp::Create { .. });
            operation
                .filter(needs_file)
                .into_iter()
                .for_each(|operation| self.operations.note_missing(operation));
        }
    }

    /// The program at `path` and its interpreters, which Landlock checks one by one.
    fn files_to_execute(
        &self,
        path: &Path,
        viewpoint: Viewpoint<'_>,
        cwd: &Path,
    ) -> Vec<std::path::PathBuf> {
        let (mut files, mut next) = (Vec::new(), Some(path.to_owned()));
        while let Some(path) = next.filter(|_| files.len() <= MAX_INTERPRETERS) {
            let Some(file) = self.root.open_executable(&path) else { break };
            files.push(path);
            let interpreter = interpreter_of(&file);
            let resolved =
                interpreter.and_then(|name| self.root.resolve(viewpoint, cwd, &name, true));
            next = resolved.map(|resolved| resolved.path);
        }
        files
    }

    fn is_covered(&self, call: &FileCall) -> bool {
        let mut files = [&call.file].into_iter().chain(&call.destination);
        files.any(|file| self.evaluator().files().is_covered(&file.path))
    }

    /// What `call` would do if no mount covered its file.
    fn covered_operation<'a>(&self, call: &'a mut FileCall) -> Option<FileOp<'a>> {
        let was_found = call.file.kind.is_some();
        call.assume_file_exists();
        let path = &*call.file.path;
        match call.action {
            Action::Lookup if was_found || is_process_symlink(path) => None,
            Action::Execute => Some(FileOp::Use { path, rights: RIGHTS_TO_EXECUTE }),
            _ => call
                .operation(self.evaluator())
                .or(Some(FileOp::Use { path, rights: Rights::READ })),
        }
    }

    /// Whether `call` moves a file within one file system, but between two of the mounts that we
    /// have made for writable paths.
    fn crosses_only_our_mounts(&self, call: &FileCall) -> bool {
        let write_root = |file: &Resolved| {
            self.evaluator().files().write_root(file.path.parent()?).map(Path::to_owned)
        };
        call.destination.as_ref().is_some_and(|to| write_root(&call.file) != write_root(to))
            && self.compare_directories(call, |status| (status.stx_dev_major, status.stx_dev_minor))
                == Some(true)
    }

    /// For a rename or a hard link, whether its two directories have the same `property`.
    fn compare_directories<T: PartialEq>(
        &self,
        call: &FileCall,
        property: impl Fn(Statx) -> T,
    ) -> Option<bool> {
        let property_of = |file: &Resolved| self.root.status(file.path.parent()?).map(&property);
        Some(property_of(call.destination.as_ref()?)? == property_of(&call.file)?)
    }
}

/// Whether `path` is one of the symlinks that lead out of a process's directory in `/proc`. glibc
/// reads `exe` whenever a static program starts, which is no reason for a rule.
fn is_process_symlink(path: &Path) -> bool {
    path.parent().and_then(Path::parent) == Some(Path::new("/proc"))
        && ["exe", "cwd", "root"].iter().any(|name| path.ends_with(name))
}

/// The rules treat a file's mode and owner like its times, but a record should tell them apart.
fn with_action(event: Event, action: Action) -> Event {
    match (action, event.op) {
        (Action::SetAttributes, Op::SetTimes) => Event { op: Op::SetAttributes, ..event },
        _ => event,
    }
}

//! A temporary directory tree, and helpers to build a gate for it and read the gate's events.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::{NamedTempFile, TempDir};
use wasmlsm_audit::Event;
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{AuditContext, FileAccess, FileKind, LogMode, Policy, Preopen, Rights};
use wasmtime::{Store, WasmBacktrace};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use crate::gate::{FileCall, FileGate, OpenRequest};
use crate::lookup::Resolver;
use crate::{Functions, Gate, Reporter};

/// The descriptor under which [`Fixture::preopen`] opens the tree.
pub const ROOT_FD: u32 = 3;

pub const READ: OpenRequest = OpenRequest {
    follow: true,
    create: false,
    exclusive: false,
    truncate: false,
    directory: false,
    read: true,
    write: false,
    append: false,
};
pub const WRITE: OpenRequest = OpenRequest { read: false, write: true, ..READ };

/// A tree with the files `public/file` and `secret/key`, and a file that collects events.
pub struct Fixture {
    pub root: PathBuf,
    event_log: NamedTempFile,
    _directory: TempDir,
}

/// The inputs of a gate. The default allows nothing.
#[derive(Default)]
pub struct GateConfig {
    pub policy: Policy,
    pub files: FileAccess,
    pub watched: AuditContext,
    pub functions: Functions,
    pub resolver: Option<Resolver>,
}

impl Fixture {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let root = directory.path().canonicalize().unwrap();
        for file in ["public/file", "secret/key"].map(|file| root.join(file)) {
            fs::create_dir(file.parent().unwrap()).unwrap();
            fs::write(file, "content").unwrap();
        }
        Self { root, event_log: NamedTempFile::new().unwrap(), _directory: directory }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    /// File rules that give these rights on these directories of the tree.
    pub fn allow(&self, rules: &[(&str, Rights)]) -> FileAccess {
        let mut files = FileAccess::default();
        for (directory, rights) in rules {
            files.allow(&self.path(directory), FileKind::Dir, *rights);
        }
        files
    }

    pub fn gate(&self, config: GateConfig) -> Gate {
        let policy = Policy { log: LogMode::Node, ..config.policy };
        let reporter = Reporter::new(&policy, Some(self.event_log.reopen().unwrap()));
        let evaluator = Evaluator::new(&policy, config.files, config.watched);
        Gate::with_evaluator(evaluator, config.functions, config.resolver, reporter)
    }

    /// The gate state of an instance that has the tree open as [`ROOT_FD`].
    pub fn preopen(&self, gate: impl Into<Arc<Gate>>) -> FileGate {
        let mut instance = FileGate::new(gate.into());
        instance.record_preopen(ROOT_FD, &Preopen::new(Path::new("/"), &self.root), "/");
        instance
    }

    /// Does the same as [`Self::preopen`] with a gate that has only the rules in `files`.
    pub fn instance(&self, files: FileAccess) -> FileGate {
        self.preopen(self.gate(GateConfig { files, ..GateConfig::default() }))
    }

    /// The events that the audit recorder would have received so far.
    pub fn events(&self) -> Vec<Event> {
        let lines = fs::read_to_string(self.event_log.path()).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn policy(yaml: &str) -> Policy {
    document::parse("test.yaml", yaml, Format::Yaml, Some(Path::new("/"))).unwrap()
}

fn empty_stack() -> Arc<WasmBacktrace> {
    WasmBacktrace::force_capture(Store::<()>::default()).into()
}

/// A file call from `instance`, with no Wasm function on the stack.
pub fn call(instance: &FileGate) -> FileCall<'_> {
    FileCall { files: instance, stack: &empty_stack }
}

/// Checks an open beneath [`ROOT_FD`], and returns the path that the permit is for.
pub fn open(instance: &FileGate, path: &str, request: OpenRequest) -> Result<PathBuf, ErrorCode> {
    call(instance).route_and_check_open((ROOT_FD, path), request).map(|(_, permit, _)| permit.path)
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

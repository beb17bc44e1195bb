//! Runs `ctr`'s default OCI spec, with a test's changes, under both runtimes.

use std::fs;
use std::sync::OnceLock;

use serde_json::{Value, json};
use wasmlsm_e2e::differential::{self, IMAGE, RUNC, RUNTIMES, UNCONFINED};
use wasmlsm_e2e::{Outcome, TempTree, eventually, node, paths, run, run_ok};

const ID: &str = "task-compared";

/// Starts containerd and imports the image.
pub fn ensure_ready() {
    default_spec();
}

fn default_spec() -> Value {
    static SPEC: OnceLock<Value> = OnceLock::new();
    let make = || {
        node::ensure_ready();
        run_ok(&format!("ctr image import {}", differential::prepare()));
        run_ok(&format!("ctr container create --annotation {UNCONFINED} {IMAGE} {ID} /observe"));
        let spec = run_ok(&format!("ctr container info --spec {ID}"));
        run_ok(&format!("ctr container delete {ID}"));
        serde_json::from_str(&spec).unwrap()
    };
    SPEC.get_or_init(make).clone()
}

/// A root file system that is bind-mounted over itself. Dropping it unmounts it.
struct RootMount(TempTree);

impl Drop for RootMount {
    fn drop(&mut self) {
        run(["umount".as_ref(), self.0.root().as_os_str()]);
    }
}

/// Deletes the task even if the test fails, since the next test uses the same id.
struct TaskGuard;

impl Drop for TaskGuard {
    fn drop(&mut self) {
        eventually("the task is deleted", || {
            let deleted = run(["ctr", "task", "delete", "--force", ID]);
            deleted.status == 0 || deleted.stderr.contains("not found")
        });
        run(["ctr", "container", "delete", ID]);
    }
}

/// An OCI spec, and the files to create in its root file system.
#[derive(Clone)]
pub struct Spec {
    pub json: Value,
    files: String,
}

impl Spec {
    /// Creates a spec that runs `/observe` and then each of the shell `commands`.
    pub fn observing(commands: &[&str]) -> Self {
        let spec = Self { json: default_spec(), files: String::new() };
        spec.set("/process/args", json!([&["/observe"], commands].concat()))
    }

    /// Sets the value at the JSON `pointer`.
    pub fn set(mut self, pointer: &str, value: Value) -> Self {
        *self.value_at(pointer) = value;
        self
    }

    /// Appends `value` to the list at the JSON `pointer`, creating the list if needed.
    pub fn push(mut self, pointer: &str, value: Value) -> Self {
        match self.value_at(pointer) {
            Value::Array(list) => list.push(value),
            absent => *absent = json!([value]),
        }
        self
    }

    fn value_at(&mut self, pointer: &str) -> &mut Value {
        pointer.split('/').skip(1).fold(&mut self.json, |value, key| &mut value[key])
    }

    /// Adds a mount, whose `options` are separated by commas.
    pub fn mount(
        self,
        kind: &str,
        source: impl AsRef<std::path::Path>,
        destination: &str,
        options: &str,
    ) -> Self {
        let options = Vec::from_iter(options.split_terminator(','));
        self.push("/mounts", json!({ "type": kind, "source": source.as_ref(), "destination": destination, "options": options }))
    }

    /// Sets additional files for the root file system, in the syntax of [`TempTree::new`].
    pub fn files(self, files: &str) -> Self {
        Self { files: files.into(), ..self }
    }

    /// Creates a root file system and writes the spec. Returns the root and the flags for `ctr
    /// run`.
    fn write(&self, runtime: &str) -> (RootMount, String) {
        let root = TempTree::with_guests(&format!("bin/ etc/ {}", self.files));
        fs::copy(paths::tool("busybox/bin/busybox"), root.path("bin/sh")).unwrap();
        fs::copy(paths::repository().join("test/guests/observe.sh"), root.path("observe")).unwrap();
        fs::copy("/run/passwd", root.path("etc/passwd")).unwrap();
        // The root must be a mount point, as a snapshot is, because runc changes the propagation of
        // the mount that contains it.
        run_ok(&format!("mount --bind {0} {0}", root.root().display()));
        let spec = self.clone().set("/root/path", json!(root.root()));
        fs::write("/run/compared.json", spec.json.to_string()).unwrap();
        // runc needs a flag to use systemd, whereas wasmlsm decides from the form of the cgroup
        // path.
        let driver = match spec.json["linux"]["cgroupsPath"].as_str() {
            Some(path) if runtime == RUNC && path.contains(':') => {
                format!("--runc-systemd-cgroup --cgroup {path} ")
            }
            _ => String::new(),
        };
        (RootMount(root), format!("{driver}--runtime {runtime} --config /run/compared.json {ID}"))
    }

    /// Runs the spec under runc, and then under wasmlsm.
    pub fn run(&self) -> [Outcome; 2] {
        RUNTIMES.map(|runtime| self.run_under(runtime))
    }

    pub fn run_under(&self, runtime: &str) -> Outcome {
        let (_root, flags) = self.write(runtime);
        run(format!("ctr run --rm {flags}").split(' '))
    }

    /// Under each runtime, starts a task that sleeps and calls `action` with its id.
    pub fn while_running<T>(&self, action: impl Fn(&str) -> T) -> [T; 2] {
        RUNTIMES.map(|runtime| self.while_running_under(runtime, &action))
    }

    pub fn while_running_under<T>(&self, runtime: &str, action: impl Fn(&str) -> T) -> T {
        let sleeping = self.clone().set("/process/args", json!(["/probe", "sleep 1000"]));
        let (_root, flags) = sleeping.write(runtime);
        let _task = TaskGuard;
        run_ok(&format!("ctr run --detach --null-io {flags}"));
        action(ID)
    }

    /// Under each runtime, execs `args` in a running task. `flags` are passed to `ctr task exec`.
    pub fn exec(&self, flags: &str, args: &[&str]) -> [Outcome; 2] {
        self.while_running(|id| {
            let line = format!("ctr task exec --exec-id more {flags} {id}");
            run(line.split_whitespace().chain(args.iter().copied()))
        })
    }
}

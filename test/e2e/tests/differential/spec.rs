//! The spec that `ctr` makes, with a test's changes, under both runtimes.

use std::fs;
use std::sync::OnceLock;

use serde_json::{Value, json};
use wasmlsm_e2e::differential::{self, IMAGE, RUNC, RUNTIMES, UNCONFINED};
use wasmlsm_e2e::{Outcome, Tree, eventually, must, node, paths, run};

const ID: &str = "task-compared";

/// Starts containerd, with the image.
pub fn ready() {
    default_spec();
}

fn default_spec() -> Value {
    static SPEC: OnceLock<Value> = OnceLock::new();
    let make = || {
        node::ready();
        must(&format!("ctr image import {}", differential::prepare()));
        must(&format!("ctr container create --annotation {UNCONFINED} {IMAGE} {ID} /observe"));
        let spec = must(&format!("ctr container info --spec {ID}"));
        must(&format!("ctr container delete {ID}"));
        serde_json::from_str(&spec).unwrap()
    };
    SPEC.get_or_init(make).clone()
}

struct Root(Tree);

impl Drop for Root {
    fn drop(&mut self) {
        run(["umount".as_ref(), self.0.root().as_os_str()]);
    }
}

/// Deletes the task even if the test fails, since the next test uses the same id.
struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        eventually("the task is deleted", || {
            let deleted = run(["ctr", "task", "delete", "--force", ID]);
            deleted.status == 0 || deleted.stderr.contains("not found")
        });
        run(["ctr", "container", "delete", ID]);
    }
}

/// A spec, and what its root file system starts with.
#[derive(Clone)]
pub struct Spec {
    pub json: Value,
    files: String,
}

impl Spec {
    /// One that runs `/observe`, and after that each of the shell `commands`.
    pub fn observing(commands: &[&str]) -> Self {
        let spec = Self { json: default_spec(), files: String::new() };
        spec.set("/process/args", json!([&["/observe"], commands].concat()))
    }

    /// With `value` at the JSON `pointer`.
    pub fn set(mut self, pointer: &str, value: Value) -> Self {
        *self.at(pointer) = value;
        self
    }

    /// With `value` at the end of the list at `pointer`.
    pub fn push(mut self, pointer: &str, value: Value) -> Self {
        match self.at(pointer) {
            Value::Array(list) => list.push(value),
            absent => *absent = json!([value]),
        }
        self
    }

    fn at(&mut self, pointer: &str) -> &mut Value {
        pointer.split('/').skip(1).fold(&mut self.json, |value, key| &mut value[key])
    }

    /// With a further mount, whose `options` are separated by commas.
    pub fn mount(
        self,
        kind: &str,
        source: impl AsRef<std::path::Path>,
        at: &str,
        options: &str,
    ) -> Self {
        let options = Vec::from_iter(options.split_terminator(','));
        self.push("/mounts", json!({ "type": kind, "source": source.as_ref(), "destination": at, "options": options }))
    }

    /// With more in its root, in the words of [`Tree::new`].
    pub fn files(self, files: &str) -> Self {
        Self { files: files.into(), ..self }
    }

    /// Writes the spec, with a new root, and returns that with the flags of `ctr run`.
    fn write(&self, runtime: &str) -> (Root, String) {
        let root = Tree::with_guests(&format!("bin/ etc/ {}", self.files));
        fs::copy(paths::tool("busybox/bin/busybox"), root.path("bin/sh")).unwrap();
        fs::copy(paths::repository().join("test/guests/observe.sh"), root.path("observe")).unwrap();
        fs::copy("/run/passwd", root.path("etc/passwd")).unwrap();
        // A snapshot is a mount of its own, and runc changes the propagation of the root's mount.
        must(&format!("mount --bind {0} {0}", root.root().display()));
        let spec = self.clone().set("/root/path", json!(root.root()));
        fs::write("/run/compared.json", spec.json.to_string()).unwrap();
        // runc must be told to use systemd, and wasmlsm goes by the form of the path.
        let driver = match spec.json["linux"]["cgroupsPath"].as_str() {
            Some(path) if runtime == RUNC && path.contains(':') => {
                format!("--runc-systemd-cgroup --cgroup {path} ")
            }
            _ => String::new(),
        };
        (Root(root), format!("{driver}--runtime {runtime} --config /run/compared.json {ID}"))
    }

    /// Runs it under runc, and then under wasmlsm.
    pub fn run(&self) -> [Outcome; 2] {
        RUNTIMES.map(|runtime| self.run_under(runtime))
    }

    pub fn run_under(&self, runtime: &str) -> Outcome {
        let (_root, flags) = self.write(runtime);
        run(format!("ctr run --rm {flags}").split(' '))
    }

    /// Under each runtime, starts a task that sleeps and calls `act` with its id.
    pub fn while_running<T>(&self, act: impl Fn(&str) -> T) -> [T; 2] {
        RUNTIMES.map(|runtime| self.while_running_under(runtime, &act))
    }

    pub fn while_running_under<T>(&self, runtime: &str, act: impl Fn(&str) -> T) -> T {
        let sleeping = self.clone().set("/process/args", json!(["/probe", "sleep 1000"]));
        let (_root, flags) = sleeping.write(runtime);
        let _task = Running;
        must(&format!("ctr run --detach --null-io {flags}"));
        act(ID)
    }

    /// Under each runtime, runs `words` as a further process. `flags` are those of `ctr task exec`.
    pub fn exec(&self, flags: &str, words: &[&str]) -> [Outcome; 2] {
        self.while_running(|id| {
            let line = format!("ctr task exec --exec-id more {flags} {id}");
            run(line.split_whitespace().chain(words.iter().copied()))
        })
    }
}

//! A builder for `ctr run` commands.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use crate::{Outcome, Session, command, node, run, run_ok};

/// The name under which containerd knows the wasmlsm runtime.
pub const RUNTIME: &str = "io.containerd.wasmlsm.v1";

/// A build of the probe: a Wasm module, a component for WASI 0.2 or for WASI 0.3, or a native program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Guest {
    Module,
    Component,
    P3,
    Native,
}

impl Guest {
    /// Every build.
    pub const ALL: Guests = Guests(&[Self::Module, Self::Component, Self::P3, Self::Native]);
    /// The Wasm builds. Their calls pass through the gate, which is the policy check in front of
    /// each WASI call.
    pub const WASM: Guests = Guests(&[Self::Module, Self::Component, Self::P3]);
    /// The Wasm builds that can use the network.
    pub const COMPONENTS: Guests = Guests(&[Self::Component, Self::P3]);

    /// Returns the path of this build in the image.
    pub fn path(self) -> &'static str {
        match self {
            Self::Module => "/probe.wasm",
            Self::Component => "/component.wasm",
            Self::P3 => "/p3.wasm",
            Self::Native => "/probe",
        }
    }
}

/// Builds of the probe for a test to loop over.
///
/// Kernels with the BPF LSM run under slow emulation. There the WASI 0.2 component stands in for
/// the WASI 0.3 one, which makes the same system calls, except under `hack/soak`.
#[derive(Debug, Clone, Copy)]
pub struct Guests(pub &'static [Guest]);

impl IntoIterator for Guests {
    type Item = Guest;
    type IntoIter = std::vec::IntoIter<Guest>;

    fn into_iter(self) -> Self::IntoIter {
        let mut guests = self.0.to_vec();
        guests.retain(|guest| *guest != Guest::P3 || !node::has_bpf() || node::is_soak());
        guests.into_iter()
    }
}

type SpecEdit = Box<dyn Fn(&mut Value)>;

/// A task that has not been run yet.
pub struct Task {
    /// The id of the task's container.
    pub id: String,
    entrypoint: String,
    /// Either an image name, or `--rootfs` and a directory.
    root: Vec<String>,
    flags: Vec<String>,
    edit: Option<SpecEdit>,
}

impl Task {
    /// Creates a task that runs `guest` from the image [`node::PROBES`].
    pub fn new(guest: Guest) -> Self {
        Self::from_entrypoint(guest.path())
    }

    /// Creates a task that runs `entrypoint` in the image [`node::PROBES`].
    pub fn from_entrypoint(entrypoint: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        node::ensure_ready();
        let id = format!("task-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let flags = vec!["--runtime".into(), RUNTIME.into()];
        Self {
            id,
            entrypoint: entrypoint.into(),
            root: vec![node::PROBES.into()],
            flags,
            edit: None,
        }
    }

    /// Uses the image `name` instead of the default one.
    pub fn image(self, name: &str) -> Self {
        Self { root: vec![name.into()], ..self }
    }

    /// Uses `directory` as the root file system instead of an image.
    pub fn rootfs(self, directory: &Path) -> Self {
        Self { root: vec!["--rootfs".into(), directory.display().to_string()], ..self }
    }

    /// Adds flags for `ctr run`, which are split at whitespace.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(String::from));
        self
    }

    /// Adds an annotation with the full name `key`.
    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.flags.extend(["--annotation".into(), format!("{key}={value}")]);
        self
    }

    /// Adds the annotation `wasmlsm.io/KEY`.
    pub fn with(self, key: &str, value: &str) -> Self {
        self.annotation(&format!("wasmlsm.io/{key}"), value)
    }

    /// Adds a bind mount that is writable in the OCI spec.
    pub fn mount(self, source: impl AsRef<Path>, destination: &str) -> Self {
        self.flags(&format!(
            "--mount type=bind,src={},dst={destination},options=rbind:rw",
            source.as_ref().display()
        ))
    }

    /// Adds a bind mount that is read-only in the OCI spec.
    pub fn mount_read_only(self, source: impl AsRef<Path>, destination: &str) -> Self {
        self.flags(&format!(
            "--mount type=bind,src={},dst={destination},options=rbind:ro",
            source.as_ref().display()
        ))
    }

    /// Edits the OCI spec, for settings that `ctr` has no flag for. The task must also use
    /// [`Self::rootfs`].
    pub fn edit_spec(self, edit: impl Fn(&mut Value) + 'static) -> Self {
        Self { edit: Some(Box::new(edit)), ..self }
    }

    fn ctr_args(&self, action: &str, arguments: &[&str]) -> Vec<String> {
        let ctr =
            |action: &str| format!("ctr {action}").split(' ').map(String::from).collect::<Vec<_>>();
        let mut operands =
            [&self.flags[..], &self.root, &[self.id.clone(), self.entrypoint.clone()]].concat();
        operands.extend(arguments.iter().map(|argument| (*argument).into()));
        let Some(edit) = &self.edit else { return [ctr(action), operands].concat() };

        run([ctr("container create"), operands].concat()).ok();
        let mut spec =
            serde_json::from_str(&run_ok(&format!("ctr container info --spec {}", self.id)))
                .unwrap();
        run_ok(&format!("ctr container delete {}", self.id));
        edit(&mut spec);
        let file = format!("/run/spec-{}.json", self.id);
        std::fs::write(&file, spec.to_string()).unwrap();
        ctr(&format!("{action} --runtime {RUNTIME} --config {file} {}", self.id))
    }

    /// Returns the full `ctr run --rm` command line, for a test that spawns it itself.
    pub fn command_line(&self, arguments: &[&str]) -> Vec<String> {
        self.ctr_args("run --rm", arguments)
    }

    /// Starts the task in the background, with `flags` instead of the usual `--rm`.
    pub fn detach(&self, flags: &str, arguments: &[&str]) -> Outcome {
        run(self.ctr_args(format!("run --detach {flags}").trim(), arguments))
    }

    /// Runs the task and waits for it to exit.
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        run(self.command_line(arguments))
    }

    /// Asserts that Create fails with `message` and that the guest never runs.
    #[track_caller]
    pub fn assert_refused(&self, message: &str) {
        let outcome = self.run(&["say ran"]);
        outcome.assert_fails_with("failed to create shim task").assert_stderr_has(message);
        assert_eq!(outcome.stdout, "");
    }

    /// Starts the probe, and waits until it answers.
    #[track_caller]
    pub fn start(&self) -> Session {
        let mut session = self.launch();
        session.expect("say ready -> ok ready");
        session
    }

    /// Starts the task with piped stdin and stdout, without waiting for the guest to run.
    pub fn launch(&self) -> Session {
        self.launch_with(&[])
    }

    /// Like [`Self::launch`], for a program that takes `arguments`.
    pub fn launch_with(&self, arguments: &[&str]) -> Session {
        let id = self.id.clone();
        Session::new(&self.id, command(self.command_line(arguments)), move || {
            drop(run(["ctr", "task", "kill", "-s", "KILL", &id]))
        })
    }
}

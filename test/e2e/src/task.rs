//! A `ctr run` that is being put together.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use crate::{Outcome, Session, command, must, node, run};

/// The runtime's name.
pub const RUNTIME: &str = "io.containerd.wasmlsm.v1";

/// A build of the probe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Guest {
    Module,
    Component,
    Native,
}

impl Guest {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Module, Self::Component, Self::Native];
    /// Those that pass the gate.
    pub const WASM: [Self; 2] = [Self::Module, Self::Component];

    /// Where it is in the image.
    pub fn path(self) -> &'static str {
        match self {
            Self::Module => "/probe.wasm",
            Self::Component => "/component.wasm",
            Self::Native => "/probe",
        }
    }
}

type Edit = Box<dyn Fn(&mut Value)>;

/// A task that has not been run yet.
pub struct Task {
    /// Its container's id.
    pub id: String,
    entrypoint: String,
    /// An image, or `--rootfs` and a folder.
    root: Vec<String>,
    flags: Vec<String>,
    edit: Option<Edit>,
}

impl Task {
    /// `guest`, from the image of all probes.
    pub fn new(guest: Guest) -> Self {
        Self::of(guest.path())
    }

    /// `entrypoint`, from the image of all probes.
    pub fn of(entrypoint: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        node::ready();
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

    /// From another image.
    pub fn image(self, name: &str) -> Self {
        Self { root: vec![name.into()], ..self }
    }

    /// From a folder.
    pub fn rootfs(self, folder: &Path) -> Self {
        Self { root: vec!["--rootfs".into(), folder.display().to_string()], ..self }
    }

    /// With more flags of `ctr run`, split at spaces.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(String::from));
        self
    }

    /// With any annotation.
    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.flags.extend(["--annotation".into(), format!("{key}={value}")]);
        self
    }

    /// With the annotation `wasmlsm.io/KEY`.
    pub fn with(self, key: &str, value: &str) -> Self {
        self.annotation(&format!("wasmlsm.io/{key}"), value)
    }

    /// With a volume that the spec lets it write to.
    pub fn mount(self, source: impl AsRef<Path>, at: &str) -> Self {
        self.flags(&format!(
            "--mount type=bind,src={},dst={at},options=rbind:rw",
            source.as_ref().display()
        ))
    }

    /// With a volume that the spec makes read-only.
    pub fn mount_read_only(self, source: impl AsRef<Path>, at: &str) -> Self {
        self.flags(&format!(
            "--mount type=bind,src={},dst={at},options=rbind:ro",
            source.as_ref().display()
        ))
    }

    /// With a change to its spec that `ctr` has no flag for. It needs [`Self::rootfs`].
    pub fn edit_spec(self, edit: impl Fn(&mut Value) + 'static) -> Self {
        Self { edit: Some(Box::new(edit)), ..self }
    }

    fn words(&self, action: &str, arguments: &[&str]) -> Vec<String> {
        let ctr =
            |action: &str| format!("ctr {action}").split(' ').map(String::from).collect::<Vec<_>>();
        let mut rest =
            [&self.flags[..], &self.root, &[self.id.clone(), self.entrypoint.clone()]].concat();
        rest.extend(arguments.iter().map(|argument| (*argument).into()));
        let Some(edit) = &self.edit else { return [ctr(action), rest].concat() };

        run([ctr("container create"), rest].concat()).ok();
        let mut spec =
            serde_json::from_str(&must(&format!("ctr container info --spec {}", self.id))).unwrap();
        must(&format!("ctr container delete {}", self.id));
        edit(&mut spec);
        let file = format!("/run/spec-{}.json", self.id);
        std::fs::write(&file, spec.to_string()).unwrap();
        ctr(&format!("{action} --runtime {RUNTIME} --config {file} {}", self.id))
    }

    /// The whole command line, for a test that runs it itself.
    pub fn command_line(&self, arguments: &[&str]) -> Vec<String> {
        self.words("run --rm", arguments)
    }

    /// Starts it in the background, with `flags` in place of the usual `--rm`.
    pub fn detach(&self, flags: &str, arguments: &[&str]) -> Outcome {
        run(self.words(format!("run --detach {flags}").trim(), arguments))
    }

    /// Runs it to its end.
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        run(self.command_line(arguments))
    }

    /// Asserts that Create fails with `message`.
    #[track_caller]
    pub fn refused(&self, message: &str) {
        let outcome = self.run(&["say ran"]);
        outcome.fails("failed to create shim task").says(message);
        assert_eq!(outcome.stdout, "");
    }

    /// Starts the probe, and waits until it answers.
    #[track_caller]
    pub fn start(&self) -> Session {
        let mut session = self.launch();
        session.expect("say ready -> ok ready");
        session
    }

    /// Starts it, with its stdin and stdout in our hands.
    pub fn launch(&self) -> Session {
        let id = self.id.clone();
        Session::new(&self.id, command(self.command_line(&[])), move || {
            drop(run(["ctr", "task", "kill", "-s", "KILL", &id]))
        })
    }
}

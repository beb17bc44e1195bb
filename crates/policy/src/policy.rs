//! A policy: the rules from every source, added up.

use serde::{Deserialize, Serialize};

use crate::rule::{Action, DevRule, FileRule, IpcRule, NetRule, Rule, Text};
use crate::{Capabilities, Ceiling};

/// All that a task's annotations, or one document, ask for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// What other tasks' IPC rules call this task.
    pub name: Option<String>,
    /// What may be done.
    pub allow: Rules,
    /// Exceptions, which beat any allow.
    pub deny: Rules,
    /// The most that the process keeps; `None` leaves it the spec's.
    pub capabilities: Option<Capabilities>,
    /// Whether sockets other than TCP, UDP and unix ones may be made, as under `container`.
    pub every_socket: bool,
    /// When the task is registered with the BPF LSM.
    pub bpf: BpfMode,
    /// Where warnings and denials go.
    pub log: LogMode,
    /// Whether the task has any annotation of ours.
    pub annotated: bool,
    /// A file of the container with more TLS roots than the node's.
    pub ca_file: Option<String>,
    /// Whether the node refuses a native entrypoint.
    pub wasm_only: bool,
    /// What its rules must stay within. Their denies are among its own.
    pub ceilings: Vec<Ceiling>,
}

/// Rules of each kind.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Rules {
    pub fs: Vec<FileRule>,
    pub net: Vec<NetRule>,
    pub dev: Vec<DevRule>,
    pub ipc: Vec<IpcRule>,
}

/// The `bpf` annotation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BpfMode {
    /// Register the task when a rule gains from it.
    #[default]
    Auto,
    /// Register it, or refuse it.
    Required,
    /// Never register it.
    Off,
}

/// The `log` annotation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogMode {
    /// To the node's log and the task's stderr.
    #[default]
    Stderr,
    /// To the node's log alone.
    Node,
}

impl Rules {
    /// How many rules there are.
    pub fn len(&self) -> usize {
        self.fs.len() + self.net.len() + self.dev.len() + self.ipc.len()
    }

    /// Whether there is no rule.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn add(&mut self, more: Self) {
        self.fs.extend(more.fs);
        self.net.extend(more.net);
        self.dev.extend(more.dev);
        self.ipc.extend(more.ipc);
    }
}

impl Policy {
    /// The names of the policies that are built in.
    pub const BUILT_IN: [&str; 2] = ["none", "container"];

    /// The built-in policy called `name`.
    pub fn built_in(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "none" => Some(Self::default()),
            "container" => Some(Self {
                allow: Rules {
                    fs: vec![FileRule::parse(Text::new("/:*")).ok()?],
                    net: [Action::Connect, Action::Bind].map(NetRule::everywhere).into(),
                    ..Rules::default()
                },
                every_socket: true,
                ..Self::default()
            }),
            _ => None,
        }
    }

    /// All of it that is not a rule.
    pub(crate) fn settings(&self) -> Self {
        Self {
            bpf: self.bpf,
            log: self.log,
            annotated: self.annotated,
            ca_file: self.ca_file.clone(),
            ..Self::default()
        }
    }

    /// Adds the rules of `more`. Its name, if it has one, replaces this one's.
    pub(crate) fn add(&mut self, more: Self) {
        self.name = more.name.or(self.name.take());
        self.allow.add(more.allow);
        self.deny.add(more.deny);
        self.every_socket |= more.every_socket;
        self.capabilities = match (self.capabilities, more.capabilities) {
            (Some(own), Some(other)) => Some(Capabilities(own.0 & other.0)),
            (own, other) => own.or(other),
        };
    }
}

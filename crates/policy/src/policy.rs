//! A policy: the rules from every source, added up.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::rule::{Action, DevRule, FileRule, IpcRule, NetRule, Rule, Text};
use crate::{Capabilities, Ceiling, When};

/// All that a task's annotations, or one document, ask for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// What other tasks' IPC rules call this task.
    pub name: Option<String>,
    /// What may be done.
    pub allow: Rules,
    /// Exceptions, which beat any allow.
    pub deny: Rules,
    /// What is recorded even when it is allowed.
    pub audit: Rules,
    /// What may be done until the task is tainted.
    pub startup: Rules,
    /// What taints it.
    pub taint: Rules,
    /// What may be done while the Wasm function of that name is on the stack.
    pub functions: BTreeMap<String, Vec<FileRule>>,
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
    /// Whether the node lets the task connect to a path-named unix socket that no rule covers.
    #[serde(default)]
    pub any_unix_socket: bool,
    /// What its rules must stay within. Their denies are among its own.
    pub ceilings: Vec<Ceiling>,
    /// The `mode` annotation.
    pub mode: Mode,
    /// In audit mode, the policy that is only recorded. This one is then all that the node allows.
    pub trial: Option<Box<Policy>>,
    /// The mounts whose changes are held for review.
    pub reviewed: Vec<String>,
    /// How many HTTP requests an instance serves, if more than one.
    pub http_reuse: Option<NonZeroU32>,
}

/// The `mode` annotation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Deny what no rule allows.
    #[default]
    Enforce,
    /// Record that, and allow it.
    Audit,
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
        let Self { fs, net, dev, ipc } = self;
        fs.len() + net.len() + dev.len() + ipc.len()
    }

    /// Whether there is no rule.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Puts `more` after these.
    pub fn add(&mut self, more: Self) {
        let Self { fs, net, dev, ipc } = more;
        self.fs.extend(fs);
        self.net.extend(net);
        self.dev.extend(dev);
        self.ipc.extend(ipc);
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

    /// The policy that the task asked for: this one, unless that is only on trial.
    pub fn stated(&self) -> &Self {
        self.trial.as_deref().unwrap_or(self)
    }

    /// Each rule that gives file rights, with when it does.
    pub fn file_grants(&self) -> impl Iterator<Item = (When, &FileRule)> {
        let of_functions =
            self.functions.values().zip(0..).map(|(own, at)| (When::Function(at), own));
        let lists = [(When::Always, &self.allow.fs), (When::Startup, &self.startup.fs)];
        let lists = lists.into_iter().chain(of_functions);
        lists.flat_map(|(when, rules)| rules.iter().map(move |rule| (when, rule)))
    }

    /// The key under which the file rules for `when` are written.
    pub fn file_key(&self, when: When) -> String {
        match when {
            When::Always => "fs-allow".into(),
            When::Startup => "startup.fs".into(),
            When::Function(at) => {
                format!("functions.{}.fs", self.functions.keys().nth(at).map_or("", |name| name))
            }
        }
    }

    /// Whether any rule allows something, at any time.
    pub fn grants_anything(&self) -> bool {
        !self.allow.is_empty() || !self.startup.is_empty() || !self.functions.is_empty()
    }

    /// Whether some operation that is allowed must be recorded.
    pub fn records_what_is_allowed(&self) -> bool {
        self.trial.is_some() || !self.audit.is_empty()
    }

    /// How many rules there are, of every kind.
    pub fn rule_count(&self) -> usize {
        let sections = [&self.allow, &self.deny, &self.audit, &self.startup, &self.taint];
        sections.map(Rules::len).into_iter().chain(self.functions.values().map(Vec::len)).sum()
    }

    // The next three functions name every field, so that a new one does not compile until each of
    // them says what becomes of it.

    /// Only what takes rights away, or watches.
    pub(crate) fn restrictions(&self) -> Self {
        let Self {
            deny,
            audit,
            taint,
            capabilities,
            name: _,
            allow: _,
            startup: _,
            functions: _,
            every_socket: _,
            bpf: _,
            log: _,
            annotated: _,
            ca_file: _,
            wasm_only: _,
            any_unix_socket: _,
            ceilings: _,
            mode: _,
            trial: _,
            reviewed: _,
            http_reuse: _,
        } = self.clone();
        Self { deny, audit, taint, capabilities, ..Self::default() }
    }

    /// All of it that is not a rule, less the policy on trial.
    pub(crate) fn settings(&self) -> Self {
        let Self {
            bpf,
            log,
            annotated,
            ca_file,
            wasm_only,
            any_unix_socket,
            ceilings,
            mode,
            reviewed,
            http_reuse,
            name: _,
            allow: _,
            deny: _,
            audit: _,
            startup: _,
            taint: _,
            functions: _,
            capabilities: _,
            every_socket: _,
            trial: _,
        } = self.clone();
        Self {
            bpf,
            log,
            annotated,
            ca_file,
            wasm_only,
            any_unix_socket,
            ceilings,
            mode,
            reviewed,
            http_reuse,
            ..Self::default()
        }
    }

    /// Adds the rules of `more`, and none of its settings. Its name, if it has one, replaces this one's.
    pub fn add(&mut self, more: Self) {
        let Self {
            name,
            allow,
            deny,
            audit,
            startup,
            taint,
            functions,
            capabilities,
            every_socket,
            bpf: _,
            log: _,
            annotated: _,
            ca_file: _,
            wasm_only: _,
            any_unix_socket: _,
            ceilings: _,
            mode: _,
            trial: _,
            reviewed: _,
            http_reuse: _,
        } = more;
        self.name = name.or(self.name.take());
        self.allow.add(allow);
        self.deny.add(deny);
        self.audit.add(audit);
        self.startup.add(startup);
        self.taint.add(taint);
        for (name, rules) in functions {
            self.functions.entry(name).or_default().extend(rules);
        }
        self.every_socket |= every_socket;
        self.capabilities = match (self.capabilities, capabilities) {
            (Some(kept), Some(other)) => Some(Capabilities(kept.0 & other.0)),
            (kept, other) => kept.or(other),
        };
    }
}

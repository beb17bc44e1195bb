//! [`Policy`]: the rules and settings of one task, merged from all of their sources.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::rule::{Action, DevRule, FileRule, IpcRule, NetRule, Rule, SpannedText};
use crate::{Capabilities, HttpLimits, When};

/// The rules and settings that a task's annotations, or one policy document, ask for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// The name by which the IPC rules of other tasks refer to this task.
    pub name: Option<String>,
    /// The operations that the task may perform.
    pub allow: Rules,
    /// Exceptions to the allow rules. A deny rule takes precedence over every allow rule.
    pub deny: Rules,
    /// The operations that are recorded in the audit log even when they are allowed.
    pub audit: Rules,
    /// The startup rules: operations that are allowed only until the task is tainted.
    pub startup: Rules,
    /// The operations that taint the task, which ends its startup rules.
    pub taint: Rules,
    /// File rules by Wasm function name. They apply only while that function is on the call stack.
    pub functions: BTreeMap<String, Vec<FileRule>>,
    /// The upper bound on the process's capabilities. With `None`, the process keeps the
    /// capabilities that the OCI spec gives it.
    pub capabilities: Option<Capabilities>,
    /// Whether the task may create sockets other than TCP, UDP and unix sockets, as the built-in
    /// `container` policy allows.
    pub every_socket: bool,
    /// When the task is registered with the BPF LSM.
    pub bpf: BpfMode,
    /// Where warnings and denials are logged.
    pub log: LogMode,
    /// Whether the task has any `wasmlsm.io/` annotation.
    pub annotated: bool,
    /// Whether the task is a container of a Kubernetes pod.
    #[serde(default)]
    pub in_pod: bool,
    /// Whether the task is an ephemeral container that has no grants of its own, and so gets those
    /// of its pod or of the default policy.
    #[serde(default)]
    pub has_inherited_grants: bool,
    /// Whether the task has rules from the node's default policy, which an allow rule would replace.
    #[serde(default)]
    pub has_default_rules: bool,
    /// What has become of the policy that the task's image carries.
    #[serde(default)]
    pub image_policy: ImagePolicy,
    /// The path, in the container, of a file with TLS root certificates to trust in addition to the
    /// node's.
    pub ca_file: Option<String>,
    /// Whether the node refuses a native entrypoint.
    pub wasm_only: bool,
    /// Whether the node lets the task connect to a path-named unix socket that no rule covers.
    #[serde(default)]
    pub any_unix_socket: bool,
    /// The ceilings that the rules must stay within. Their deny rules have already been added to
    /// `deny`.
    pub ceilings: Vec<Ceiling>,
    /// The `mode` annotation.
    pub mode: Mode,
    /// In audit mode, the policy that the task requested, whose denials are recorded but not
    /// enforced. The enclosing policy is then the enforced one, and allows all that the node
    /// permits.
    pub trial: Option<Box<Policy>>,
    /// The mount points whose changes are kept aside for review.
    pub reviewed: Vec<String>,
    /// How many HTTP requests one Wasm instance serves. `None` means one request.
    pub http_reuse: Option<NonZeroU32>,
    /// The settings of the task's HTTP server.
    #[serde(default)]
    pub http: HttpLimits,
    /// The size of a Wasm guest's stack, in bytes. `None` means [`crate::DEFAULT_WASM_STACK`].
    #[serde(default)]
    pub wasm_stack: Option<u64>,
}

/// An upper bound that the node's operator sets on the policy of a task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ceiling {
    /// The name of the ceiling's policy on the node.
    pub name: String,
    /// The SandboxConstraint that sets the ceiling, or `None` if the node's configuration does.
    #[serde(default)]
    pub constraint: Option<String>,
    /// The rules of the ceiling. Every path in them is optional.
    pub policy: Policy,
}

/// What a task's admission has done with the policy of its image.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImagePolicy {
    /// The task does not accept an image's policy, and its image has none.
    #[default]
    Absent,
    /// The task accepts an image's policy. If its image has one, the rules have been added.
    Accepted,
    /// The image has this policy, which has no effect.
    Ignored(Box<UnacceptedPolicy>),
}

/// An image's policy that nobody has accepted. It is kept only to explain denials.
///
/// Its paths are matched as they are written. Resolving them would let an image alone make root
/// search the task's volumes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnacceptedPolicy {
    pub(crate) policy: Policy,
    /// The directory that the policy's relative paths start from.
    pub(crate) cwd: PathBuf,
    /// Whether the node would refuse a task that accepts the policy.
    pub is_forbidden: bool,
}

/// The `mode` annotation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Deny every operation that no rule allows.
    #[default]
    Enforce,
    /// Allow such operations, and record them.
    Audit,
}

/// The file, network, device and IPC rules of one section of a policy, such as `allow`.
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
    /// Register the task with the BPF LSM if that improves the enforcement of some rule.
    #[default]
    Auto,
    /// Always register the task, and refuse it on a node without the BPF LSM.
    Required,
    /// Never register the task.
    Off,
}

/// The `log` annotation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogMode {
    /// Log to the node's log and to the task's stderr.
    #[default]
    Stderr,
    /// Log only to the node's log.
    Node,
}

impl Rules {
    /// The total number of rules.
    pub fn len(&self) -> usize {
        let Self { fs, net, dev, ipc } = self;
        fs.len() + net.len() + dev.len() + ipc.len()
    }

    /// Whether there are no rules.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The text of each rule, grouped under `fs`, `net`, `dev` and `ipc`. Empty groups are omitted.
    pub fn texts(&self) -> Vec<(&'static str, Vec<String>)> {
        fn texts(rules: &[impl Display]) -> Vec<String> {
            rules.iter().map(ToString::to_string).collect()
        }
        let Self { fs, net, dev, ipc } = self;
        let groups =
            [("fs", texts(fs)), ("net", texts(net)), ("dev", texts(dev)), ("ipc", texts(ipc))];
        groups.into_iter().filter(|(_, texts)| !texts.is_empty()).collect()
    }

    /// Appends the rules of `more`.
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
                    fs: vec![FileRule::parse(SpannedText::new("/:*")).ok()?],
                    net: [Action::Connect, Action::Bind].map(NetRule::everywhere).into(),
                    ..Rules::default()
                },
                every_socket: true,
                ..Self::default()
            }),
            _ => None,
        }
    }

    /// The policy that the task requested: [`trial`](Self::trial) in audit mode, and otherwise this
    /// policy.
    pub fn requested(&self) -> &Self {
        self.trial.as_deref().unwrap_or(self)
    }

    /// Each section of rules, with its key in a policy document.
    pub fn sections(&self) -> [(&'static str, &Rules); 5] {
        let Self { allow, deny, audit, startup, taint, .. } = self;
        [("allow", allow), ("deny", deny), ("audit", audit), ("startup", startup), ("taint", taint)]
    }

    /// Each rule that grants file rights, with the condition under which it is active.
    pub fn file_grants(&self) -> impl Iterator<Item = (When, &FileRule)> {
        let of_functions =
            self.functions.values().zip(0..).map(|(rules, index)| (When::Function(index), rules));
        let lists = [(When::Always, &self.allow.fs), (When::Startup, &self.startup.fs)];
        let lists = lists.into_iter().chain(of_functions);
        lists.flat_map(|(when, rules)| rules.iter().map(move |rule| (when, rule)))
    }

    /// The annotation or document key of the file rules for `when`, for use in messages.
    pub fn file_key(&self, when: When) -> String {
        match when {
            When::Always => "fs-allow".into(),
            When::Startup => "startup.fs".into(),
            When::Function(index) => {
                format!("functions.{}.fs", self.functions.keys().nth(index).map_or("", |name| name))
            }
        }
    }

    /// Whether the policy has any allow, startup or function rule.
    pub fn grants_anything(&self) -> bool {
        !self.allow.is_empty() || !self.startup.is_empty() || !self.functions.is_empty()
    }

    /// Whether some allowed operations must be recorded, because of audit mode or an `audit` rule.
    pub fn records_allowed_operations(&self) -> bool {
        self.trial.is_some() || !self.audit.is_empty()
    }

    /// The total number of rules in all sections.
    pub fn rule_count(&self) -> usize {
        let sections = [&self.allow, &self.deny, &self.audit, &self.startup, &self.taint];
        sections.map(Rules::len).into_iter().chain(self.functions.values().map(Vec::len)).sum()
    }

    // The next three functions destructure every field on purpose. A new field then fails to
    // compile until each function says how to treat it.

    /// The parts of the policy that can only restrict or record: the deny, audit and taint rules,
    /// and the bound on capabilities.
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
            in_pod: _,
            has_inherited_grants: _,
            has_default_rules: _,
            image_policy: _,
            ca_file: _,
            wasm_only: _,
            any_unix_socket: _,
            ceilings: _,
            mode: _,
            trial: _,
            reviewed: _,
            http_reuse: _,
            http: _,
            wasm_stack: _,
        } = self.clone();
        Self { deny, audit, taint, capabilities, ..Self::default() }
    }

    /// The settings of the policy, without its name, its rules or its `trial` policy.
    pub(crate) fn settings(&self) -> Self {
        let Self {
            bpf,
            log,
            annotated,
            in_pod,
            has_inherited_grants,
            has_default_rules,
            image_policy,
            ca_file,
            wasm_only,
            any_unix_socket,
            ceilings,
            mode,
            reviewed,
            http_reuse,
            http,
            wasm_stack,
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
            in_pod,
            has_inherited_grants,
            has_default_rules,
            image_policy,
            ca_file,
            wasm_only,
            any_unix_socket,
            ceilings,
            mode,
            reviewed,
            http_reuse,
            http,
            wasm_stack,
            ..Self::default()
        }
    }

    /// Adds the rules of `more` and ignores its settings. If `more` has a name, it replaces this
    /// policy's name. If both policies bound the capabilities, the intersection is kept.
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
            in_pod: _,
            has_inherited_grants: _,
            has_default_rules: _,
            image_policy: _,
            ca_file: _,
            wasm_only: _,
            any_unix_socket: _,
            ceilings: _,
            mode: _,
            trial: _,
            reviewed: _,
            http_reuse: _,
            http: _,
            wasm_stack: _,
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

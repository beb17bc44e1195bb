//! The format of an audit record, which `docs/audit.md` describes.
//!
//! Logs outlive releases, so a field may be added, but no existing field may change.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use wasmlsm_policy::evaluator::Verdict;
use wasmlsm_policy::rule::Protocol;
use wasmlsm_policy::{AuditContext, Mode, Policy, printable};

/// The version of the record format.
pub const VERSION: u32 = 1;

/// Identifies the task that a record belongs to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The pod's Kubernetes namespace or, outside Kubernetes, the containerd namespace.
    pub namespace: String,
    /// The name of the task's pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The container's name, or its id if it has no name.
    pub container: String,
    /// The task's id in containerd.
    pub task: String,
}

/// The kind of operation that an event describes.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Op {
    Read,
    Write,
    Execute,
    List,
    Truncate,
    SetTimes,
    /// Changing a file's mode, owner or extended attributes.
    SetAttributes,
    Create,
    Remove,
    Rename,
    /// Creating a hard link.
    Link,
    /// Following a symlink.
    Follow,
    Socket,
    Connect,
    Bind,
    Listen,
    Lookup,
    Signal,
    Unix,
    Sysv,
    Ptrace,
    /// A system call that is denied as such, whatever it is used on.
    Syscall,
    /// The first record of a log.
    Start,
    /// The task was tainted.
    Taint,
    /// Events were lost.
    Drop,
    /// An operation that only a later release knows.
    #[default]
    #[serde(other)]
    Unknown,
}

/// The enforcement layer that produced a verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layer {
    /// The gate, which is the policy check in front of each WASI call.
    Gate,
    /// The Landlock ruleset.
    Landlock,
    /// A read-only mount.
    Mounts,
    /// The BPF programs.
    Bpf,
    /// The seccomp filter, which denies system calls and observes them in audit mode.
    Seccomp,
    /// The kernel denied the operation, and no rule explains why.
    Kernel,
}

/// One operation of a task, or several identical operations.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    /// The kind of operation.
    pub op: Op,
    /// The file's path as the guest sees it, with symlinks resolved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The new path of a rename or a hard link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// The protocol of a network operation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    /// `IP:PORT`, the host name of a lookup, or `HOST:PORT` for a URL that a component's list lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    /// The name of a denied system call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
    /// For a path in `/proc`, the pid that the calling process has in the container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Whether the operation was allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// The enforcement layer that produced the verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<Layer>,
    /// The rule that decided. It is absent if the operation was denied because no rule allows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The annotation to add to the policy to allow the operation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<String>,
    /// Under `wasmlsm run`, `allow` with the host's paths, if it has the guest's. It is only printed.
    #[serde(skip)]
    pub flag: Option<String>,
    /// The annotation that would allow the operation if the policy had no other rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<String>,
    /// An explanation for the person who reads the record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The Wasm function that made the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    /// The component of an application that made the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub component: Option<String>,
    /// In a start event, `PROJECT/SERVICE` if Docker Compose has created the task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// In a start event, the task's mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// In a start event, the paths of the secret volumes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// In a start event, the programs that the task may execute without a rule.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub programs: Vec<String>,
    /// In a start event, the UID of the task's pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_uid: Option<String>,
    /// How many times the operation happened.
    pub count: u64,
}

impl Event {
    /// An event for one occurrence of `op`, with no other field set.
    pub fn of(op: Op) -> Self {
        Self { op, count: 1, ..Self::default() }
    }

    /// The start event, which is the first record in the log of a task with `policy`.
    pub fn start(policy: &Policy, watched: &AuditContext) -> Self {
        let (secrets, programs) = (watched.secrets.clone(), watched.programs.clone());
        Self { mode: Some(policy.mode), secrets, programs, ..Self::of(Op::Start) }
    }

    /// An event that records the loss of `count` events.
    pub fn dropped(count: u64) -> Self {
        Self { count, ..Self::of(Op::Drop) }
    }

    /// Notes that the process `pid` made the call, if that tells what a path in `/proc` means. Any
    /// other event has no pid, so that the same operation of many processes is one record.
    pub fn made_by(self, pid: u32) -> Self {
        let is_in_proc = self.path.as_ref().is_some_and(|path| path.starts_with("/proc/"));
        Self { pid: (is_in_proc && pid != 0).then_some(pid), ..self }
    }

    /// Whether the operation was denied, or would have been outside audit mode.
    pub fn is_denial(&self) -> bool {
        self.verdict.is_some_and(|verdict| verdict != Verdict::Allowed)
    }

    /// Whether this is a denial that names a rule. If the event also suggests a rule to add, the
    /// named rule is a startup rule or function rule that allows the operation at other times.
    pub(crate) fn is_denial_with_rule(&self) -> bool {
        self.is_denial() && self.rule.is_some()
    }

    /// The approximate number of bytes that the event occupies in memory.
    pub fn size(&self) -> usize {
        let Self { path, to, address, call, rule, allow, needs, note, function, component, .. } =
            self;
        let texts = [path, to, address, call, rule, allow, needs, note, function, component];
        size_of::<Self>() + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }
}

/// One line of an audit log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The [`VERSION`] of the format in which the record was written.
    pub version: u32,
    /// When the record was written, in RFC 3339 format.
    pub time: String,
    /// The task that the record belongs to.
    #[serde(flatten)]
    pub identity: Identity,
    /// What happened.
    #[serde(flatten)]
    pub event: Event,
}

impl Record {
    /// Creates a record of `event` with the current time.
    pub fn new(identity: Identity, event: Event) -> Self {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        Self { version: VERSION, time, identity, event }
    }

    /// The record as JSON, with every character escaped that a terminal would interpret.
    pub fn json(&self) -> String {
        printable(&serde_json::to_string(self).unwrap_or_default())
    }
}

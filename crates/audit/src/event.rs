//! The format of a record. `docs/audit.md` describes it; a field may be added, and none may change.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use wasmlsm_policy::rule::Protocol;
use wasmlsm_policy::{Mode, Policy, Watched, printable};

/// The version of the format.
pub const VERSION: u32 = 1;

/// Whose records they are.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The pod's Kubernetes namespace, or else containerd's.
    pub namespace: String,
    /// The name of its pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The container's name, or else its id.
    pub container: String,
    /// containerd's id.
    pub task: String,
}

/// What was done.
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
    Create,
    Remove,
    Rename,
    Link,
    /// Following a symbolic link.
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
    /// The first record of a log.
    Start,
    /// The task was tainted.
    Taint,
    /// Events were lost.
    Drop,
    /// One of a later version.
    #[default]
    #[serde(other)]
    Unknown,
}

/// What became of an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// The rules allow it.
    Allowed,
    /// The rules would deny it, and audit mode allowed it.
    WouldDeny,
    /// It failed.
    Denied,
}

/// What reached the verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layer {
    /// The check on each WASI call.
    Gate,
    /// The Landlock ruleset.
    Landlock,
    /// A read-only mount.
    Mounts,
    /// The BPF programs.
    Bpf,
    /// The kernel, for a reason that no rule explains.
    Kernel,
}

/// One operation, or several that were alike.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Event {
    pub op: Op,
    /// As the guest sees it, with links followed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Where a rename or a link goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    /// `IP:PORT`, or the name that is looked up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<Layer>,
    /// The rule that decided. None does where no rule allows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// What to add to the policy for it to be allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<String>,
    /// What would allow it if there were no other rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The Wasm function that asked for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    /// Of a start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// Of a start: the secret volumes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// Of a start: the files that are executed with no rule.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub programs: Vec<String>,
    /// How many times it happened.
    pub count: u64,
}

impl Event {
    /// One `op`, of which nothing more is known yet.
    pub fn of(op: Op) -> Self {
        Self { op, count: 1, ..Self::default() }
    }

    /// The first record of a task with `policy`.
    pub fn start(policy: &Policy, watched: &Watched) -> Self {
        let (secrets, programs) = (watched.secrets.clone(), watched.programs.clone());
        Self { mode: Some(policy.mode), secrets, programs, ..Self::of(Op::Start) }
    }

    /// That `count` events were lost.
    pub fn dropped(count: u64) -> Self {
        Self { count, ..Self::of(Op::Drop) }
    }

    /// Whether the rules are against it.
    pub fn is_denial(&self) -> bool {
        self.verdict.is_some_and(|verdict| verdict != Verdict::Allowed)
    }

    /// About how many bytes it takes in memory.
    pub fn size(&self) -> usize {
        let Self { path, to, address, rule, allow, needs, note, function, .. } = self;
        let texts = [path, to, address, rule, allow, needs, note, function];
        size_of::<Self>() + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }
}

/// One line of a log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// [`VERSION`].
    pub version: u32,
    /// When it was written, as RFC 3339 has it.
    pub time: String,
    /// Whose it is.
    #[serde(flatten)]
    pub identity: Identity,
    /// What happened.
    #[serde(flatten)]
    pub event: Event,
}

impl Record {
    /// `event`, now.
    pub fn new(identity: Identity, event: Event) -> Self {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        Self { version: VERSION, time, identity, event }
    }

    /// Its JSON, with nothing in it that a terminal would act on.
    pub fn json(&self) -> String {
        printable(&serde_json::to_string(self).unwrap_or_default())
    }
}

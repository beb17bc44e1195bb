//! The verdict of all of a task's rules together, and the event that tells of it.
//!
//! The gate asks before each call. For native code, the shim asks about what the kernel has done.

mod files;
mod network;
mod witness;

pub use network::NetCall;
use wasmlsm_policy::rule::NetRule;
use wasmlsm_policy::{FileAccess, NetAccess, Policy, Watched};
pub use witness::Witness;

use crate::{Event, Op, Verdict};

const ABOVE_CEILING: &str = "this node allows it to no task, in audit mode either";

/// One task's rules.
#[derive(Debug)]
pub struct Judge {
    held: Book,
    /// In audit mode.
    trial: Option<Book>,
    watched: Watched,
    audit_network: Vec<NetRule>,
    taint_network: Vec<NetRule>,
    has_startup_rules: bool,
}

#[derive(Debug)]
struct Book {
    files: FileAccess,
    network: NetAccess,
    once_tainted: NetAccess,
}

/// What the rules make of one operation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ruling<V> {
    /// Whether it goes ahead.
    pub verdict: Verdict,
    /// The reason, from the rules that gave that verdict.
    pub why: V,
    /// Whether an `audit` rule matches it.
    pub is_audited: bool,
    /// The `taint` rule that it matches, if it goes ahead.
    pub taint: Option<String>,
}

impl<V> Ruling<V> {
    /// Whether it is recorded even when nobody traces the task.
    pub fn is_notable(&self) -> bool {
        self.verdict != Verdict::Allowed || self.is_audited
    }
}

impl Book {
    fn new(policy: &Policy, files: FileAccess) -> Self {
        Self {
            files,
            network: NetAccess::of(policy),
            once_tainted: NetAccess::once_tainted(policy),
        }
    }
}

impl Judge {
    /// The rules of `policy`, whose file rules have come to `files` and `watched`.
    pub fn new(policy: &Policy, files: FileAccess, mut watched: Watched) -> Self {
        let stated = policy.stated();
        Self {
            held: Book::new(policy, files),
            trial: watched.trial.take().map(|files| Book::new(stated, files)),
            watched,
            audit_network: stated.audit.net.clone(),
            taint_network: stated.taint.net.clone(),
            has_startup_rules: !stated.startup.is_empty(),
        }
    }

    /// Whether the task is in audit mode, in which all that it does is recorded.
    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// Whether a taint would end any rule.
    pub fn has_startup_rules(&self) -> bool {
        self.has_startup_rules
    }

    /// The file rights that are enforced.
    pub fn files(&self) -> &FileAccess {
        &self.held.files
    }

    /// The network rules that are enforced, at a task's start or once it is `tainted`.
    pub fn network(&self, tainted: bool) -> &NetAccess {
        self.held.network(tainted)
    }

    /// The rules that the task asked for.
    fn stated(&self) -> &Book {
        self.trial.as_ref().unwrap_or(&self.held)
    }

    /// Asks the enforced rules, and then those on trial.
    fn weigh<V: PartialEq>(&self, allowed: V, ask: impl Fn(&Book) -> V) -> (Verdict, V) {
        let books =
            [(Verdict::Denied, Some(&self.held)), (Verdict::WouldDeny, self.trial.as_ref())];
        let mut answers =
            books.into_iter().filter_map(|(verdict, book)| Some((verdict, ask(book?))));
        answers.find(|(_, why)| *why != allowed).unwrap_or((Verdict::Allowed, allowed))
    }

    /// In audit mode only the node denies, and no rule of the task's would help.
    fn conclude(&self, mut event: Event) -> Event {
        if self.is_on_trial() && event.verdict == Some(Verdict::Denied) && event.allow.is_some() {
            (event.allow, event.needs, event.note) = (None, None, Some(ABOVE_CEILING.into()));
        }
        event
    }
}

impl Event {
    /// The taint that this event brings about, by `rule`.
    pub fn tainting(&self, rule: String) -> Self {
        let (path, address, function) =
            (self.path.clone(), self.address.clone(), self.function.clone());
        let (rule, note) = (Some(rule), Some(self.action()));
        Self { path, address, function, rule, note, layer: self.layer, ..Self::of(Op::Taint) }
    }
}

//! IPC rules, written as `unix|signal|sysv|mq|ptrace|all [PEER] [SIGNAL,SIGNAL]`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::syntax::{Rule, SpannedText, is_policy_name, name_of};
use crate::diagnostic::ParseError;

/// An IPC rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpcRule {
    /// The IPC mechanism. `None` stands for `all`.
    pub kind: Option<IpcKind>,
    /// The name of the other task's policy. `None` matches any peer.
    pub peer: Option<String>,
    /// The signal numbers in ascending order. An empty list matches every signal.
    pub signals: Vec<u8>,
}

/// A mechanism through which processes communicate with or act on each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum IpcKind {
    /// Unix sockets, both path-named and abstract.
    Unix,
    /// Signals.
    Signal,
    /// System V queues, semaphores and shared memory.
    SysV,
    /// POSIX message queues.
    Mq,
    /// Tracing a process, or inspecting it through `/proc`.
    Ptrace,
}

const KINDS: [(&str, Option<IpcKind>); 6] = [
    ("unix", Some(IpcKind::Unix)),
    ("signal", Some(IpcKind::Signal)),
    ("sysv", Some(IpcKind::SysV)),
    ("mq", Some(IpcKind::Mq)),
    ("ptrace", Some(IpcKind::Ptrace)),
    ("all", None),
];

/// The signal names, starting at signal 1. x86-64 and arm64 use the same numbers.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
const MAX_SIGNAL: u8 = 64;

impl IpcRule {
    /// The mechanisms and the peer that the rule matches, as `wasmlsm explain` shows them.
    pub fn describe(&self) -> String {
        let matched = KINDS
            .iter()
            .filter(|(_, kind)| kind.is_some() && (self.kind.is_none() || self.kind == *kind));
        let kinds: Vec<_> = matched.map(|(name, _)| *name).collect();
        format!("{} with {}", kinds.join(","), self.peer.as_deref().unwrap_or("anyone"))
    }
}

impl Rule for IpcRule {
    fn parse(rule: SpannedText<'_>) -> Result<Self, ParseError> {
        let (kind, after_kind) = rule.split_word();
        let kind = kind.keyword("kind of IPC", &KINDS)?;
        let (first, after_first) = after_kind.split_word();
        let is_signal = kind == Some(IpcKind::Signal);
        // A policy may have the same name as a signal. A word that is followed by a list of signals
        // is therefore read as the peer.
        let has_no_peer = first.text.contains(',')
            || after_first.text.starts_with(',')
            || (after_first.is_empty() && parse_signal(first).is_ok());
        let (peer, signals) = match first.text {
            _ if is_signal && has_no_peer => (None, after_kind),
            "" | "*" => (None, after_first),
            name if is_signal && after_first.is_empty() && looks_like_signal(name) => {
                (None, after_kind)
            }
            name if is_policy_name(name) => (Some(name.to_owned()), after_first),
            name => {
                let help = "a peer is the `name` of another task's policy; put `;` between rules";
                return Err(first.error(format!("`{name}` is not a valid peer name"), help));
            }
        };
        if !is_signal && !signals.is_empty() {
            let help = "a rule has one peer, and only a `signal` rule lists signals";
            return Err(signals
                .error(format!("unexpected `{}` at the end of the rule", signals.text), help));
        }
        let mut signals = signals.items().map(parse_signal).collect::<Result<Vec<_>, _>>()?;
        signals.sort_unstable();
        signals.dedup();
        Ok(Self { kind, peer, signals })
    }
}

/// Whether `word` has no lower-case letters, and so is read as a signal.
///
/// If a misspelt signal were accepted as a peer name, a deny rule would silently deny nothing.
fn looks_like_signal(word: &str) -> bool {
    !word.contains(|c: char| c.is_ascii_lowercase())
}

fn parse_signal(signal: SpannedText<'_>) -> Result<u8, ParseError> {
    if let Some(number @ 1..=MAX_SIGNAL) = signal.number() {
        return Ok(number);
    }
    let prefixed = signal.text.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("SIG"));
    let table: Vec<_> = SIGNALS.into_iter().zip(1..).collect();
    signal.skip(if prefixed { 3 } else { 0 }).keyword("signal", &table)
}

impl fmt::Display for IpcRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(name_of(&KINDS, &self.kind))?;
        if let Some(peer) = &self.peer {
            write!(f, " {peer}")?;
        }
        for (index, number) in self.signals.iter().enumerate() {
            f.write_str(if index == 0 { " " } else { "," })?;
            match SIGNALS.get(usize::from(*number) - 1) {
                Some(name) => f.write_str(name)?,
                None => write!(f, "{number}")?,
            }
        }
        Ok(())
    }
}

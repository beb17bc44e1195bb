//! `unix|signal|sysv|mq|ptrace|all [PEER] [SIGNAL,SIGNAL]`

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Fault, Rule, Text, is_policy_name, name_of};

/// An IPC rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpcRule {
    /// `None` for `all`.
    pub kind: Option<IpcKind>,
    /// The name of the other task's policy; `None` for anyone.
    pub peer: Option<String>,
    /// Signal numbers, in order; none for every signal.
    pub signals: Vec<u8>,
}

/// A way for processes to reach each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum IpcKind {
    /// Unix sockets, by path or abstract.
    Unix,
    /// Signals.
    Signal,
    /// System V queues, semaphores and shared memory.
    SysV,
    /// POSIX message queues.
    Mq,
    /// Tracing a process, or looking into it through `/proc`.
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

/// From signal 1 on; x86-64 and arm64 number them alike.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
const LAST_SIGNAL: u8 = 64;

impl IpcRule {
    /// What the rule is about, in words.
    pub fn meaning(&self) -> String {
        let own = KINDS
            .iter()
            .filter(|(_, kind)| kind.is_some() && self.kind.is_none_or(|own| Some(own) == *kind));
        let kinds: Vec<_> = own.map(|(name, _)| *name).collect();
        format!("{} with {}", kinds.join(","), self.peer.as_deref().unwrap_or("anyone"))
    }
}

impl Rule for IpcRule {
    fn parse(rule: Text<'_>) -> Result<Self, Fault> {
        let (kind, after_kind) = rule.word();
        let kind = kind.keyword("kind of IPC", &KINDS)?;
        let (first, after_first) = after_kind.word();
        let is_signal = kind == Some(IpcKind::Signal);
        // A policy may be named like a signal, so a word that has a list after it is the peer.
        let list_alone = first.text.contains(',')
            || after_first.text.starts_with(',')
            || (after_first.is_empty() && parse_signal(first).is_ok());
        let (peer, signals) = match first.text {
            _ if is_signal && list_alone => (None, after_kind),
            "" | "*" => (None, after_first),
            name if is_signal && after_first.is_empty() && looks_like_signal(name) => {
                (None, after_kind)
            }
            name if is_policy_name(name) => (Some(name.to_owned()), after_first),
            name => {
                let help = "a peer is the `name` of another task's policy; put `;` between rules";
                return Err(first.fault(format!("`{name}` cannot name a peer"), help));
            }
        };
        if !is_signal && !signals.is_empty() {
            let help = "a rule has one peer, and only a `signal` rule lists signals";
            return Err(signals.fault(format!("`{}` is left over", signals.text), help));
        }
        let mut signals = signals.items().map(parse_signal).collect::<Result<Vec<_>, _>>()?;
        signals.sort_unstable();
        signals.dedup();
        Ok(Self { kind, peer, signals })
    }
}

/// A misspelt signal must not pass for a peer: the rule would then deny nothing.
fn looks_like_signal(word: &str) -> bool {
    !word.contains(|c: char| c.is_ascii_lowercase())
}

fn parse_signal(signal: Text<'_>) -> Result<u8, Fault> {
    if let Some(number @ 1..=LAST_SIGNAL) = signal.number() {
        return Ok(number);
    }
    let prefixed = signal.text.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("SIG"));
    let table: Vec<_> = SIGNALS.into_iter().zip(1..).collect();
    signal.from(if prefixed { 3 } else { 0 }).keyword("signal", &table)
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

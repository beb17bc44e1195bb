//! Formats an event as a line for people to read, and parses such a line back into an event.
//!
//! Parsing is needed because some users can only see `kubectl logs`, and `wasmlsm learn` must work
//! from that. The wording in this file is therefore a format, and saved logs depend on it.

use std::fmt;
use std::path::Path;

use wasmlsm_policy::rule::{
    DevRule, FileRule, NetRule, Protocol, Rule, RulePath, SpannedText, parse_list,
};
use wasmlsm_policy::{Mode, printable, quoted};

use crate::{Event, Op, Verdict};

const PREFIX: &str = "wasmlsm: ";
const VERDICTS: [(Verdict, &str); 3] = [
    (Verdict::Denied, "denied "),
    (Verdict::WouldDeny, "would deny "),
    (Verdict::Allowed, "allowed "),
];
const VERBS: [(Op, &str); 22] = [
    (Op::Read, "reading "),
    (Op::Write, "writing "),
    (Op::Execute, "executing "),
    (Op::List, "listing "),
    (Op::Truncate, "truncating "),
    (Op::SetTimes, "setting the times of "),
    (Op::SetAttributes, "changing the attributes of "),
    (Op::Create, "creating "),
    (Op::Remove, "removing "),
    (Op::Rename, "renaming "),
    (Op::Link, "linking "),
    (Op::Follow, "following "),
    (Op::Socket, "opening a "),
    (Op::Connect, "connecting to "),
    (Op::Bind, "binding "),
    (Op::Listen, "listening on "),
    (Op::Lookup, "looking up "),
    (Op::Signal, "signalling another task"),
    (Op::Unix, "reaching a unix socket"),
    (Op::Sysv, "using a System V object"),
    (Op::Ptrace, "inspecting a process"),
    (Op::Syscall, "calling "),
];
const ALLOW_PREFIX: &str = "allow with ";
/// Surrounds the name of a component, before the advice.
const COMPONENT_PREFIX: &str = "in component `";
const COMPONENT_SUFFIX: &str = "`, ";
/// Follows the count in the line that reports denials suppressed by the rate limit.
pub(crate) const SUPPRESSED_SUFFIX: &str = " more denials came too fast to be shown";
/// The start of the warning that a task prints in audit mode.
const AUDIT_MODE_PREFIX: &str = "audit mode: ";
const SECRET_PREFIX: &str = "secret volume: ";
const PROGRAM_PREFIX: &str = "executed with no rule: ";

fn phrase_for<T: PartialEq>(table: &[(T, &'static str)], value: &T) -> &'static str {
    table.iter().find(|(key, _)| key == value).map_or("", |(_, phrase)| phrase)
}

fn strip_phrase<'a, T: Copy>(table: &[(T, &str)], text: &'a str) -> Option<(T, &'a str)> {
    table.iter().find_map(|(value, phrase)| Some((*value, text.strip_prefix(phrase)?)))
}

/// Formats a path. It is quoted if it could be confused with the " to " between a rename's paths.
fn format_path(path: &str) -> String {
    if path.contains(" to") { quoted(path) } else { RulePath::of(Path::new(path)).to_string() }
}

/// Splits `text` into its leading path and the text after `end`. An unquoted path stops at the
/// first `end`, while a quoted path may contain `end`.
fn split_path<'a>(text: &'a str, end: &str) -> Option<(String, &'a str)> {
    if !text.starts_with('"') {
        let (path, rest) = text.split_once(end)?;
        return Some((path.into(), rest));
    }
    let mut strings = serde_json::Deserializer::from_str(text).into_iter();
    let path = strings.next()?.ok()?;
    Some((path, text[strings.byte_offset()..].strip_prefix(end)?))
}

/// Whether `allow`, a suggested annotation `KEY=RULES`, is valid. It is not if the line was
/// truncated or mixed with other output.
pub(crate) fn is_valid_annotation(allow: &str) -> bool {
    fn parses<R: Rule>(rules: &str) -> bool {
        !rules.is_empty() && parse_list::<R>(rules).iter().all(Result::is_ok)
    }
    match allow.split_once('=') {
        Some(("fs-allow", rules)) => parses::<FileRule>(rules),
        Some(("net-allow", rules)) => parses::<NetRule>(rules),
        Some(("dev-allow", rules)) => parses::<DevRule>(rules),
        other => other.is_some(),
    }
}

impl Event {
    /// Describes the operation and its target, for example `reading /etc/passwd`.
    pub fn action(&self) -> String {
        let mut text = phrase_for(&VERBS, &self.op).to_owned();
        text.extend(self.path.as_deref().map(format_path));
        text.extend(self.to.as_deref().map(|to| format!(" to {}", format_path(to))));
        text.extend(self.call.as_deref());
        text.extend(self.protocol.map(|protocol| format!("{protocol} ")));
        text.extend(self.address.as_deref().or((self.op == Op::Socket).then_some("socket")));
        text
    }

    fn advice(&self) -> Option<String> {
        Some(match (&self.note, &self.allow, &self.rule) {
            // The note on a socket or a lookup is the whole advice.
            (Some(note), Some(_), _) if note.starts_with(ALLOW_PREFIX) => note.clone(),
            (Some(note), Some(allow), _) => format!("{note}, {ALLOW_PREFIX}{allow}"),
            (None, Some(allow), _) => format!("{ALLOW_PREFIX}{allow}"),
            (Some(note), None, _) => note.clone(),
            (None, None, rule) if self.is_denial() => format!("`{}` forbids it", rule.as_ref()?),
            (None, None, rule) => format!("by `{}`", rule.as_ref()?),
        })
    }

    /// For a start event in audit mode, the stderr lines that list the secret volumes and the
    /// programs. [`Self::from_message`] reads them back. Other events have no such lines.
    pub fn start_messages(&self) -> impl Iterator<Item = String> {
        let lists = [(SECRET_PREFIX, &self.secrets), (PROGRAM_PREFIX, &self.programs)];
        let lists = lists.into_iter().filter(|_| self.mode == Some(Mode::Audit));
        lists.flat_map(|(label, paths)| {
            paths.iter().map(move |path| format!("{label}{}", format_path(path)))
        })
    }

    /// Parses a line of a task's stderr, ignoring any prefix that a log collector has added.
    pub fn from_message(line: &str) -> Option<Self> {
        let text = line.split_once(PREFIX)?.1.trim_end_matches(['\r', '\n']);
        let path = |text| {
            RulePath::parse(SpannedText::new(text))
                .ok()
                .map(|path| path.as_path().to_string_lossy().into())
        };
        if let Some(count) = text.strip_suffix(SUPPRESSED_SUFFIX) {
            return Some(Self::dropped(count.parse().ok()?));
        } else if text.starts_with(AUDIT_MODE_PREFIX) {
            return Some(Self { mode: Some(Mode::Audit), ..Self::of(Op::Start) });
        } else if let Some(text) = text.strip_prefix(SECRET_PREFIX) {
            return Some(Self { secrets: vec![path(text)?], ..Self::of(Op::Start) });
        } else if let Some(text) = text.strip_prefix(PROGRAM_PREFIX) {
            return Some(Self { programs: vec![path(text)?], ..Self::of(Op::Start) });
        }

        let (verdict, text) = strip_phrase(&VERDICTS, text)?;
        let (op, mut text) = strip_phrase(&VERBS, text)?;
        let mut event = Self { verdict: Some(verdict), ..Self::of(op) };
        let mut take = |end| {
            let part;
            (part, text) = split_path(text, end)?;
            Some(part)
        };
        match op {
            Op::Rename | Op::Link => {
                (event.path, event.to) = (Some(take(" to ")?), Some(take("; ")?))
            }
            Op::Socket | Op::Connect | Op::Bind | Op::Listen => {
                let protocol = take(" ")?;
                event.protocol =
                    Protocol::ALL.into_iter().find(|known| known.to_string() == protocol);
                event.address = Some(take("; ")?).filter(|_| op != Op::Socket);
            }
            Op::Syscall => event.call = Some(take("; ")?),
            Op::Lookup => event.address = Some(take("; ")?),
            _ => event.path = Some(take("; ")?).filter(|path| !path.is_empty()),
        }
        if let Some((name, advice)) =
            text.strip_prefix(COMPONENT_PREFIX).and_then(|rest| rest.split_once(COMPONENT_SUFFIX))
        {
            (event.component, text) = (Some(name.into()), advice);
        }
        if matches!(op, Op::Socket | Op::Lookup) && text.starts_with(ALLOW_PREFIX) {
            // The last rule is the complete one. Earlier releases printed only a form to fill in.
            let allow = text.rsplit(ALLOW_PREFIX).next().filter(|allow| !allow.ends_with(":PORT"));
            (event.allow, event.note) = (allow.map(String::from), Some(text.into()));
            return allow.is_none_or(is_valid_annotation).then_some(event);
        }
        let after_note = || text.split_once(&format!(", {ALLOW_PREFIX}")).map(|(_, allow)| allow);
        event.allow = text.strip_prefix(ALLOW_PREFIX).or_else(after_note).map(String::from);
        event.note = event.allow.is_none().then(|| text.into());
        let inactive_rule = text.strip_prefix('`').and_then(|rest| rest.split_once("` "));
        event.rule = inactive_rule.filter(|_| event.allow.is_some()).map(|(rule, _)| rule.into());
        event.allow.as_deref().is_none_or(is_valid_annotation).then_some(event)
    }

    /// Whether `line` starts like a message about an operation. If such a line does not parse, it
    /// has been damaged.
    pub(crate) fn looks_like_message(line: &str) -> bool {
        // Text that is copied from a web page can have non-breaking spaces in place of spaces.
        let line = line.replace('\u{a0}', " ");
        let text = line.split_once(PREFIX).map_or("", |(_, text)| text);
        strip_phrase(&VERDICTS, text).is_some()
    }
}

/// Formats the event as one line, with every character escaped that a terminal would interpret.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self.op {
            Op::Start if self.mode == Some(Mode::Audit) => "started in audit mode".into(),
            Op::Start => "started".into(),
            Op::Drop => format!("{} events were dropped", self.count),
            Op::Taint => format!("tainted by {}", self.note.as_deref().unwrap_or("a rule")),
            Op::Unknown => "something that this version does not know".into(),
            _ => {
                let verdict = self.verdict.map_or("", |verdict| phrase_for(&VERDICTS, &verdict));
                let component = (self.component.as_ref()).map_or(String::new(), |name| {
                    format!("{COMPONENT_PREFIX}{name}{COMPONENT_SUFFIX}")
                });
                let advice = self
                    .advice()
                    .map(|advice| format!("; {component}{advice}"))
                    .unwrap_or_default();
                format!("{verdict}{}{advice}", self.action())
            }
        };
        f.write_str(&printable(&text))
    }
}

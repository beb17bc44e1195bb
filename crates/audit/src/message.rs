//! An event as a line for people, and back: `kubectl logs` is all that some users have.

use std::fmt;
use std::path::Path;

use wasmlsm_policy::rule::{FileRule, NetRule, Protocol, Rule, RulePath, Text, parse_list};
use wasmlsm_policy::{Mode, printable, quoted};

use crate::{Event, Op, Verdict};

const PREFIX: &str = "wasmlsm: ";
const VERDICTS: [(Verdict, &str); 3] = [
    (Verdict::Denied, "denied "),
    (Verdict::WouldDeny, "would deny "),
    (Verdict::Allowed, "allowed "),
];
const VERBS: [(Op, &str); 20] = [
    (Op::Read, "reading "),
    (Op::Write, "writing "),
    (Op::Execute, "executing "),
    (Op::List, "listing "),
    (Op::Truncate, "truncating "),
    (Op::SetTimes, "setting the times of "),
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
];
const ALLOW: &str = "allow with ";
pub(crate) const UNTOLD: &str = " more denials came too fast to be shown";
/// What the warning of audit mode starts with.
const AUDIT_MODE: &str = "audit mode: ";
const SECRET: &str = "secret volume: ";
const PROGRAM: &str = "executed with no rule: ";

fn word_for<T: PartialEq>(table: &[(T, &'static str)], value: &T) -> &'static str {
    table.iter().find(|(own, _)| own == value).map_or("", |(_, word)| word)
}

fn strip_word<'a, T: Copy>(table: &[(T, &str)], text: &'a str) -> Option<(T, &'a str)> {
    table.iter().find_map(|(value, word)| Some((*value, text.strip_prefix(word)?)))
}

fn show(path: &str) -> String {
    if path.contains(" to") { quoted(path) } else { RulePath::of(Path::new(path)).to_string() }
}

/// The path that `text` starts with, which ends at `end` unless it is quoted, and what follows.
fn take_path<'a>(text: &'a str, end: &str) -> Option<(String, &'a str)> {
    if !text.starts_with('"') {
        let (path, rest) = text.split_once(end)?;
        return Some((path.into(), rest));
    }
    let mut strings = serde_json::Deserializer::from_str(text).into_iter();
    let path = strings.next()?.ok()?;
    Some((path, text[strings.byte_offset()..].strip_prefix(end)?))
}

/// Whether the advice `KEY=RULES` has been neither cut short nor run into other output.
pub(crate) fn is_whole(allow: &str) -> bool {
    fn parses<R: Rule>(rules: &str) -> bool {
        !rules.is_empty() && parse_list::<R>(rules).iter().all(Result::is_ok)
    }
    match allow.split_once('=') {
        Some(("fs-allow", rules)) => parses::<FileRule>(rules),
        Some(("net-allow", rules)) => parses::<NetRule>(rules),
        other => other.is_some(),
    }
}

impl Event {
    /// What was done, and to what.
    pub fn action(&self) -> String {
        let mut text = word_for(&VERBS, &self.op).to_owned();
        text.extend(self.path.as_deref().map(show));
        text.extend(self.to.as_deref().map(|to| format!(" to {}", show(to))));
        text.extend(self.protocol.map(|protocol| format!("{protocol} ")));
        text.extend(self.address.as_deref().or((self.op == Op::Socket).then_some("socket")));
        text
    }

    fn advice(&self) -> Option<String> {
        Some(match (&self.note, &self.allow, &self.rule) {
            (Some(note), Some(allow), _) => format!("{note}, {ALLOW}{allow}"),
            (None, Some(allow), _) => format!("{ALLOW}{allow}"),
            (Some(note), None, _) => note.clone(),
            (None, None, rule) if self.is_denial() => format!("`{}` forbids it", rule.as_ref()?),
            (None, None, rule) => format!("by `{}`", rule.as_ref()?),
        })
    }

    /// Of a start in audit mode, the lines by which [`Self::from_message`] learns its facts.
    pub fn announcements(&self) -> impl Iterator<Item = String> {
        let lists = [(SECRET, &self.secrets), (PROGRAM, &self.programs)];
        let lists = lists.into_iter().filter(|_| self.mode == Some(Mode::Audit));
        lists.flat_map(|(label, paths)| {
            paths.iter().map(move |path| format!("{label}{}", show(path)))
        })
    }

    /// The event that a line of a task's stderr tells of, whatever a log has put before it.
    pub fn from_message(line: &str) -> Option<Self> {
        let text = line.split_once(PREFIX)?.1.trim_end_matches(['\r', '\n']);
        let path = |text| {
            RulePath::parse(Text::new(text)).ok().map(|own| own.as_path().to_string_lossy().into())
        };
        if let Some(count) = text.strip_suffix(UNTOLD) {
            return Some(Self::dropped(count.parse().ok()?));
        } else if text.starts_with(AUDIT_MODE) {
            return Some(Self { mode: Some(Mode::Audit), ..Self::of(Op::Start) });
        } else if let Some(text) = text.strip_prefix(SECRET) {
            return Some(Self { secrets: vec![path(text)?], ..Self::of(Op::Start) });
        } else if let Some(text) = text.strip_prefix(PROGRAM) {
            return Some(Self { programs: vec![path(text)?], ..Self::of(Op::Start) });
        }

        let (verdict, text) = strip_word(&VERDICTS, text)?;
        let (op, mut text) = strip_word(&VERBS, text)?;
        let mut event = Self { verdict: Some(verdict), ..Self::of(op) };
        let mut take = |end| {
            let part;
            (part, text) = take_path(text, end)?;
            Some(part)
        };
        match op {
            Op::Rename | Op::Link => {
                (event.path, event.to) = (Some(take(" to ")?), Some(take("; ")?))
            }
            Op::Socket | Op::Connect | Op::Bind | Op::Listen => {
                let protocol = take(" ")?;
                event.protocol = Protocol::ALL.into_iter().find(|own| own.to_string() == protocol);
                event.address = Some(take("; ")?).filter(|_| op != Op::Socket);
            }
            Op::Lookup => event.address = Some(take("; ")?),
            _ => event.path = Some(take("; ")?).filter(|path| !path.is_empty()),
        }
        let after_note = || text.split_once(&format!(", {ALLOW}")).map(|(_, allow)| allow);
        event.allow = text.strip_prefix(ALLOW).or_else(after_note).map(String::from);
        event.note = event.allow.is_none().then(|| text.into());
        let lapsed = text.strip_prefix('`').and_then(|rest| rest.split_once("` "));
        event.rule = lapsed.filter(|_| event.allow.is_some()).map(|(rule, _)| rule.into());
        event.allow.as_deref().is_none_or(is_whole).then_some(event)
    }

    /// Whether `line` starts as a denial does. If it gives no event, it has been damaged.
    pub(crate) fn is_begun_by(line: &str) -> bool {
        // As text comes when it is copied from a web page.
        let line = line.replace('\u{a0}', " ");
        let text = line.split_once(PREFIX).map_or("", |(_, text)| text);
        strip_word(&VERDICTS, text).is_some()
    }
}

/// One line, with nothing in it that a terminal would act on.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self.op {
            Op::Start if self.mode == Some(Mode::Audit) => "started in audit mode".into(),
            Op::Start => "started".into(),
            Op::Drop => format!("{} events were dropped", self.count),
            Op::Taint => format!("tainted by {}", self.note.as_deref().unwrap_or("a rule")),
            Op::Unknown => "something that this version does not know".into(),
            _ => {
                let verdict = self.verdict.map_or("", |verdict| word_for(&VERDICTS, &verdict));
                let advice = self.advice().map(|advice| format!("; {advice}")).unwrap_or_default();
                format!("{verdict}{}{advice}", self.action())
            }
        };
        f.write_str(&printable(&text))
    }
}

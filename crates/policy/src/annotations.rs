//! From a task's annotations to its policy.

use std::collections::BTreeMap;
use std::path::Path;

use crate::diagnostic::{Source, suggest};
use crate::document::{self, Format};
use crate::rule::{Fault, Rule, Text, is_policy_name, parse_list};
use crate::{BpfMode, Diagnostic, Diagnostics, LogMode, Policy, narrowing};

/// What every annotation of ours starts with.
pub const PREFIX: &str = "wasmlsm.io/";

/// In the order that their rules are added.
const KEYS: [&str; 13] = [
    "policy",
    "policy-inline",
    "fs-allow",
    "fs-deny",
    "net-allow",
    "net-deny",
    "dev-allow",
    "dev-deny",
    "ipc-allow",
    "ipc-deny",
    "mode",
    "bpf",
    "log",
];
const UNSUPPORTED_KEYS: [&str; 3] = ["fs-review", "http-reuse", "ca-file"];

const BPF_MODES: [(&str, BpfMode); 3] =
    [("auto", BpfMode::Auto), ("required", BpfMode::Required), ("off", BpfMode::Off)];
const LOG_MODES: [(&str, LogMode); 2] = [("stderr", LogMode::Stderr), ("node", LogMode::Node)];

impl Policy {
    /// The policy that `annotations` ask for; those of other programs are passed over.
    ///
    /// `cwd` is where relative paths start, if that is known yet.
    pub fn from_annotations<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        cwd: Option<&Path>,
    ) -> Result<Self, Diagnostics> {
        let mut errors = Vec::new();
        let mut known = Vec::new();
        for (key, value) in annotations.into_iter().collect::<BTreeMap<_, _>>() {
            match position(key) {
                Ok(Some(position)) => known.push((position, key, value)),
                Ok(None) => {}
                Err(fault) => errors.push(fault.within(&Source::new("annotation", key))),
            }
        }
        known.sort();

        let mut policy = Self { annotated: !known.is_empty(), ..Self::default() };
        for (position, key, value) in known {
            errors.extend(policy.apply(KEYS[position], key, value, cwd));
        }
        Diagnostics::or(errors, policy)
    }

    fn apply(&mut self, name: &str, key: &str, value: &str, cwd: Option<&Path>) -> Vec<Diagnostic> {
        let text = Text::new(value);
        let mut faults = Vec::new();
        match name {
            "policy-inline" => match document::parse(key, value, Format::Yaml, cwd) {
                Ok(document) => self.add(document),
                Err(errors) => return errors.0,
            },
            "policy" => faults.extend(named(value).map(|named| self.add(named)).err()),
            "fs-allow" => {
                let rules = parse_list(value).into_iter();
                let rules: Vec<_> =
                    rules.filter_map(|r| r.map_err(|f| faults.push(f)).ok()).collect();
                faults.extend(narrowing::check(&rules, cwd));
                self.allow.fs.extend(rules.into_iter().map(|(rule, _)| rule));
            }
            "fs-deny" => faults = add_rules(&mut self.deny.fs, value),
            "net-allow" => faults = add_rules(&mut self.allow.net, value),
            "net-deny" => faults = add_rules(&mut self.deny.net, value),
            "dev-allow" => faults = add_rules(&mut self.allow.dev, value),
            "dev-deny" => faults = add_rules(&mut self.deny.dev, value),
            "ipc-allow" => faults = add_rules(&mut self.allow.ipc, value),
            "ipc-deny" => faults = add_rules(&mut self.deny.ipc, value),
            "bpf" => faults.extend(text.keyword("value", &BPF_MODES).map(|m| self.bpf = m).err()),
            "log" => faults.extend(text.keyword("value", &LOG_MODES).map(|m| self.log = m).err()),
            "mode" => faults.extend(enforce_only(text).err()),
            _ => unreachable!("`{name}` is in KEYS and has no arm"),
        }
        let source = Source::new(key, value);
        faults.into_iter().map(|fault| fault.within(&source)).collect()
    }
}

/// The place of `key` in [`KEYS`], or `None` if it is another program's.
fn position(key: &str) -> Result<Option<usize>, Fault> {
    let lower = key.trim().to_ascii_lowercase();
    let Some(name) = lower.strip_prefix(PREFIX) else {
        return Ok(None);
    };
    if let Some(position) = KEYS.iter().position(|known| *known == name) {
        return Ok(Some(position));
    }
    let text = Text::new(key);
    let per_container = name.split_once('.').filter(|(name, _)| KEYS.contains(name));
    Err(if let Some((name, _)) = per_container {
        let help = format!("use `{PREFIX}{name}`, which is for every container of the pod");
        text.fault(format!("`{key}`: keys for one container are not supported"), help)
    } else if UNSUPPORTED_KEYS.contains(&name) {
        text.fault(format!("`{key}` is not supported by this version"), "remove it")
    } else {
        text.fault(format!("unknown key `{key}`"), suggest(name, KEYS))
    })
}

fn add_rules<R: Rule>(rules: &mut Vec<R>, value: &str) -> Vec<Fault> {
    let parsed = parse_list(value).into_iter();
    parsed.filter_map(|rule| rule.map(|(rule, _)| rules.push(rule)).err()).collect()
}

fn named(value: &str) -> Result<Policy, Fault> {
    let (name, text) = (value.trim(), Text::new(value));
    Policy::built_in(name).ok_or_else(|| {
        if is_policy_name(name) {
            text.fault(format!("no policy is called `{name}`"), suggest(name, Policy::BUILT_IN))
        } else {
            let help = format!("give a name, or put a document in `{PREFIX}policy-inline`");
            text.fault(format!("`{name}` is not the name of a policy"), help)
        }
    })
}

fn enforce_only(mode: Text<'_>) -> Result<(), Fault> {
    match mode.keyword("value", &[("enforce", true), ("audit", false)])? {
        true => Ok(()),
        false => Err(mode.fault(
            "audit mode is not supported by this version",
            "remove the annotation: each denial names the rule that would allow it",
        )),
    }
}

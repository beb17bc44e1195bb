//! Lists a task's rules with the annotation, resource or file that each came from.
//!
//! Admission merges the rules of all sources, and a rule does not remember its own. [`Origins`]
//! therefore keeps the sources apart, and looks each rule of the admitted policy up in them. Only
//! that policy decides what is listed.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{Library, Policy};

/// The origin of a rule that no source has in that form, such as one that was narrowed to the hosts
/// of a Spin application.
const DERIVED: &str = "derived from other rules at the start";

/// One rule or setting of a task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its annotation key without the prefix, or its key in a document. A ceiling's allow rules,
    /// which grant nothing, have `ceiling.` in front.
    pub key: String,
    /// The text of the rule, or the value of the setting.
    pub value: String,
    /// Where it came from.
    pub origin: String,
}

/// The rules that one annotation, resource or file contributes.
#[derive(Debug, Clone)]
pub(crate) struct Source {
    pub origin: String,
    pub policy: Policy,
}

/// The sources of one task's policy. [`Config::origins`](crate::node::Config::origins) collects them.
#[derive(Debug, Clone, Default)]
pub struct Origins {
    /// The settings. A later one overrides an earlier one of the same key.
    pub(crate) settings: Vec<Entry>,
    /// The annotations and the image's policy, in the order in which their rules are added.
    pub(crate) requested: Vec<Source>,
    /// The default policies, which the task may have replaced.
    pub(crate) defaults: Vec<Source>,
    /// The origin of each ceiling that a constraint sets, by the ceiling's name.
    pub(crate) ceilings: BTreeMap<String, String>,
}

impl Entry {
    pub(crate) fn new(key: &str, value: &str, origin: &str) -> Self {
        Self { key: key.into(), value: value.into(), origin: origin.into() }
    }
}

/// Describes the policy that `name` selects in `library`.
pub(crate) fn of_named_policy(library: &dyn Library, name: &str) -> String {
    match Policy::built_in(name) {
        Some(_) => format!("the built-in policy {name}"),
        None => library.origin(name).unwrap_or_else(|| format!("the node's policy {name}")),
    }
}

impl Origins {
    /// Lists the settings, the rules and the ceilings of the `admitted` policy. In audit mode, the
    /// rules are those that the task has requested.
    pub fn list(&self, admitted: &Policy) -> Vec<Entry> {
        let policy = admitted.requested();
        let ceilings = Vec::from_iter(policy.ceilings.iter().map(|ceiling| {
            let origin = ceiling.constraint.as_ref().and(self.ceilings.get(&ceiling.name)).cloned();
            let origin = origin.unwrap_or_else(|| format!("the node's ceiling {}", ceiling.name));
            // A task with no IPC rule of its own gets those that its ceilings allow.
            let mut added = ceiling.policy.restrictions();
            added.allow.ipc.clone_from(&ceiling.policy.allow.ipc);
            Source { origin, policy: added }
        }));
        // The defaults come last, so that a replaced one is not credited with a ceiling's rule.
        let sources = Vec::from_iter(self.requested.iter().chain(&ceilings).chain(&self.defaults));

        let mut entries = self.effective_settings();
        entries.extend(attribute(policy, &sources));
        for (ceiling, Source { origin, .. }) in policy.ceilings.iter().zip(&ceilings) {
            let limit = Policy {
                allow: ceiling.policy.allow.clone(),
                every_socket: ceiling.policy.every_socket,
                ..Policy::default()
            };
            let mut allowed = rules_of(&limit);
            allowed.extend(allowed.is_empty().then(|| ("allow".into(), "nothing".into())));
            let entry = |(key, value): (String, String)| {
                Entry::new(&format!("ceiling.{key}"), &value, origin)
            };
            entries.extend(allowed.into_iter().map(entry));
        }
        entries
    }

    fn effective_settings(&self) -> Vec<Entry> {
        let mut entries = vec![Entry::new("mode", "enforce", "default")];
        for setting in &self.settings {
            // A container's `fs-review` adds to its pod's.
            let overridden =
                |entry: &&mut Entry| entry.key == setting.key && entry.key != "fs-review";
            match entries.iter_mut().find(overridden) {
                Some(entry) => *entry = setting.clone(),
                None => entries.push(setting.clone()),
            }
        }
        entries
    }
}

/// Pairs each rule of `policy` with its source. A rule that two sources have occurs twice.
fn attribute(policy: &Policy, sources: &[&Source]) -> Vec<Entry> {
    // Admission makes some paths optional, which puts a `?` in front of their rules.
    let identify = |key: &str, value: &str| format!("{key}={}", value.trim_start_matches('?'));
    let mut origins: HashMap<_, VecDeque<&str>> = HashMap::new();
    for Source { origin, policy } in sources {
        for (key, value) in rules_of(policy) {
            origins.entry(identify(&key, &value)).or_default().push_back(origin);
        }
    }
    let mut entries = Vec::from_iter(rules_of(policy).into_iter().map(|(key, value)| {
        let origin = origins.get_mut(&identify(&key, &value)).and_then(VecDeque::pop_front);
        Entry { key, value, origin: origin.unwrap_or(DERIVED).into() }
    }));
    // The task keeps only the capabilities that all sources list.
    if let Some(kept) = policy.capabilities {
        let bounds = sources.iter().filter(|source| source.policy.capabilities.is_some());
        let origin = Vec::from_iter(bounds.map(|source| &*source.origin)).join("; ");
        entries.push(Entry::new(
            "capabilities",
            &format!("[{}]", kept.names().join(", ")),
            &origin,
        ));
    }
    entries
}

/// The key and the text of each rule.
fn rules_of(policy: &Policy) -> Vec<(String, String)> {
    let mut all = Vec::from_iter(policy.name.clone().map(|name| ("name".into(), name)));
    for (section, rules) in policy.sections() {
        for (kind, texts) in rules.texts() {
            let key = match section {
                "allow" | "deny" => format!("{kind}-{section}"),
                _ => format!("{section}.{kind}"),
            };
            all.extend(texts.into_iter().map(|text| (key.clone(), text)));
        }
    }
    for (name, rules) in &policy.functions {
        all.extend(rules.iter().map(|rule| (format!("functions.{name}.fs"), rule.to_string())));
    }
    all.extend(policy.every_socket.then(|| ("sockets".into(), "every kind".into())));
    all
}

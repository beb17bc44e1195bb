//! Simplifies and compares sets of rules, for the commands that edit, diff and learn policies.
//!
//! File rules are compared by their path patterns and rights, without access to a file system.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::ceiling::covers_ipc;
#[allow(deprecated)]
pub use crate::deprecated::Patterns;
pub use crate::network_index::NetworkIndex;
use crate::path::{
    INTERFACE_DIRECTORY, KERNEL_DIRECTORIES, Segment, UNKNOWN_CWD, covers, may_overlap,
};
use crate::rule::{DevRule, FileRule, NetRule};
use crate::{Capabilities, Policy, Rights, Rules};

/// File rules, indexed by the directory in which their pattern starts. The index avoids comparing
/// every rule with every other rule.
#[derive(Debug, Default)]
pub struct PatternIndex(HashMap<PathBuf, Vec<(Vec<Segment>, Rights)>>);

fn absolute_pattern(rule: &FileRule) -> (PathBuf, Vec<Segment>) {
    (rule.path.absolute(UNKNOWN_CWD.as_ref()), rule.path.segments(UNKNOWN_CWD.as_ref()))
}

impl PatternIndex {
    /// Builds the index of `rules`.
    pub fn of<'a>(rules: impl IntoIterator<Item = &'a FileRule>) -> Self {
        let mut patterns = Self::default();
        rules.into_iter().for_each(|rule| patterns.add(rule));
        patterns
    }

    fn add(&mut self, rule: &FileRule) {
        let (path, segments) = absolute_pattern(rule);
        let literal_count =
            segments.iter().take_while(|segment| matches!(segment, Segment::Name(_))).count();
        let directory = path.ancestors().nth(segments.len() - literal_count).unwrap_or(&path);
        self.0.entry(directory.into()).or_default().push((segments, rule.rights()));
    }

    /// The rights that the indexed rules grant on every path that `rule` matches.
    pub fn rights_for(&self, rule: &FileRule) -> Rights {
        let (path, segments) = absolute_pattern(rule);
        // For a Wasm guest, `/proc` and `/sys` do not inherit rights from a rule outside them.
        let top = KERNEL_DIRECTORIES
            .into_iter()
            .find(|directory| path.starts_with(directory))
            .map(
                |top| {
                    if path == Path::new(INTERFACE_DIRECTORY) { INTERFACE_DIRECTORY } else { top }
                },
            )
            .unwrap_or("/");
        let above = path.ancestors().take_while(|directory| directory.starts_with(top));
        let candidates = above.filter_map(|directory| self.0.get(directory)).flatten();
        candidates
            .filter(|(pattern, _)| covers(pattern, &segments))
            .map(|(_, rights)| *rights)
            .collect()
    }
}

impl Rules {
    /// Merges the file rules that have the same path, and drops each rule that other rules already
    /// cover.
    pub fn simplify(&mut self) {
        let mut index_by_path = HashMap::<(PathBuf, bool), usize>::new();
        let mut merged = Vec::<FileRule>::new();
        for rule in std::mem::take(&mut self.fs) {
            let (path, segments) = absolute_pattern(&rule);
            let is_literal = segments.iter().all(|segment| matches!(segment, Segment::Name(_)));
            let index = *index_by_path.entry((path, is_literal)).or_insert(merged.len());
            match merged.get_mut(index) {
                None => merged.push(rule),
                Some(existing) if existing.rights().contains(rule.rights()) => {}
                Some(existing) => {
                    let optional = existing.optional || rule.optional;
                    *existing = FileRule::new(
                        rule.path.clone(),
                        existing.rights() | rule.rights(),
                        optional,
                    );
                }
            }
        }
        // A pattern that covers another has no more segments, and no more literal segments. In this
        // order, each rule is therefore visited after the rules that may cover it.
        let mut order: Vec<_> = (0..merged.len()).collect();
        order.sort_by_cached_key(|index| {
            let (_, segments) = absolute_pattern(&merged[*index]);
            (
                segments.len(),
                segments.iter().filter(|segment| matches!(segment, Segment::Name(_))).count(),
            )
        });
        let (mut wider, mut adds_rights) = (PatternIndex::default(), vec![false; merged.len()]);
        for index in order {
            adds_rights[index] = !wider.rights_for(&merged[index]).contains(merged[index].rights());
            wider.add(&merged[index]);
        }
        self.fs = merged
            .into_iter()
            .zip(adds_rights)
            .filter_map(|(rule, adds_rights)| adds_rights.then_some(rule))
            .collect();
        NetworkIndex::drop_covered(&mut self.net);
        drop_covered(&mut self.dev, covers_device);
        drop_covered(&mut self.ipc, covers_ipc);
    }

    /// The file and network rules among these that may overlap with a rule of `other`.
    pub fn overlapping(&self, other: &Self) -> Self {
        let files_overlap = |first: &FileRule, second: &FileRule| {
            first.rights().intersects(second.rights())
                && may_overlap(&absolute_pattern(first).1, &absolute_pattern(second).1)
        };
        let addresses_overlap = |first: &NetRule, second: &NetRule| {
            first.action == second.action
                && first.protocol.zip(second.protocol).is_none_or(|(first, second)| first == second)
                && (first.address.covers(&second.address) || second.address.covers(&first.address))
                && first.ports.start() <= second.ports.end()
                && second.ports.start() <= first.ports.end()
        };
        let mut result = Self { fs: self.fs.clone(), net: self.net.clone(), ..Self::default() };
        result.fs.retain(|candidate| other.fs.iter().any(|rule| files_overlap(candidate, rule)));
        result
            .net
            .retain(|candidate| other.net.iter().any(|rule| addresses_overlap(candidate, rule)));
        result
    }

    /// The rules, or for file rules the rights, that these rules have and `other` does not cover.
    pub fn difference(&self, other: &Self) -> Self {
        fn uncovered<R: Clone>(rules: &[R], other: &[R], covers: fn(&R, &R) -> bool) -> Vec<R> {
            rules
                .iter()
                .filter(|rule| !other.iter().any(|outer| covers(outer, rule)))
                .cloned()
                .collect()
        }
        let (patterns, network) = (PatternIndex::of(&other.fs), NetworkIndex::of(&other.net));
        Self {
            fs: self
                .fs
                .iter()
                .filter_map(|rule| without(rule, patterns.rights_for(rule)))
                .collect(),
            net: self.net.iter().filter(|rule| !network.covers(rule)).cloned().collect(),
            dev: uncovered(&self.dev, &other.dev, covers_device),
            ipc: uncovered(&self.ipc, &other.ipc, covers_ipc),
        }
    }
}

/// Returns `rule` without `rights`, or `None` if no right remains.
fn without(rule: &FileRule, rights: Rights) -> Option<FileRule> {
    // If the rule keeps `WRITE`, it keeps `APPEND` too, because writing anywhere includes writing
    // at the end.
    let kept = if (rule.rights() - rights).contains(Rights::WRITE) {
        Rights::APPEND
    } else {
        Rights::empty()
    };
    match rule.rights() - (rights - kept) {
        remaining if remaining.is_empty() => None,
        remaining if remaining == rule.rights() => Some(rule.clone()),
        remaining => Some(FileRule::new(rule.path.clone(), remaining, rule.optional)),
    }
}

fn covers_device(outer: &DevRule, inner: &DevRule) -> bool {
    crate::ceiling::covers_device(&Rules { dev: vec![*outer], ..Rules::default() }, inner)
}

fn drop_covered<R>(rules: &mut Vec<R>, covers: fn(&R, &R) -> bool) {
    for rule in std::mem::take(rules) {
        if !rules.iter().any(|kept| covers(kept, &rule)) {
            rules.retain(|kept| !covers(&rule, kept));
            rules.push(rule);
        }
    }
}

/// A rule or setting that one policy has and another lacks.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Difference {
    /// The key in a policy document, such as `allow.fs`.
    pub key: String,
    /// The rule, with only the rights that differ.
    pub rule: String,
}

impl Policy {
    /// The rules, name and capabilities that this policy has and `other` lacks.
    pub fn difference(&self, other: &Self) -> Vec<Difference> {
        let mut found = Vec::new();
        let mut compare = |section: &str, rules: &Rules, other: &Rules| {
            for (kind, rules) in rules.difference(other).texts() {
                let key = format!("{section}.{kind}");
                found.extend(rules.into_iter().map(|rule| Difference { key: key.clone(), rule }));
            }
        };
        for ((section, rules), (_, other)) in self.sections().into_iter().zip(other.sections()) {
            compare(section, rules, other);
        }
        let function_rules = |policy: &Self, name| Rules {
            fs: policy.functions.get(name).cloned().unwrap_or_default(),
            ..Rules::default()
        };
        for name in self.functions.keys() {
            compare(
                &format!("functions.{name}"),
                &function_rules(self, name),
                &function_rules(other, name),
            );
        }
        let name = self.name.clone().filter(|_| self.name != other.name);
        found.extend(name.map(|rule| Difference { key: "name".into(), rule }));
        let capabilities = match (self.capabilities, other.capabilities) {
            (Some(capabilities), Some(other)) => Capabilities(capabilities.0 & !other.0).names(),
            (Some(capabilities), None) => vec![format!("at most {capabilities}")],
            (None, _) => Vec::new(),
        };
        found.extend(
            capabilities.into_iter().map(|rule| Difference { key: "capabilities".into(), rule }),
        );
        found
    }
}

/// Whether `path` is at or beneath one of `directories`.
pub fn is_within(path: &Path, directories: &[impl AsRef<Path>]) -> bool {
    directories.iter().any(|directory| path.starts_with(directory))
}

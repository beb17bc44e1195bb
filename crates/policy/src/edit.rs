//! Changes and compares policies, by path pattern and right.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::ceiling::covers_ipc;
use crate::path::{KERNEL_FOLDERS, Segment, covers, may_meet};
use crate::rule::{DevRule, FileRule, NetRule};
use crate::{Capabilities, Policy, Rights, Rules};

/// Stands in for a working directory that is not known: no written path can be beneath it.
pub(crate) const UNKNOWN_CWD: &str = "/\0/\0/\0/\0/\0/\0/\0/\0";

/// File rules, by the folder in which their pattern starts, so that no rule meets every other.
#[derive(Debug, Default)]
pub struct Patterns(HashMap<PathBuf, Vec<(Vec<Segment>, Rights)>>);

fn place_of(rule: &FileRule) -> (PathBuf, Vec<Segment>) {
    (rule.path.absolute(UNKNOWN_CWD.as_ref()), rule.path.segments(UNKNOWN_CWD.as_ref()))
}

impl Patterns {
    /// Those of `rules`.
    pub fn of<'a>(rules: impl IntoIterator<Item = &'a FileRule>) -> Self {
        let mut patterns = Self::default();
        rules.into_iter().for_each(|rule| patterns.add(rule));
        patterns
    }

    fn add(&mut self, rule: &FileRule) {
        let (path, segments) = place_of(rule);
        let fixed = segments.iter().take_while(|own| matches!(own, Segment::Name(_))).count();
        let folder = path.ancestors().nth(segments.len() - fixed).unwrap_or(&path);
        self.0.entry(folder.into()).or_default().push((segments, rule.rights()));
    }

    /// The rights that they give on all that `rule` is about.
    pub fn on(&self, rule: &FileRule) -> Rights {
        let (path, segments) = place_of(rule);
        // For a Wasm guest, a rule from outside does not reach into these.
        let top = KERNEL_FOLDERS.into_iter().find(|folder| path.starts_with(folder)).unwrap_or("/");
        let above = path.ancestors().take_while(|folder| folder.starts_with(top));
        let candidates = above.filter_map(|folder| self.0.get(folder)).flatten();
        candidates.filter(|(own, _)| covers(own, &segments)).map(|(_, rights)| *rights).collect()
    }
}

impl Rules {
    /// Joins the file rules for one path, and drops each rule that says nothing beyond the others.
    pub fn tidy(&mut self) {
        let mut places = HashMap::<(PathBuf, bool), usize>::new();
        let mut joined = Vec::<FileRule>::new();
        for rule in std::mem::take(&mut self.fs) {
            let (path, segments) = place_of(&rule);
            let is_literal = segments.iter().all(|own| matches!(own, Segment::Name(_)));
            let at = *places.entry((path, is_literal)).or_insert(joined.len());
            match joined.get_mut(at) {
                None => joined.push(rule),
                Some(own) if own.rights().contains(rule.rights()) => {}
                Some(own) => {
                    let optional = own.optional || rule.optional;
                    *own = FileRule::new(rule.path.clone(), own.rights() | rule.rights(), optional);
                }
            }
        }
        // A pattern that covers another has no more names, and no fewer of them are wild.
        let mut order: Vec<_> = (0..joined.len()).collect();
        order.sort_by_cached_key(|at| {
            let (_, segments) = place_of(&joined[*at]);
            (segments.len(), segments.iter().filter(|own| matches!(own, Segment::Name(_))).count())
        });
        let (mut wider, mut adds) = (Patterns::default(), vec![false; joined.len()]);
        for at in order {
            adds[at] = !wider.on(&joined[at]).contains(joined[at].rights());
            wider.add(&joined[at]);
        }
        self.fs =
            joined.into_iter().zip(adds).filter_map(|(rule, adds)| adds.then_some(rule)).collect();
        drop_covered(&mut self.net, NetRule::covers);
        drop_covered(&mut self.dev, covers_device);
        drop_covered(&mut self.ipc, covers_ipc);
    }

    /// Those of these file and network rules that may say some of what `other` does.
    pub fn meeting(&self, other: &Self) -> Self {
        let files_meet = |own: &FileRule, rule: &FileRule| {
            own.rights().intersects(rule.rights()) && may_meet(&place_of(own).1, &place_of(rule).1)
        };
        let addresses_meet = |own: &NetRule, rule: &NetRule| {
            own.action == rule.action
                && own.protocol.zip(rule.protocol).is_none_or(|(own, other)| own == other)
                && (own.address.covers(&rule.address) || rule.address.covers(&own.address))
                && own.ports.start() <= rule.ports.end()
                && rule.ports.start() <= own.ports.end()
        };
        let mut met = Self { fs: self.fs.clone(), net: self.net.clone(), ..Self::default() };
        met.fs.retain(|own| other.fs.iter().any(|rule| files_meet(own, rule)));
        met.net.retain(|own| other.net.iter().any(|rule| addresses_meet(own, rule)));
        met
    }

    /// What these rules say and `other` does not.
    pub fn beyond(&self, other: &Self) -> Self {
        fn uncovered<R: Clone>(own: &[R], other: &[R], covers: fn(&R, &R) -> bool) -> Vec<R> {
            own.iter()
                .filter(|rule| !other.iter().any(|each| covers(each, rule)))
                .cloned()
                .collect()
        }
        let patterns = Patterns::of(&other.fs);
        Self {
            fs: self.fs.iter().filter_map(|rule| without(rule, patterns.on(rule))).collect(),
            net: uncovered(&self.net, &other.net, NetRule::covers),
            dev: uncovered(&self.dev, &other.dev, covers_device),
            ipc: uncovered(&self.ipc, &other.ipc, covers_ipc),
        }
    }
}

fn without(rule: &FileRule, rights: Rights) -> Option<FileRule> {
    // Whoever may write anywhere may write at the end.
    let kept = if (rule.rights() - rights).contains(Rights::WRITE) {
        Rights::APPEND
    } else {
        Rights::empty()
    };
    match rule.rights() - (rights - kept) {
        left if left.is_empty() => None,
        left if left == rule.rights() => Some(rule.clone()),
        left => Some(FileRule::new(rule.path.clone(), left, rule.optional)),
    }
}

fn covers_device(own: &DevRule, rule: &DevRule) -> bool {
    crate::ceiling::covers_device(&Rules { dev: vec![*own], ..Rules::default() }, rule)
}

fn drop_covered<R>(rules: &mut Vec<R>, covers: fn(&R, &R) -> bool) {
    for rule in std::mem::take(rules) {
        if !rules.iter().any(|own| covers(own, &rule)) {
            rules.retain(|own| !covers(&rule, own));
            rules.push(rule);
        }
    }
}

/// What one policy has and another lacks.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Difference {
    /// Where in a document it is, such as `allow.fs`.
    pub key: String,
    /// The rule, with only the rights that differ.
    pub rule: String,
}

impl Policy {
    /// Each section of rules, under its key in a document.
    pub fn sections(&self) -> [(&'static str, &Rules); 5] {
        let Self { allow, deny, audit, startup, taint, .. } = self;
        [("allow", allow), ("deny", deny), ("audit", audit), ("startup", startup), ("taint", taint)]
    }

    /// What this policy says and `other` does not.
    pub fn beyond(&self, other: &Self) -> Vec<Difference> {
        let mut found = Vec::new();
        let mut compare = |section: &str, own: &Rules, other: &Rules| {
            for (kind, rules) in own.beyond(other).texts() {
                let key = format!("{section}.{kind}");
                found.extend(rules.into_iter().map(|rule| Difference { key: key.clone(), rule }));
            }
        };
        for ((section, own), (_, other)) in self.sections().into_iter().zip(other.sections()) {
            compare(section, own, other);
        }
        let of = |policy: &Self, name| Rules {
            fs: policy.functions.get(name).cloned().unwrap_or_default(),
            ..Rules::default()
        };
        for name in self.functions.keys() {
            compare(&format!("functions.{name}"), &of(self, name), &of(other, name));
        }
        let name = self.name.clone().filter(|_| self.name != other.name);
        found.extend(name.map(|rule| Difference { key: "name".into(), rule }));
        let capabilities = match (self.capabilities, other.capabilities) {
            (Some(own), Some(other)) => Capabilities(own.0 & !other.0).names(),
            (Some(own), None) => vec![format!("at most {own}")],
            (None, _) => Vec::new(),
        };
        found.extend(
            capabilities.into_iter().map(|rule| Difference { key: "capabilities".into(), rule }),
        );
        found
    }
}

/// Whether `path` is at or beneath one of `folders`.
pub fn is_within(path: &Path, folders: &[impl AsRef<Path>]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

//! From events to the least policy under which they would all be allowed.

mod files;
mod fold;
mod network;

use std::path::PathBuf;

use files::Files;
pub use fold::Widening;
use network::Network;
use wasmlsm_policy::edit::Patterns;
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{Policy, Rules, limits};

use crate::{Event, Op, Verdict};

/// Why no policy could be learned.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Folding cannot go far enough.
    #[error(
        "{least} rules are the fewest there can be without folding into /, /proc, /sys, /dev or a \
         secret volume, or making a path both writable and executable; allow more than {most}"
    )]
    TooMany {
        /// How many were left.
        least: usize,
        /// How many there may be.
        most: usize,
    },
    /// The events are about more than any policy could list.
    #[error(
        "the task used more {0} than a policy can list; write a wider rule for them by hand, and pass it to `--merge`"
    )]
    Endless(&'static str),
}

/// Collects what events need, in bounded memory.
#[derive(Debug)]
pub struct Learner {
    base: Policy,
    by_function: bool,
    files: Files,
    network: Network,
    /// How many events the logs say that they have lost.
    pub dropped: u64,
    /// The first few denials that no allow rule would lift.
    pub unlearned: Vec<String>,
}

/// A policy, and what was given beyond need to make it short.
#[derive(Debug)]
pub struct Learned {
    /// The policy.
    pub policy: Policy,
    /// The rules of it that come of folding.
    pub widenings: Vec<Widening>,
    /// Learned rules that a deny of the merged policy defeats.
    pub defeated: Vec<String>,
}

impl Learner {
    /// One that adds to `base`. With `by_function`, a file rule goes to the function that needed it.
    pub fn new(base: Policy, by_function: bool) -> Self {
        let (files, network) = (Files::new(&base), Network::new(&base));
        Self { base, by_function, files, network, dropped: 0, unlearned: Vec::new() }
    }

    /// Takes one event in.
    pub fn observe(&mut self, event: &Event) -> Result<(), Error> {
        let rules = event.needs.as_ref().or(event.allow.as_ref()).map_or("", |rules| rules);
        // A rule that does not parse is reported as not learned, and is not passed over.
        let are_valid = crate::message::is_whole(rules);
        match event.op {
            Op::Start => self.files.guard(&event.secrets, &event.programs),
            Op::Drop => self.dropped = self.dropped.saturating_add(event.count),
            Op::Taint | Op::Unknown => {}
            // Such a note is advice without a port. Any other says that nothing would help.
            Op::Socket | Op::Lookup
                if !event.is_denial()
                    || !rules.is_empty()
                    || event.note.as_ref().is_some_and(|own| own.starts_with("allow")) =>
            {
                self.network.observe(event, "")?;
            }
            _ => match rules.split_once('=') {
                Some(("fs-allow", rules)) if are_valid => {
                    let function =
                        event.function.as_deref().filter(|own| self.by_function && !own.is_empty());
                    self.files.observe(event, rules, function)?;
                }
                Some(("net-allow", rules)) if are_valid => self.network.observe(event, rules)?,
                _ if event.verdict == Some(Verdict::Allowed) => {}
                _ if self.unlearned.len() >= 20 || self.unlearned.contains(&event.to_string()) => {}
                _ => self.unlearned.push(event.to_string()),
            },
        }
        Ok(())
    }

    /// The policy, with at most `max_rules` rules.
    pub fn finish(mut self, max_rules: Option<usize>) -> Result<Learned, Error> {
        let most = max_rules.unwrap_or(limits::RULES).min(limits::RULES);
        let mut base = self.base;
        base.allow.net.extend(self.network.rules());
        self.files.settle();
        loop {
            let learned = Self::assemble(&base, &self.files);
            let least = learned.policy.rule_count();
            if least <= most {
                return Ok(learned);
            }
            if !self.files.fold(least - most) {
                return Err(Error::TooMany { least, most });
            }
        }
    }

    fn assemble(base: &Policy, files: &Files) -> Learned {
        let (mut policy, mut defeated) = (base.clone(), Vec::new());
        let denies = Patterns::of(&base.deny.fs);
        for (function, rule) in files.rules() {
            if denies.on(&rule).intersects(rule.rights()) {
                defeated.push(rule.to_string());
            }
            match function {
                None => policy.allow.fs.push(rule),
                Some(name) => policy.functions.entry(name.into()).or_default().push(rule),
            }
        }
        policy.allow.tidy();
        for rules in policy.functions.values_mut() {
            let mut own = Rules { fs: std::mem::take(rules), ..Rules::default() };
            own.tidy();
            *rules = own.fs;
        }
        Learned { policy, widenings: files.widenings(), defeated }
    }
}

/// Whether `event` was denied although a `startup` or function rule gives it at other times.
fn has_lapsed(event: &Event) -> bool {
    event.is_denial() && event.rule.is_some()
}

fn rule(path: &std::path::Path, rights: wasmlsm_policy::Rights, optional: bool) -> FileRule {
    FileRule::new(RulePath::of(path), rights, optional)
}

/// Rights by path.
type Paths = std::collections::HashMap<PathBuf, wasmlsm_policy::Rights>;

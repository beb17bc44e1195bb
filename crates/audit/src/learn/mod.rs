//! Learns a policy from audit events: the narrowest policy under which all of them would be
//! allowed.
//!
//! If that policy has too many rules, file rules are folded, which means that several rules are
//! replaced by one rule on a directory above them.

mod error;
mod files;
mod fold;
mod network;

pub use error::Error;
use files::FileLearner;
pub use fold::Widening;
use network::NetworkLearner;
use wasmlsm_policy::edit::PatternIndex;
use wasmlsm_policy::{Policy, Rules, limits};

use crate::{Event, Op, Verdict};

/// The number of denials that [`Learner::unlearned`] lists at most.
const MAX_UNLEARNED: usize = 20;

/// Collects the rules that events need, using a bounded amount of memory.
#[derive(Debug)]
pub struct Learner {
    base: Policy,
    by_function: bool,
    files: FileLearner,
    network: NetworkLearner,
    /// The number of events that the logs report as lost.
    pub dropped: u64,
    /// The first few denials that no allow rule would prevent, as messages.
    pub unlearned: Vec<String>,
}

/// A learned policy, with the facts that a user should check before applying it.
#[derive(Debug)]
pub struct Learned {
    /// The base policy with the learned rules added.
    pub policy: Policy,
    /// The rules that folding created, which grant more than the events needed.
    pub widenings: Vec<Widening>,
    /// The learned rules that a deny rule of the base policy overrides.
    pub defeated: Vec<String>,
}

impl Learner {
    /// Creates a learner that adds rules to `base`. With `by_function`, each file rule is given
    /// only to the Wasm function that needed it.
    pub fn new(base: Policy, by_function: bool) -> Self {
        let (files, network) = (FileLearner::new(&base), NetworkLearner::new(&base));
        Self { base, by_function, files, network, dropped: 0, unlearned: Vec::new() }
    }

    /// Learns from one event.
    pub fn observe(&mut self, event: &Event) -> Result<(), Error> {
        let rules = event.needs.as_ref().or(event.allow.as_ref()).map_or("", |rules| rules);
        // A rule that does not parse is listed in `unlearned` rather than silently skipped.
        let are_valid = crate::message::is_valid_annotation(rules);
        match event.op {
            Op::Start => self.files.add_fold_limits(&event.secrets, &event.programs),
            Op::Drop => self.dropped = self.dropped.saturating_add(event.count),
            Op::Taint | Op::Unknown => {}
            // A note that starts with "allow" suggests a rule but lacks its port. Any other note on
            // a denial says that no rule would help.
            Op::Socket | Op::Lookup
                if !event.is_denial()
                    || !rules.is_empty()
                    || event.note.as_ref().is_some_and(|note| note.starts_with("allow")) =>
            {
                self.network.observe(event, "")?;
            }
            _ => match rules.split_once('=') {
                Some(("fs-allow", rules)) if are_valid => {
                    let function = event
                        .function
                        .as_deref()
                        .filter(|name| self.by_function && !name.is_empty());
                    self.files.observe(event, rules, function)?;
                }
                Some(("net-allow", rules)) if are_valid => self.network.observe(event, rules)?,
                _ if event.verdict == Some(Verdict::Allowed) => {}
                _ if self.unlearned.len() >= MAX_UNLEARNED
                    || self.unlearned.contains(&event.to_string()) => {}
                _ => self.unlearned.push(event.to_string()),
            },
        }
        Ok(())
    }

    /// Returns the learned policy, folded until it has at most `max_rules` rules.
    pub fn finish(mut self, max_rules: Option<usize>) -> Result<Learned, Error> {
        let max_rules = max_rules.unwrap_or(limits::MAX_RULES).min(limits::MAX_RULES);
        let mut base = self.base;
        base.allow.net.extend(self.network.rules());
        self.files.normalize();
        loop {
            let learned = Self::assemble(&base, &self.files);
            let rule_count = learned.policy.rule_count();
            if rule_count <= max_rules {
                return Ok(learned);
            }
            if !self.files.fold(rule_count - max_rules) {
                return Err(Error::TooMany { least: rule_count, most: max_rules });
            }
        }
    }

    fn assemble(base: &Policy, files: &FileLearner) -> Learned {
        let (mut policy, mut defeated) = (base.clone(), Vec::new());
        let denies = PatternIndex::of(&base.deny.fs);
        for (function, rule) in files.rules() {
            if denies.rights_for(&rule).intersects(rule.rights()) {
                defeated.push(rule.to_string());
            }
            match function {
                None => policy.allow.fs.push(rule),
                Some(name) => policy.functions.entry(name.into()).or_default().push(rule),
            }
        }
        policy.allow.simplify();
        for rules in policy.functions.values_mut() {
            let mut function_rules = Rules { fs: std::mem::take(rules), ..Rules::default() };
            function_rules.simplify();
            *rules = function_rules.fs;
        }
        Learned { policy, widenings: files.widenings(), defeated }
    }
}

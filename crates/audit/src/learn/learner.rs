//! Passes each event to the learner for its kind, and assembles the policy.

use wasmlsm_policy::edit::PatternIndex;
use wasmlsm_policy::rule::{DevRule, FileRule, parse_list};
use wasmlsm_policy::{Policy, Rules, limits};

use super::cautions::Cautions;
use super::error::Error;
use super::files::FileLearner;
use super::fold::Widening;
use super::network::NetworkLearner;
use super::stand_ins::StandIn;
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
    devices: Rules,
    cautions: Cautions,
    /// The number of events that the logs report as lost.
    pub dropped: u64,
    /// The first few denials for which no rule was learned, as messages.
    pub unlearned: Vec<String>,
}

/// A learned policy, with the facts that a user should check before applying it.
#[derive(Debug)]
pub struct Learned {
    /// The base policy with the learned rules added.
    pub policy: Policy,
    /// The rules that folding created, which grant more than the events needed.
    pub widenings: Vec<Widening>,
    /// The other rules that grant more than the events needed.
    pub stand_ins: Vec<StandIn>,
    /// The learned rules that a deny rule of the base policy overrides.
    pub defeated: Vec<String>,
    /// The reasons why the policy may be incomplete or risky, as messages.
    pub cautions: Vec<String>,
}

impl Learned {
    /// One message for each rule that grants more than the events needed.
    pub fn widened(&self) -> impl Iterator<Item = String> {
        let folds = self.widenings.iter().map(ToString::to_string);
        folds.chain(self.stand_ins.iter().map(ToString::to_string))
    }

    /// All that the user should check: [`Self::widened`], followed by the cautions.
    pub fn warnings(&self) -> Vec<String> {
        self.widened().chain(self.cautions.iter().cloned()).collect()
    }
}

impl Learner {
    /// Creates a learner that adds rules to `base`. With `by_function`, each file rule is given
    /// only to the Wasm function that needed it.
    pub fn new(base: Policy, by_function: bool) -> Self {
        let (files, network) = (FileLearner::new(&base), NetworkLearner::new(&base));
        let (devices, cautions, unlearned) = Default::default();
        Self { base, by_function, files, network, devices, cautions, dropped: 0, unlearned }
    }

    /// Learns from one event. A task's events must come in their order.
    pub fn observe(&mut self, event: &Event) -> Result<(), Error> {
        let rules = event.needs.as_ref().or(event.allow.as_ref()).map_or("", |rules| rules);
        // A rule that does not parse is listed in `unlearned` rather than silently skipped.
        let valid = rules.split_once('=').filter(|_| crate::message::is_valid_annotation(rules));
        // In the records of earlier releases, a socket or a lookup has advice but no rule.
        let has_advice = event.note.as_ref().is_some_and(|note| note.starts_with("allow"));
        self.cautions.observe(event);
        match (event.op, valid) {
            (Op::Start, _) => self.files.add_fold_limits(&event.secrets, &event.programs),
            (Op::Drop, _) => self.dropped = self.dropped.saturating_add(event.count),
            (Op::Taint | Op::Unknown, _) => {}
            (_, Some(("fs-allow", rules))) => {
                let function =
                    event.function.as_deref().filter(|name| self.by_function && !name.is_empty());
                self.files.observe(event, rules, function)?;
            }
            (_, Some(("net-allow", rules))) => self.network.observe(event, rules)?,
            (_, Some(("dev-allow", rules))) => {
                let rules = parse_list::<DevRule>(rules).into_iter().flatten();
                self.devices.dev.extend(rules.map(|(rule, _)| rule));
                self.devices.simplify();
            }
            (Op::Socket | Op::Lookup, _) if has_advice || !event.is_denial() => {
                self.network.observe(event, "")?;
            }
            _ if event.verdict == Some(Verdict::Allowed) => {}
            _ if self.unlearned.len() >= MAX_UNLEARNED
                || self.unlearned.contains(&event.to_string()) => {}
            _ => self.unlearned.push(event.to_string()),
        }
        Ok(())
    }

    /// Returns the learned policy, folded until it has at most `max_rules` rules.
    pub fn finish(mut self, max_rules: Option<usize>) -> Result<Learned, Error> {
        let max_rules = max_rules.unwrap_or(limits::MAX_RULES).min(limits::MAX_RULES);
        let (net, network_stand_ins) = std::mem::take(&mut self.network).finish();
        self.base.allow.add(Rules { net, ..std::mem::take(&mut self.devices) });
        self.files.normalize();
        self.files.merge_volatile();
        loop {
            let mut learned = self.assemble();
            let rule_count = learned.policy.rule_count();
            if rule_count <= max_rules {
                learned.stand_ins = [self.files.stand_ins(), network_stand_ins].concat();
                return Ok(learned);
            }
            if !self.files.fold(rule_count - max_rules) {
                return Err(Error::TooMany { least: rule_count, most: max_rules });
            }
        }
    }

    fn assemble(&self) -> Learned {
        let (mut policy, mut defeated) = (self.base.clone(), Vec::new());
        let denies = PatternIndex::of(&self.base.deny.fs);
        let (functions, rules): (Vec<_>, Vec<FileRule>) = self.files.rules().unzip();
        let mut cautions = self.gaps();
        cautions.extend(self.cautions.warnings(&rules, &self.files.writable_and_executable()));
        for (function, rule) in functions.into_iter().zip(rules) {
            if denies.rights_for(&rule).intersects(rule.rights()) {
                cautions.push(format!(
                    "`{rule}` is needed, but a deny rule of the merged policy overrides it"
                ));
                defeated.push(rule.to_string());
            }
            match function {
                None => policy.allow.fs.push(rule),
                Some(name) => policy.functions.entry(name.into()).or_default().push(rule),
            }
        }
        cautions.extend(self.cautions.deny_unused_secrets(&self.base, &mut policy));
        policy.allow.simplify();
        for rules in policy.functions.values_mut() {
            let mut function_rules = Rules { fs: std::mem::take(rules), ..Rules::default() };
            function_rules.simplify();
            *rules = function_rules.fs;
        }
        let widenings = self.files.widenings();
        Learned { policy, widenings, stand_ins: Vec::new(), defeated, cautions }
    }

    /// The warnings about operations that the policy may not allow.
    fn gaps(&self) -> Vec<String> {
        let dropped = (self.dropped > 0).then(|| {
            format!(
                "{} events were dropped, so rules may be missing; run the task again in audit mode \
                 under this policy, and add the new rules with `--merge`",
                self.dropped
            )
        });
        let unlearned = self.unlearned.iter().map(|denial| match denial.contains("ipc-allow=") {
            true => format!("IPC rules are not learned: {denial}"),
            false => format!("no rule would help: {denial}"),
        });
        dropped.into_iter().chain(unlearned).collect()
    }
}

//! Evaluates operations against all the rules of one task.

use std::path::Path;

use super::decision::{Decision, Verdict};
use super::rule_set::{NetCall, RuleSet};
use crate::rule::{HostName, NetRule, Protocol};
use crate::{
    AuditContext, FileAccess, FileOp, FileVerdict, IsActive, NetAccess, NetVerdict, Policy, Rights,
};

/// Decides file and network operations for one task. See the [module documentation](super).
#[derive(Debug)]
pub struct Evaluator {
    /// The rules that deny operations. In audit mode, they are the most that the node allows.
    enforced: RuleSet,
    /// In audit mode, the task's own rules. Violating them is recorded, but not denied.
    recorded_only: Option<RuleSet>,
    watched: AuditContext,
    network_audit_rules: Vec<NetRule>,
    network_taint_rules: Vec<NetRule>,
    has_startup_rules: bool,
}

impl Evaluator {
    /// Creates the evaluator for `policy`. `files` and `watched` are the policy's file rules, with
    /// their paths resolved in the task's container.
    pub fn new(policy: &Policy, files: FileAccess, mut watched: AuditContext) -> Self {
        let requested = policy.requested();
        Self {
            enforced: RuleSet::new(policy, files),
            recorded_only: watched.trial.take().map(|files| RuleSet::new(requested, files)),
            watched,
            network_audit_rules: requested.audit.net.clone(),
            network_taint_rules: requested.taint.net.clone(),
            has_startup_rules: !requested.startup.is_empty(),
        }
    }

    /// Decides a file operation, such as an open. Its paths must have their symlinks resolved.
    ///
    /// `is_active` says which startup rules and function rules apply at this moment.
    pub fn evaluate_file(
        &self,
        operation: FileOp<'_>,
        is_active: IsActive<'_>,
    ) -> Decision<FileVerdict> {
        let (verdict, reason) = self.evaluate(FileVerdict::Allowed, |rules| {
            rules.files().evaluate_when(operation, is_active)
        });
        let taint =
            matching_rule(&self.watched.taint, operation).filter(|_| verdict != Verdict::Denied);
        let is_audited = matching_rule(&self.watched.audit, operation).is_some();
        Decision { verdict, why: reason, is_audited, taint: taint.map(String::from) }
    }

    /// Decides a connect, bind or listen. Startup rules apply only until the task is `tainted`.
    pub fn evaluate_address(&self, call: NetCall<'_>, tainted: bool) -> Decision<NetVerdict> {
        let (verdict, reason) =
            self.evaluate(NetVerdict::Allowed, |rules| rules.evaluate_address(call, tainted));
        // The wildcard bind that a client makes before it connects is neither audited nor tainting.
        let is_explicit = !call.operation.is_implicit(call.address);
        let matches = |rule: &NetRule| is_explicit && call.is_matched_by(rule);
        let taint = (self.network_taint_rules.iter())
            .find(|rule| matches(rule))
            .filter(|_| verdict != Verdict::Denied)
            .map(|rule| format!("taint.net={rule}"));
        let is_audited = self.network_audit_rules.iter().any(matches);
        Decision { verdict, why: reason, is_audited, taint }
    }

    /// Decides whether the task may create a socket. It may if any rule, a startup rule included,
    /// lets it connect or bind with `protocol`.
    pub fn evaluate_socket(&self, protocol: Protocol) -> Verdict {
        self.evaluate(true, |rules| rules.network(false).uses(protocol)).0
    }

    /// Decides whether the task may look up the host name `name`.
    pub fn evaluate_lookup(&self, name: &HostName, tainted: bool) -> Verdict {
        self.evaluate(true, |rules| rules.network(tainted).allows_lookup(name)).0
    }

    /// Runs `check` on the enforced rules, and then on the rules that audit mode only records.
    /// The first result other than `allowed` determines the verdict, and is returned as its reason.
    fn evaluate<R: PartialEq>(&self, allowed: R, check: impl Fn(&RuleSet) -> R) -> (Verdict, R) {
        let reason = check(&self.enforced);
        if reason != allowed {
            return (Verdict::Denied, reason);
        }
        match self.recorded_only.as_ref().map(check) {
            Some(reason) if reason != allowed => (Verdict::WouldDeny, reason),
            _ => (Verdict::Allowed, allowed),
        }
    }

    /// The `taint` rule that would no longer cover a file after `operation` renames or hard-links
    /// it.
    ///
    /// Only the gate needs this, because it identifies a file by its path. The BPF LSM identifies
    /// the file by its mount, so a rename cannot evade the rule there.
    pub fn taint_rule_evaded_by(&self, operation: FileOp<'_>) -> Option<String> {
        let (FileOp::Rename { from, to, .. } | FileOp::Link { from, to, .. }) = operation else {
            return None;
        };
        self.watched.taint.rule_escaped_by_move(from, to).map(String::from)
    }

    /// Whether the enforced rules allow appending to `path`, but no other write.
    pub fn is_append_only(&self, path: &Path) -> bool {
        self.enforced.is_append_only(path)
    }

    /// The right to check when `path` is opened for appending: `APPEND` if the enforced or the
    /// requested rules make the file append-only, and `WRITE` otherwise.
    pub fn right_to_append(&self, path: &Path) -> Rights {
        if self.enforced.is_append_only(path) || self.requested_rules().is_append_only(path) {
            Rights::APPEND
        } else {
            Rights::WRITE
        }
    }

    /// Whether the task is in audit mode, in which all its operations are recorded.
    pub fn is_audit_mode(&self) -> bool {
        self.recorded_only.is_some()
    }

    /// Whether the task has startup rules, which end when it is tainted.
    pub fn has_startup_rules(&self) -> bool {
        self.has_startup_rules
    }

    /// The file rules that are enforced.
    pub fn files(&self) -> &FileAccess {
        self.enforced.files()
    }

    /// The network rules that are enforced before the task is tainted, or afterwards.
    pub fn network(&self, tainted: bool) -> &NetAccess {
        self.enforced.network(tainted)
    }

    /// The rules that the task asked for. They differ from the enforced rules only in audit mode.
    pub fn requested_rules(&self) -> &RuleSet {
        self.recorded_only.as_ref().unwrap_or(&self.enforced)
    }

    /// The resolved `audit` and `taint` file rules, and the paths by which the guest knows its
    /// volumes.
    pub fn watched(&self) -> &AuditContext {
        &self.watched
    }
}

/// The `audit` or `taint` rule among `rules` that names a right which `operation` needs.
fn matching_rule<'a>(rules: &'a FileAccess, operation: FileOp<'_>) -> Option<&'a str> {
    if rules.is_empty() {
        return None;
    }
    let rule_on = |path, rights| rules.rule_for(path, rights, &|_| true).map(|(_, rule)| rule);
    // Creating or removing a file needs rights on its directory, but a rule may name the file
    // itself.
    operation.required_rights().find_map(|(path, rights)| {
        rule_on(path, rights).or_else(|| rule_on(operation.path(), rights))
    })
}

//! The file and network rules of one policy, in the form in which they are evaluated.

use std::net::SocketAddr;
use std::path::Path;

use crate::rule::{HostName, NetRule, Protocol};
use crate::{FileAccess, NetAccess, NetOp, NetVerdict, Policy, Rights};

/// A connect, bind or listen, with the address that it uses.
#[derive(Debug, Clone, Copy, Hash)]
pub struct NetCall<'a> {
    /// Which of the three calls this is.
    pub operation: NetOp,
    /// The socket's protocol.
    pub protocol: Protocol,
    /// The remote address of a connect, or the local address of a bind or listen.
    pub address: SocketAddr,
    /// The host names that have resolved to the address, the most recent last.
    pub names: &'a [HostName],
}

impl NetCall<'_> {
    /// Whether `rule` applies to this call.
    pub fn is_matched_by(self, rule: &NetRule) -> bool {
        rule.matches(self.operation, self.protocol, self.address, self.names)
    }
}

/// The file and network rules of one policy.
#[derive(Debug)]
pub struct RuleSet {
    files: FileAccess,
    /// The network rules including the startup rules.
    network_before_taint: NetAccess,
    /// The network rules without the startup rules.
    network_after_taint: NetAccess,
}

impl RuleSet {
    pub(super) fn new(policy: &Policy, files: FileAccess) -> Self {
        Self {
            files,
            network_before_taint: NetAccess::of(policy),
            network_after_taint: NetAccess::after_taint(policy),
        }
    }

    /// The file rules.
    pub fn files(&self) -> &FileAccess {
        &self.files
    }

    /// The network rules that apply before the task is tainted, or afterwards.
    pub fn network(&self, tainted: bool) -> &NetAccess {
        if tainted { &self.network_after_taint } else { &self.network_before_taint }
    }

    pub(super) fn is_append_only(&self, path: &Path) -> bool {
        self.files.allowed(path) & (Rights::WRITE | Rights::APPEND) == Rights::APPEND
    }

    pub(super) fn evaluate_address(&self, call: NetCall<'_>, tainted: bool) -> NetVerdict {
        let NetCall { operation, protocol, address, names } = call;
        // A socket that was bound under a startup rule may still start listening after the taint.
        // A rule that covers port 0 does not count, because listening on an unbound socket binds
        // it.
        let allowed_bind = |rule: &NetRule| !rule.ports.contains(&0) && call.is_matched_by(rule);
        let was_bound_at_startup = || {
            operation == NetOp::Listen && self.network_before_taint.allow.iter().any(allowed_bind)
        };
        let rules = self.network(tainted && !was_bound_at_startup());
        rules.evaluate_resolved(operation, protocol, address, names)
    }
}

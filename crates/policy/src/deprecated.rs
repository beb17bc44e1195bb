//! The former names of public items, kept so that existing callers still compile.
//!
//! Each module re-exports its former names from here.

#![allow(missing_docs)]

use std::net::SocketAddr;
use std::path::Path;

use crate::edit::{Difference, PatternIndex};
use crate::node::{CompileBudget, parse_size};
use crate::path::KERNEL_DIRECTORIES;
use crate::rule::{
    Action, DevRule, FileRule, Flag, HostName, IpcRule, NetRule, ParseError, Protocol, SpannedText,
};
use crate::{
    AuditContext, Ceiling, Diagnostics, FileAccess, FileOp, FileVerdict, IsActive, KernelSupport,
    NetAccess, NetOp, NetVerdict, Plan, Policy, Rights, Rules, limits,
};

#[deprecated(note = "renamed to `ParseError`")]
pub type Fault = ParseError;

#[deprecated(note = "renamed to `SpannedText`")]
pub type Text<'a> = SpannedText<'a>;

#[deprecated(note = "renamed to `IsActive`")]
pub type Holds<'a> = IsActive<'a>;

#[deprecated(note = "renamed to `AuditContext`")]
pub type Watched = AuditContext;

#[deprecated(note = "renamed to `KernelSupport`")]
pub type Support = KernelSupport;

#[deprecated(note = "renamed to `CompileBudget`")]
pub type Compile = CompileBudget;

#[deprecated(note = "renamed to `PatternIndex`")]
pub type Patterns = PatternIndex;

#[deprecated(note = "renamed to `KERNEL_DIRECTORIES`")]
pub const KERNEL_FOLDERS: [&str; 2] = KERNEL_DIRECTORIES;

#[deprecated(note = "renamed to `MAX_BYTES`")]
pub const SIZE: usize = limits::MAX_BYTES;

#[deprecated(note = "renamed to `MAX_RULES`")]
pub const RULES: usize = limits::MAX_RULES;

#[deprecated(note = "renamed to `MAX_PATH_BYTES`")]
pub const PATH: usize = limits::MAX_PATH_BYTES;

#[deprecated(note = "renamed to `MAX_DEPTH`")]
pub const DEPTH: usize = limits::MAX_DEPTH;

#[deprecated(note = "renamed to `MAX_NODES`")]
pub const NODES: usize = limits::MAX_NODES;

#[deprecated(note = "renamed to `parse_size`")]
pub fn bytes(text: &str) -> Option<u64> {
    parse_size(text)
}

impl Diagnostics {
    #[deprecated(note = "renamed to `MAX_ERRORS`")]
    pub const MOST: usize = Self::MAX_ERRORS;
}

impl Policy {
    #[deprecated(note = "renamed to `into_audit_mode`")]
    pub fn put_on_trial(self) -> Self {
        self.into_audit_mode()
    }

    #[deprecated(note = "renamed to `requested`")]
    pub fn stated(&self) -> &Self {
        self.requested()
    }

    #[deprecated(note = "renamed to `records_allowed_operations`")]
    pub fn records_what_is_allowed(&self) -> bool {
        self.records_allowed_operations()
    }

    #[deprecated(note = "renamed to `difference`")]
    pub fn beyond(&self, other: &Self) -> Vec<Difference> {
        self.difference(other)
    }
}

impl Rules {
    #[deprecated(note = "renamed to `simplify`")]
    pub fn tidy(&mut self) {
        self.simplify();
    }

    #[deprecated(note = "renamed to `overlapping`")]
    pub fn meeting(&self, other: &Self) -> Self {
        self.overlapping(other)
    }

    #[deprecated(note = "renamed to `difference`")]
    pub fn beyond(&self, other: &Self) -> Self {
        self.difference(other)
    }
}

impl Ceiling {
    #[deprecated(note = "renamed to `cause_and_remedy`")]
    pub fn excess(&self) -> (String, &'static str) {
        self.cause_and_remedy()
    }
}

impl Plan {
    #[deprecated(note = "renamed to `allows_every_socket`")]
    pub fn every_socket(&self) -> bool {
        self.allows_every_socket()
    }

    #[deprecated(note = "renamed to `bpf_enforces_taint`")]
    pub fn bpf_taints(&self) -> bool {
        self.bpf_enforces_taint()
    }

    #[deprecated(note = "renamed to `landlock_enforces_taint`")]
    pub fn landlock_taints(&self) -> bool {
        self.landlock_enforces_taint()
    }

    #[deprecated(note = "renamed to `landlock_restricts_truncate`")]
    pub fn landlock_truncates(&self) -> bool {
        self.landlock_restricts_truncate()
    }
}

impl FileAccess {
    #[deprecated(note = "renamed to `evaluate`")]
    pub fn judge(&self, operation: FileOp<'_>) -> FileVerdict {
        self.evaluate(operation)
    }

    #[deprecated(note = "renamed to `evaluate_when`")]
    pub fn judge_when(&self, operation: FileOp<'_>, is_active: IsActive<'_>) -> FileVerdict {
        self.evaluate_when(operation, is_active)
    }

    #[deprecated(note = "renamed to `protect`")]
    pub fn wall_off(&mut self, path: &Path, reason: &str) {
        self.protect(path, reason);
    }

    #[deprecated(note = "renamed to `stop_inheritance`")]
    pub fn seal(&mut self, path: &Path) {
        self.stop_inheritance(path);
    }

    #[deprecated(note = "renamed to `rule_escaped_by_move`")]
    pub fn rule_left_by_move(&self, from: &Path, to: &Path) -> Option<&str> {
        self.rule_escaped_by_move(from, to)
    }

    #[deprecated(note = "renamed to `is_stricter_than_kernel`")]
    pub fn is_conditional(&self) -> bool {
        self.is_stricter_than_kernel()
    }

    #[deprecated(note = "renamed to `allows_changes_within`")]
    pub fn changes_within(&self, directory: &Path) -> bool {
        self.allows_changes_within(directory)
    }
}

impl<'a> FileOp<'a> {
    #[deprecated(note = "renamed to `required_rights`")]
    pub fn needs(self) -> impl Iterator<Item = (&'a Path, Rights)> {
        self.required_rights()
    }
}

impl Rights {
    #[deprecated(note = "renamed to `with_implied`")]
    pub fn as_flags_give(self) -> Self {
        self.with_implied()
    }

    #[deprecated(note = "renamed to `to_single_flags`")]
    pub fn spelled_out(self) -> String {
        self.to_single_flags()
    }
}

impl NetAccess {
    #[deprecated(note = "renamed to `after_taint`")]
    pub fn once_tainted(policy: &Policy) -> Self {
        Self::after_taint(policy)
    }

    #[deprecated(note = "renamed to `evaluate`")]
    pub fn judge(&self, operation: NetOp, protocol: Protocol, address: SocketAddr) -> NetVerdict {
        self.evaluate(operation, protocol, address)
    }

    #[deprecated(note = "renamed to `evaluate_resolved`")]
    pub fn judge_resolved(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> NetVerdict {
        self.evaluate_resolved(operation, protocol, address, names)
    }
}

impl FileRule {
    #[deprecated(note = "renamed to `directory_only_flag`")]
    pub fn folder_only_flag(&self) -> Option<Flag> {
        self.directory_only_flag()
    }
}

impl NetRule {
    #[deprecated(note = "renamed to `narrowest_for`")]
    pub fn just(
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> Self {
        Self::narrowest_for(operation, protocol, address, names)
    }

    #[deprecated(note = "renamed to `applies_to`")]
    pub fn is_about(&self, action: Action, protocol: Protocol) -> bool {
        self.applies_to(action, protocol)
    }

    #[deprecated(note = "renamed to `describe`")]
    pub fn meaning(&self) -> String {
        self.describe()
    }
}

impl DevRule {
    #[deprecated(note = "renamed to `describe`")]
    pub fn meaning(&self) -> String {
        self.describe()
    }
}

impl IpcRule {
    #[deprecated(note = "renamed to `describe`")]
    pub fn meaning(&self) -> String {
        self.describe()
    }
}

impl PatternIndex {
    #[deprecated(note = "renamed to `rights_for`")]
    pub fn on(&self, rule: &FileRule) -> Rights {
        self.rights_for(rule)
    }
}

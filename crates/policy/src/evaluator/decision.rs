//! The result of evaluating one operation.

use serde::{Deserialize, Serialize};

/// Whether an operation is allowed. Audit records store the names of these variants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// The rules allow the operation.
    Allowed,
    /// The task's rules would deny the operation, but it goes ahead because of audit mode.
    WouldDeny,
    /// The operation is denied.
    Denied,
}

/// The verdict on one operation, with the reason for it and the side effects that rules ask for.
///
/// `R` is [`FileVerdict`](crate::FileVerdict) or [`NetVerdict`](crate::NetVerdict).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision<R> {
    /// Whether the operation goes ahead.
    pub verdict: Verdict,
    /// The reason for the verdict, such as the missing rights or the exception that applies.
    pub why: R,
    /// Whether an `audit` rule matches the operation.
    pub is_audited: bool,
    /// The `taint` rule that matches the operation. A denied operation never taints the task.
    pub taint: Option<String>,
}

impl<R> Decision<R> {
    /// Whether the operation is recorded even when nobody is tracing the task.
    pub fn is_notable(&self) -> bool {
        self.verdict != Verdict::Allowed || self.is_audited
    }
}

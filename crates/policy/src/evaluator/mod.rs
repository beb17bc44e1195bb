//! Decides whether a task's policy allows one file or network operation.
//!
//! The [`Evaluator`] combines all the rules of one task: the rules that are enforced, the rules
//! that audit mode only records, and the `audit` and `taint` rules. It only computes. It makes no
//! system call, keeps no state between operations and writes no log.
//!
//! # Where a denied open is decided, enforced and logged
//!
//! For a Wasm guest:
//!
//! 1. The gate (the policy check in front of each WASI call, in `crates/engine/src/gate`) resolves
//!    the symlinks in the path and describes the call as a [`FileOp`](crate::FileOp).
//! 2. **Decided:** the gate calls [`Evaluator::evaluate_file`]. That method has
//!    [`FileAccess`](crate::FileAccess) compare the rights that the open needs with the rights that
//!    the rules grant and the exceptions remove, and returns a [`Decision`].
//! 3. **Enforced:** on [`Verdict::Denied`], the gate fails the WASI call with `EACCES` and opens
//!    nothing. Landlock, the mounts and the BPF LSM, which `crates/confine` sets up from the same
//!    policy, confine code that escapes from Wasm.
//! 4. **Logged:** the gate's `Reporter` prints the denial on the task's stderr and sends it out of
//!    the sandbox. In the shim, `AuditLoop::handle` writes it to the audit log.
//!
//! A native program has no gate, so the kernel both decides and enforces. The shim asks the
//! evaluator afterwards, to explain in the log which rule caused the kernel's denial
//! (`kernel_events.rs` in `crates/audit`).

mod decision;
mod evaluate;
mod rule_set;
#[cfg(test)]
mod tests;

pub use decision::{Decision, Verdict};
pub use evaluate::Evaluator;
pub use rule_set::{NetCall, RuleSet};

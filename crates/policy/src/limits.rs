//! How large a policy may be. Each limit is far above what people write.

use std::path::Path;

use crate::{Diagnostics, Policy, Refusal};

/// The most bytes in one annotation, document or configuration file.
pub const SIZE: usize = 4 << 20;
/// The most rules that one task has, from all its sources.
pub const RULES: usize = 50_000;
/// The most bytes in the path of a rule: Linux's own limit.
pub const PATH: usize = 4095;

/// Refuses the text called `name` if it has over [`SIZE`] bytes.
pub fn check_size(name: &str, bytes: usize) -> Result<(), Diagnostics> {
    if bytes <= SIZE {
        return Ok(());
    }
    let message = format!("it is over {} MiB, and so too large to be a policy", SIZE >> 20);
    Err(Diagnostics::about_file(Path::new(name), message, "write rules for folders, not each file"))
}

/// Refuses a policy with over [`RULES`] rules.
pub fn check_count(policy: &Policy) -> Result<(), Refusal> {
    match policy.rule_count() {
        ..=RULES => Ok(()),
        count => Err(Refusal::new(format!(
            "the policy has {count} rules, and a task may have {RULES}; write rules for folders, \
             not each file"
        ))),
    }
}

//! How large a policy may be. Each limit is far above what people write.

use std::path::Path;

use crate::rule::Fault;
use crate::{Diagnostics, Policy, Refusal};

/// The most bytes in one annotation, document or configuration file.
pub const SIZE: usize = 4 << 20;
/// The most rules that one task has, from all its sources.
pub const RULES: usize = 50_000;
/// The most bytes in the path of a rule: Linux's own limit.
pub const PATH: usize = 4095;
/// How deeply a document's lists and maps may nest.
pub const DEPTH: usize = 64;
/// The most keys, values and lists in a YAML document, with each alias counted in full.
pub const NODES: usize = 250_000;
const FEWER: &str = "write rules for folders, not each file";

/// Refuses the text called `name` if it has over [`SIZE`] bytes.
pub fn check_size(name: &str, bytes: usize) -> Result<(), Diagnostics> {
    if bytes <= SIZE {
        return Ok(());
    }
    let message = format!("it is over {} MiB, and so too large to be a policy", SIZE >> 20);
    Err(Diagnostics::about_file(Path::new(name), message, FEWER))
}

/// Refuses a policy with over [`RULES`] rules.
pub fn check_count(policy: &Policy) -> Result<(), Refusal> {
    count_fault(policy).map_or(Ok(()), |fault| Err(Refusal::new(fault.to_string())))
}

pub(crate) fn count_fault(policy: &Policy) -> Option<Fault> {
    let count = Some(policy.rule_count()).filter(|count| *count > RULES)?;
    let message = format!("the policy has {count} rules, and a task may have {RULES}");
    Some(Fault::new(0..0, message, FEWER))
}

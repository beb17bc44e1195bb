//! Limits on the size of a policy. Each limit is far above what a hand-written policy needs.

use std::path::Path;

#[allow(deprecated)]
pub use crate::deprecated::{DEPTH, NODES, PATH, RULES, SIZE};
pub use crate::path::MAX_PATH_BYTES;
use crate::rule::ParseError;
use crate::{Diagnostics, Policy, Refusal};

/// The maximum size of one annotation, policy document or configuration file.
pub const MAX_BYTES: usize = 4 << 20;
/// The maximum number of rules for one task, from all sources together.
pub const MAX_RULES: usize = 50_000;
/// The maximum nesting depth of the lists and maps in a document.
pub const MAX_DEPTH: usize = 64;
/// The maximum number of keys, values and lists in a YAML document, with each alias expanded.
pub const MAX_NODES: usize = 250_000;
const FEWER_RULES_HELP: &str = "write rules for directories, not for each file";

/// Refuses an input of `bytes` bytes if that is over [`MAX_BYTES`]. The error calls the input
/// `name`.
pub fn check_size(name: &str, bytes: usize) -> Result<(), Diagnostics> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let message = format!("it is over {} MiB, and so too large to be a policy", MAX_BYTES >> 20);
    Err(Diagnostics::about_file(Path::new(name), message, FEWER_RULES_HELP))
}

/// Refuses a policy with more than [`MAX_RULES`] rules.
pub fn check_count(policy: &Policy) -> Result<(), Refusal> {
    rule_count_error(policy).map_or(Ok(()), |error| Err(Refusal::new(error.to_string())))
}

pub(crate) fn rule_count_error(policy: &Policy) -> Option<ParseError> {
    let count = Some(policy.rule_count()).filter(|count| *count > MAX_RULES)?;
    let message = format!("the policy has {count} rules, and a task may have {MAX_RULES}");
    Some(ParseError::new(0..0, message, FEWER_RULES_HELP))
}

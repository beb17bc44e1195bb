//! Learns one `SandboxPolicy` from the records of many tasks.

use wasmlsm_policy::{Mode, Policy, printable};

use super::error::Error;
use super::format::{self, Resource};
use super::learner::Learner;
use crate::{Op, Record};

/// A learned `SandboxPolicy`.
#[derive(Debug)]
pub struct LearnedResource {
    /// The resource, as a YAML document.
    pub yaml: String,
    /// What the user should check before applying it.
    pub warnings: Vec<String>,
}

/// Learns one policy from the records of any number of tasks and nodes, which may come in any order.
pub fn sandbox_policy(
    records: impl IntoIterator<Item = Record>,
    resource: &Resource<'_>,
) -> Result<LearnedResource, Error> {
    // What an event means can depend on earlier ones, such as the bind before a reply.
    let mut records = Vec::from_iter(records);
    let order = |record: &Record| (record.event.op != Op::Start, record.time.clone());
    records.sort_by_cached_key(order);
    let (mut learner, mut warnings) = (Learner::new(Policy::default(), false), Vec::new());
    for Record { identity, event, .. } in &records {
        if event.op == Op::Start && event.mode != Some(Mode::Audit) {
            let name = identity.pod.as_ref().unwrap_or(&identity.container);
            warnings.push(not_audited_warning(&printable(name)));
        }
        learner.observe(event)?;
    }
    let learned = learner.finish(None)?;
    warnings.dedup();
    warnings.extend(learned.warnings());
    Ok(LearnedResource { yaml: format::sandbox_policy(&learned.policy, resource)?, warnings })
}

/// The warning for learning from `task`, whose log lacks its allowed operations.
pub fn not_audited_warning(task: &str) -> String {
    format!(
        "{task} did not run in audit mode, so its log has only the operations that were denied or \
         traced"
    )
}

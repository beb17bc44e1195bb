//! Suggests the IPC rule that an operation needs. The kernel's report does not name the peer.

use wasmlsm_policy::rule::{IpcKind, IpcRule};
use wasmlsm_policy::{HintContext, Rules};

use super::{Advice, Suggestion, first_accepted};

const OTHER_CAUSE: &str = "an `ipc-deny` rule, or the policy of the other task, forbids it";
const NAME_THE_PEER: &str =
    "the other task's policy must allow it too; add its name to narrow the rule";

/// The rule that allows IPC of `kind` with every peer that the node permits.
pub(crate) fn for_kind(hints: &HintContext, kind: IpcKind) -> Advice {
    let has_kind = |rule: &&IpcRule| rule.kind.is_none_or(|own| own == kind);
    let is_total = |rule: &&IpcRule| rule.peer.is_none() && rule.signals.is_empty();
    if let Some(rule) = hints.ipc_denies.iter().filter(has_kind).find(is_total) {
        return Err(format!("`ipc-deny={rule}` forbids it"));
    }
    // Without any allow rule, the task's own policy allows all that it does not deny.
    if hints.ipc_allows.is_empty()
        || hints.ipc_allows.iter().filter(has_kind).any(|rule| is_total(&rule))
    {
        return Err(OTHER_CAUSE.into());
    }
    let of_ceilings = hints.acceptance.ceilings().flat_map(|ceiling| &ceiling.policy.allow.ipc);
    let of_ceilings = (of_ceilings.filter(has_kind))
        .filter(|rule| !hints.ipc_allows.contains(rule))
        .map(|rule| IpcRule { kind: Some(kind), ..rule.clone() });
    let every_peer = IpcRule { kind: Some(kind), peer: None, signals: Vec::new() };
    let rule = first_accepted([every_peer].into_iter().chain(of_ceilings), |rule| {
        hints.acceptance.check_added(Rules { ipc: vec![rule.clone()], ..Rules::default() })
    })?;
    let note = rule.peer.is_none().then(|| NAME_THE_PEER.into());
    Ok(Suggestion {
        annotation: format!("ipc-allow={rule}"),
        flag: None,
        notes: Vec::from_iter(note),
    })
}

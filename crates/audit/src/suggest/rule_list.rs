//! Fits suggested file rules into the task's list of allow rules.
//!
//! A list is refused if one rule [appears to narrow](Rights::appear_to_narrow) another, as
//! `/data/a:W` does beside `/data:MReg,W`. The user may add any of the rules that one run suggests,
//! so no two of them, and none of them with the policy's own rules, may form such a pair.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use wasmlsm_policy::{AuditContext, Rights, RuleDestination};

use super::history::FileHistory;

pub(super) const CONFLICT: &str = "remove any rule that then takes nothing away from another";

/// Returns rules that grant at least what `rules` do, and that the list will accept. The flag says
/// whether the list has a pair nonetheless, as with `append` beneath `W`.
pub(super) fn fit(
    watched: &AuditContext,
    history: &FileHistory,
    rules: &[(PathBuf, Rights)],
) -> (Vec<(PathBuf, Rights)>, bool) {
    let has_narrower = |path: &Path, rights: Rights| {
        let narrows = |inner: &Path, inner_rights: Rights| {
            inner_rights.appear_to_narrow(rights) && inner != path && inner.starts_with(path)
        };
        // The rules of a document have been translated to the host's paths.
        let is_listed = |(inner, rights): &(OsString, Rights)| match watched.hints.destination {
            RuleDestination::Document => narrows(&watched.guest_path(inner.as_ref()), *rights),
            RuleDestination::Container | RuleDestination::Flag => narrows(inner.as_ref(), *rights),
        };
        watched.hints.file_allows.iter().any(is_listed) || history.find_suggested(narrows).is_some()
    };
    let (mut fitted, mut has_conflict) = (Vec::new(), false);
    for (path, rights) in rules {
        let parts = if has_narrower(path, *rights) { split(*rights) } else { vec![*rights] };
        for part in parts {
            has_conflict |= has_narrower(path, part);
            let wider = history.find_suggested(|outer, outer_rights| {
                part.appear_to_narrow(outer_rights) && path.starts_with(outer)
            });
            let rule = wider.unwrap_or((path.clone(), part));
            history.note_suggested(&rule);
            if !fitted.contains(&rule) {
                fitted.push(rule);
            }
        }
    }
    (fitted, has_conflict)
}

/// Splits `rights` so that each part has at most one flag that changes something.
fn split(rights: Rights) -> Vec<Rights> {
    let others = ((rights & Rights::CHANGE) - Rights::W).iter();
    let parts = [rights - Rights::CHANGE].into_iter().chain(others).chain([rights & Rights::W]);
    parts.filter(|part| !part.is_empty()).collect()
}

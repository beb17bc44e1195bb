//! Suggests a `dev-allow` rule where a file rule for a device would not do.

use std::path::Path;

use wasmlsm_policy::rule::{DevAccess, DevNumbers, DevRule, DevTarget};
use wasmlsm_policy::{HintContext, Rights, RuleDestination, Rules};

use super::Suggestion;

/// Whether `path` is a pseudo-terminal, whose number a file rule cannot know in advance, or the
/// device that creates one.
pub(super) fn is_pseudo_terminal(path: &Path) -> bool {
    path.parent() == Some(Path::new("/dev/pts")) || path == "/dev/ptmx"
}

/// The narrowest device rule that grants `rights` on `path`, if the node accepts it.
pub(super) fn suggest(hints: &HintContext, path: &Path, rights: Rights) -> Option<Suggestion> {
    let target = match numbers_of(hints, path) {
        _ if hints.destination != RuleDestination::Container => return None,
        _ if is_pseudo_terminal(path) => DevTarget::Terminal,
        numbers => DevTarget::Numbered(numbers?),
    };
    let rule = DevRule { target, access: access_for(rights) };
    hints.acceptance.check_added(Rules { dev: vec![rule], ..Rules::default() }).ok()?;
    Some(Suggestion { annotation: format!("dev-allow={rule}"), ..Suggestion::default() })
}

/// The `dev-deny` rule that would still deny `rights` on `path` after an allow rule was added.
pub(super) fn denying_rule(hints: &HintContext, path: &Path, rights: Rights) -> Option<DevRule> {
    let DevNumbers { kind, major, minor } = numbers_of(hints, path)?;
    let (major, minor) = major.zip(minor)?;
    hints.device_denies.iter().copied().find(|rule| {
        rule.target.includes(kind, major, minor) && rule.access.rights().intersects(rights)
    })
}

fn numbers_of(hints: &HintContext, path: &Path) -> Option<DevNumbers> {
    hints.devices.iter().find(|(node, _)| path == node).map(|(_, numbers)| *numbers)
}

fn access_for(rights: Rights) -> DevAccess {
    match (rights.contains(Rights::READ), rights.intersects(Rights::W)) {
        (true, true) => DevAccess::Both,
        (false, true) => DevAccess::Write,
        (_, false) => DevAccess::Read,
    }
}

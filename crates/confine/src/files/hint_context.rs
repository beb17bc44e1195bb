//! Collects the facts about a container that decide which rule a denial can suggest.

use wasmlsm_policy::rule::DevNumbers;
use wasmlsm_policy::{Acceptance, HintContext, Plan};

use super::ceiling::ResolvedCeiling;
use super::implicit::{self, Device};
use super::tree::FileTree;
use crate::Result;

/// This must run before the task's own mounts are made, since the next start will not have them.
pub(super) fn collect(
    tree: &FileTree,
    plan: &Plan,
    ceilings: &[ResolvedCeiling],
) -> Result<HintContext> {
    let acceptance = Acceptance::new(plan, ceilings.iter().map(|ceiling| ceiling.files.clone()));
    let names_devices = !plan.policy().deny.dev.is_empty()
        || acceptance.ceilings().any(|ceiling| !ceiling.policy.allow.dev.is_empty());
    let devices = if names_devices { implicit::devices(tree, true)? } else { Vec::new() };
    let devices = devices.into_iter().map(|Device { path, kind, major, minor }| {
        (path.into(), DevNumbers { kind, major: Some(major), minor: Some(minor) })
    });
    let caches = tree.layout.cache.iter().flat_map(|cache| tree.mounts.paths_into(cache));
    let replaceable = caches.filter(|cache| {
        let parent = cache.parent().unwrap_or(cache);
        let mount = tree.mounts.mount_containing(parent);
        mount.is_ok_and(|mount| mount.writable && mount.point.parent().is_some())
    });
    let mounts = tree.mounts.iter().map(|mount| (mount.point.clone().into(), mount.writable));
    Ok(HintContext {
        init_pid: Some(tree.layout.init_pid),
        mounts: mounts.collect(),
        code_caches: replaceable.map(Into::into).collect(),
        devices: devices.collect(),
        ..HintContext::new(plan, acceptance, &tree.layout.cwd)
    })
}

//! Audit mode: builds the policy that is enforced on a task whose requested policy is only
//! recorded.

use crate::ceiling::covers_device;
use crate::rule::NetRule;
use crate::{Policy, Rules};

impl Policy {
    /// Returns a policy that allows all that this policy's ceilings allow, and that has this policy
    /// as its [`trial`](Self::trial).
    ///
    /// The result has the file rules of every ceiling. Their intersection can be computed only once
    /// the paths are resolved in the container, so `wasmlsm-confine` computes it there.
    pub fn into_audit_mode(self) -> Self {
        let ceilings: Vec<_> = self.ceilings.iter().map(|ceiling| &ceiling.policy).collect();
        let mut widest = match ceilings[..] {
            [] => Self::built_in("container").unwrap_or_default(),
            _ => intersect_ceilings(&ceilings),
        };
        for ceiling in &ceilings {
            widest.add(Self { deny: ceiling.deny.clone(), ..Self::default() });
        }
        // The task's own rules for `/proc` and for devices are kept, because `/:*` does not grant
        // those.
        widest.allow.fs.extend(
            self.file_grants().map(|(_, rule)| rule.clone()).filter(|_| ceilings.is_empty()),
        );
        widest.allow.dev.extend(&self.allow.dev);
        // Only the kernel can evaluate the following rules, and it has no audit mode for them, so
        // they stay enforced.
        widest.allow.ipc.clone_from(&self.allow.ipc);
        widest.deny.ipc.clone_from(&self.deny.ipc);
        widest.deny.dev.clone_from(&self.deny.dev);
        widest.capabilities = self.capabilities;
        widest.name.clone_from(&self.name);

        let mut enforced = self.settings();
        enforced.add(widest);
        Self { trial: Some(Box::new(self)), ..enforced }
    }
}

/// The allow rules that all `ceilings` have in common, except that the file rules are only
/// concatenated.
fn intersect_ceilings(ceilings: &[&Policy]) -> Policy {
    let shared = |first: Vec<NetRule>, second: Vec<NetRule>| {
        first
            .iter()
            .flat_map(|rule| second.iter().filter_map(|other| rule.intersection(other)))
            .collect()
    };
    let devices = ceilings.iter().flat_map(|ceiling| ceiling.allow.dev.iter().copied());
    // A rule for a numbered device fails if the device is missing. Such a rule is therefore kept
    // only if the task requested it.
    let devices = devices.filter(|rule| {
        !matches!(rule.target, crate::rule::DevTarget::Numbered(_))
            && ceilings.iter().all(|ceiling| covers_device(&ceiling.allow, rule))
    });
    let allow = Rules {
        fs: ceilings.iter().flat_map(|ceiling| ceiling.allow.fs.clone()).collect(),
        net: ceilings
            .iter()
            .map(|ceiling| ceiling.allow.net.clone())
            .reduce(shared)
            .unwrap_or_default(),
        dev: devices.collect(),
        ipc: Vec::new(),
    };
    Policy {
        allow,
        every_socket: ceilings.iter().all(|ceiling| ceiling.every_socket),
        ..Policy::default()
    }
}

//! Audit mode: what is enforced on a task whose own policy is only recorded.

use crate::ceiling::covers_device;
use crate::rule::NetRule;
use crate::{Policy, Rules};

impl Policy {
    /// All that this policy's ceilings allow, with this policy as its [`trial`](Self::trial).
    ///
    /// It has the file rules of every ceiling. Which of those are within all the others shows only
    /// in a container, so `wasmlsm-confine` cuts them down there.
    pub fn put_on_trial(self) -> Self {
        let ceilings: Vec<_> = self.ceilings.iter().map(|ceiling| &ceiling.policy).collect();
        let mut most = match ceilings[..] {
            [] => Self::built_in("container").unwrap_or_default(),
            _ => within_all(&ceilings),
        };
        for ceiling in &ceilings {
            most.add(Self { deny: ceiling.deny.clone(), ..Self::default() });
        }
        // Rules for `/proc` and for devices give what `/:*` does not.
        most.allow.fs.extend(
            self.file_grants().map(|(_, rule)| rule.clone()).filter(|_| ceilings.is_empty()),
        );
        most.allow.dev.extend(&self.allow.dev);
        // Only the kernel can judge these, and it knows no trial.
        most.allow.ipc.clone_from(&self.allow.ipc);
        most.deny.ipc.clone_from(&self.deny.ipc);
        most.deny.dev.clone_from(&self.deny.dev);
        most.capabilities = self.capabilities;
        most.name.clone_from(&self.name);

        let mut enforced = self.settings();
        enforced.add(most);
        Self { trial: Some(Box::new(self)), ..enforced }
    }
}

fn within_all(ceilings: &[&Policy]) -> Policy {
    let shared = |own: Vec<NetRule>, other: Vec<NetRule>| {
        own.iter().flat_map(|rule| other.iter().filter_map(|each| rule.shared_with(each))).collect()
    };
    let devices = ceilings.iter().flat_map(|ceiling| ceiling.allow.dev.iter().copied());
    // A numbered device is an error where it is missing, so only the task's own rule asks for one.
    let devices = devices.filter(|rule| {
        !matches!(rule.target, crate::rule::DevTarget::Numbered(_))
            && ceilings.iter().all(|ceiling| covers_device(&ceiling.allow, rule))
    });
    let allow = Rules {
        fs: ceilings.iter().flat_map(|ceiling| ceiling.allow.fs.clone()).collect(),
        net: ceilings.iter().map(|own| own.allow.net.clone()).reduce(shared).unwrap_or_default(),
        dev: devices.collect(),
        ipc: Vec::new(),
    };
    Policy { allow, every_socket: ceilings.iter().all(|own| own.every_socket), ..Policy::default() }
}

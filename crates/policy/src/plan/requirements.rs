//! Decides from a policy's rules alone whether it needs the BPF LSM, and for which hooks.

use crate::path::INTERFACE_DIRECTORY;
use crate::rule::FileRule;
use crate::{BpfMode, NetAccess, Policy, Rights};

impl Policy {
    /// Whether an allow rule names [`INTERFACE_DIRECTORY`] itself, with the right to list it.
    /// A rule for a parent does not count, because `/:ro` should not allow any socket.
    pub fn lists_interfaces(&self) -> bool {
        self.allow.fs.iter().any(|rule| {
            rule.path.as_path() == INTERFACE_DIRECTORY && rule.rights().contains(Rights::LIST)
        })
    }

    /// Whether the task is registered with the BPF LSM on a node that has it.
    pub fn wants_bpf(&self) -> bool {
        let benefits = self.name.is_some()
            || !self.deny.dev.is_empty()
            || self.has_ipc_rules()
            || self.needs_file_hooks()
            || !(self.startup.is_empty() && self.taint.is_empty())
            || !(self.allow.net.is_empty() || NetAccess::of(self).is_open());
        self.bpf == BpfMode::Required || (self.bpf == BpfMode::Auto && benefits)
    }

    /// Whether any rule restricts IPC.
    pub fn has_ipc_rules(&self) -> bool {
        !self.allow.ipc.is_empty() || !self.deny.ipc.is_empty()
    }

    /// Whether the rules make some file append-only.
    pub fn has_append_only(&self) -> bool {
        let denies_write_but_not_append =
            |rule: &FileRule| rule.rights() & (Rights::WRITE | Rights::APPEND) == Rights::WRITE;
        self.file_grants().any(|(_, rule)| appends_only(rule))
            || self.deny.fs.iter().any(denies_write_but_not_append)
    }

    /// Whether some file rule needs the BPF LSM's file hooks, because neither Landlock nor a mount
    /// can express it.
    pub fn needs_file_hooks(&self) -> bool {
        self.file_grants().any(|(_, rule)| appends_only(rule))
            || !self.deny.fs.iter().all(is_mountable)
    }
}

/// Whether `rule` has the right to append without the right to write anywhere.
pub(super) fn appends_only(rule: &FileRule) -> bool {
    rule.rights() & (Rights::WRITE | Rights::APPEND) == Rights::APPEND
}

/// Whether a mount can enforce `deny`: it can hide a path or make it read-only, and nothing in
/// between.
pub(super) fn is_mountable(deny: &FileRule) -> bool {
    deny.rights().is_all() || deny.rights() == Rights::CHANGE
}

//! Linux capabilities, as the `capabilities` list of a policy document names them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::rule::{ParseError, SpannedText};

/// The capability names without `CAP_`, indexed by capability number.
pub(crate) const NAMES: [&str; 41] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "DAC_READ_SEARCH",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "LINUX_IMMUTABLE",
    "NET_BIND_SERVICE",
    "NET_BROADCAST",
    "NET_ADMIN",
    "NET_RAW",
    "IPC_LOCK",
    "IPC_OWNER",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYS_CHROOT",
    "SYS_PTRACE",
    "SYS_PACCT",
    "SYS_ADMIN",
    "SYS_BOOT",
    "SYS_NICE",
    "SYS_RESOURCE",
    "SYS_TIME",
    "SYS_TTY_CONFIG",
    "MKNOD",
    "LEASE",
    "AUDIT_WRITE",
    "AUDIT_CONTROL",
    "SETFCAP",
    "MAC_OVERRIDE",
    "MAC_ADMIN",
    "SYSLOG",
    "WAKE_ALARM",
    "BLOCK_SUSPEND",
    "AUDIT_READ",
    "PERFMON",
    "BPF",
    "CHECKPOINT_RESTORE",
];

/// A set of Linux capabilities: bit N is capability N.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// The names of the capabilities in the set, without `CAP_`.
    pub fn names(self) -> Vec<String> {
        let present = NAMES.into_iter().enumerate().filter(|(bit, _)| self.0 >> bit & 1 == 1);
        present.map(|(_, name)| name.into()).collect()
    }

    /// Adds the capability `name`, written with or without `CAP_`.
    pub(crate) fn add(&mut self, name: &str) -> Result<(), ParseError> {
        let name = name.trim();
        let prefixed = name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("CAP_"));
        let table: Vec<(_, u32)> = NAMES.into_iter().zip(0..).collect();
        let name = SpannedText::new(&name[if prefixed { 4 } else { 0 }..]);
        self.0 |= 1 << name.keyword("capability", &table)?;
        Ok(())
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.names().join(", "))
    }
}

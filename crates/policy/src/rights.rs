//! File access rights, and the flags that stand for them in a file rule.

use std::fmt;

use serde::{Deserialize, Serialize};

bitflags::bitflags! {
    /// A set of access rights on a file, or on everything beneath a directory.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct Rights: u32 {
        /// Read a file.
        const READ = 1 << 0;
        /// Write anywhere in a file.
        const WRITE = 1 << 1;
        /// Write at the end of a file.
        const APPEND = 1 << 2;
        /// Truncate a file.
        const TRUNCATE = 1 << 3;
        /// Execute a file.
        const EXECUTE = 1 << 4;
        /// Call `ioctl` on a device.
        const IOCTL = 1 << 5;
        /// List a directory.
        const LIST = 1 << 6;
        /// Create a regular file.
        const MAKE_FILE = 1 << 7;
        /// Create a directory.
        const MAKE_DIR = 1 << 8;
        /// Create a symlink.
        const MAKE_SYMLINK = 1 << 9;
        /// Create a unix socket.
        const MAKE_SOCKET = 1 << 10;
        /// Create a FIFO.
        const MAKE_FIFO = 1 << 11;
        /// Create a character device.
        const MAKE_CHAR = 1 << 12;
        /// Create a block device.
        const MAKE_BLOCK = 1 << 13;
        /// Remove or rename anything but a directory.
        const REMOVE_FILE = 1 << 14;
        /// Remove or rename a directory.
        const REMOVE_DIR = 1 << 15;
        /// Move or hard-link a file from one directory to another.
        const REFER = 1 << 16;
    }
}

impl Rights {
    /// The rights that a deny rule with these rights removes. Denying `APPEND` also denies `WRITE`,
    /// because writing anywhere includes writing at the end.
    pub(crate) fn as_denied(self) -> Self {
        if self.contains(Self::APPEND) { self | Self::WRITE } else { self }
    }

    /// The `W` flag.
    pub const W: Self = Self::WRITE.union(Self::APPEND).union(Self::TRUNCATE);
    /// The `ro` flag.
    pub const RO: Self = Self::READ.union(Self::LIST);
    /// The `write` flag: every right that changes something.
    pub const CHANGE: Self =
        Self::all().difference(Self::RO).difference(Self::EXECUTE).difference(Self::IOCTL);
    /// The `rw` flag.
    pub const RW: Self =
        Self::RO.union(Self::CHANGE).difference(Self::MAKE_CHAR).difference(Self::MAKE_BLOCK);
    /// The rights that apply to a file that is not a directory.
    pub const ON_FILE: Self = Self::READ.union(Self::W).union(Self::EXECUTE).union(Self::IOCTL);

    /// These rights and those that a rule would grant with them: the `W` flag grants `WRITE`,
    /// `APPEND` and `TRUNCATE` together.
    pub fn with_implied(self) -> Self {
        if self.contains(Self::WRITE) { self | Self::W } else { self }
    }

    /// Whether an allow rule with these rights, beneath one with `outer`, looks as if it took away
    /// some of that rule's write access. A list with such a pair of rules is refused.
    pub fn appear_to_narrow(self, outer: Self) -> bool {
        outer.contains(self) && (outer - self).intersects(Self::CHANGE)
    }

    /// Lists the rights as comma-separated single flags, without group flags such as `rw`.
    pub fn to_single_flags(self) -> String {
        let present = SINGLE_FLAGS.into_iter().filter(|(_, rights)| match *rights {
            Self::W => self.contains(Self::WRITE),
            Self::APPEND => self & (Self::WRITE | Self::APPEND) == Self::APPEND,
            right => self.contains(right),
        });
        present.map(|(name, _)| name).collect::<Vec<_>>().join(",")
    }
}

/// The flags that are not groups, in the order in which they are printed.
pub(crate) const SINGLE_FLAGS: [(&str, Rights); 17] = [
    ("R", Rights::READ),
    ("RDir", Rights::LIST),
    ("X", Rights::EXECUTE),
    ("MReg", Rights::MAKE_FILE),
    ("MDir", Rights::MAKE_DIR),
    ("MSym", Rights::MAKE_SYMLINK),
    ("MSock", Rights::MAKE_SOCKET),
    ("MFifo", Rights::MAKE_FIFO),
    ("MChar", Rights::MAKE_CHAR),
    ("MBlock", Rights::MAKE_BLOCK),
    ("W", Rights::W),
    ("append", Rights::APPEND),
    ("Trunc", Rights::TRUNCATE),
    ("D", Rights::REMOVE_FILE),
    ("DDir", Rights::REMOVE_DIR),
    ("Refer", Rights::REFER),
    ("Ioctl", Rights::IOCTL),
];

/// The flags that stand for several rights, widest first.
pub(crate) const GROUP_FLAGS: [(&str, Rights); 5] = [
    ("*", Rights::all()),
    ("rw", Rights::RW),
    ("write", Rights::CHANGE),
    ("read", Rights::RO.union(Rights::EXECUTE)),
    ("ro", Rights::RO),
];

/// Prints flags that parse back to exactly these rights.
impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut flags = Vec::new();
        let mut remaining = *self;
        for (name, rights) in GROUP_FLAGS.into_iter().chain(SINGLE_FLAGS) {
            if remaining.contains(rights) {
                flags.push(name);
                remaining -= rights;
            } else if rights == Self::W && remaining.contains(Self::WRITE) {
                flags.push(name);
                flags.extend((!remaining.contains(Self::APPEND)).then_some("-append"));
                flags.extend((!remaining.contains(Self::TRUNCATE)).then_some("-Trunc"));
                remaining -= rights;
            }
        }
        f.write_str(&flags.join(","))
    }
}

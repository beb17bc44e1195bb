//! File rights, and the flags that name them.

use std::fmt;

use serde::{Deserialize, Serialize};

bitflags::bitflags! {
    /// A set of things that may be done to a file or beneath a folder.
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
        /// Send a device an ioctl.
        const IOCTL = 1 << 5;
        /// List a folder.
        const LIST = 1 << 6;
        /// Make a regular file.
        const MAKE_FILE = 1 << 7;
        /// Make a folder.
        const MAKE_DIR = 1 << 8;
        /// Make a symbolic link.
        const MAKE_SYMLINK = 1 << 9;
        /// Make a unix socket.
        const MAKE_SOCKET = 1 << 10;
        /// Make a FIFO.
        const MAKE_FIFO = 1 << 11;
        /// Make a character device.
        const MAKE_CHAR = 1 << 12;
        /// Make a block device.
        const MAKE_BLOCK = 1 << 13;
        /// Remove or rename anything but a folder.
        const REMOVE_FILE = 1 << 14;
        /// Remove or rename a folder.
        const REMOVE_DIR = 1 << 15;
        /// Move or link between folders.
        const REFER = 1 << 16;
    }
}

impl Rights {
    /// What denying these rights takes away. Whoever may write anywhere may write at the end.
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
    /// The rights that mean something on what is not a folder.
    pub const ON_FILE: Self = Self::READ.union(Self::W).union(Self::EXECUTE).union(Self::IOCTL);

    /// These rights and those that come with them in a rule: `W` is three.
    pub fn as_flags_give(self) -> Self {
        if self.contains(Self::WRITE) { self | Self::W } else { self }
    }

    /// Each right by its own flag, with no groups.
    pub fn spelled_out(self) -> String {
        let held = SINGLES.into_iter().filter(|(_, rights)| match *rights {
            Self::W => self.contains(Self::WRITE),
            Self::APPEND => self & (Self::WRITE | Self::APPEND) == Self::APPEND,
            right => self.contains(right),
        });
        held.map(|(name, _)| name).collect::<Vec<_>>().join(",")
    }
}

/// The flags that stand for one right, in the order that they are printed.
pub(crate) const SINGLES: [(&str, Rights); 17] = [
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
pub(crate) const GROUPS: [(&str, Rights); 5] = [
    ("*", Rights::all()),
    ("rw", Rights::RW),
    ("write", Rights::CHANGE),
    ("read", Rights::RO.union(Rights::EXECUTE)),
    ("ro", Rights::RO),
];

/// Flags that parse back to these rights.
impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut flags = Vec::new();
        let mut left = *self;
        for (name, rights) in GROUPS.into_iter().chain(SINGLES) {
            if left.contains(rights) {
                flags.push(name);
                left -= rights;
            } else if rights == Self::W && left.contains(Self::WRITE) {
                flags.push(name);
                flags.extend((!left.contains(Self::APPEND)).then_some("-append"));
                flags.extend((!left.contains(Self::TRUNCATE)).then_some("-Trunc"));
                left -= rights;
            }
        }
        f.write_str(&flags.join(","))
    }
}

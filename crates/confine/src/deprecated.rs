//! The former names of public items. They keep existing callers compiling, and each one forwards to
//! the item that replaced it.

#![allow(missing_docs)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use crate::Result;
use crate::bpf::watch::{
    EventFilter, EventReader, EventSource, FileEvent, KernelEvent, KernelOperation, Subscription,
};
use crate::bpf::{PinnedVersion, remove_stale_entries};
use crate::cgroup2::Hierarchy;
use crate::files::{FileTree, Layout};
use crate::mount_api::Attributes;
use crate::node::PolicyDirectory;

#[deprecated(note = "renamed to `KernelEvent`")]
pub type Sight = KernelEvent;

#[deprecated(note = "renamed to `KernelOperation`")]
pub type Seen = KernelOperation;

#[deprecated(note = "renamed to `FileEvent`")]
pub type FileSight = FileEvent;

#[deprecated(note = "renamed to `Subscription`")]
pub type Ticket = Subscription;

#[deprecated(note = "renamed to `EventSource`")]
pub type Watchers = EventSource;

#[deprecated(note = "renamed to `EventReader`")]
pub type Watch = EventReader;

#[deprecated(note = "renamed to `EventFilter`")]
pub type Interest = EventFilter;

#[deprecated(note = "renamed to `PinnedVersion`")]
pub type Version = PinnedVersion;

#[deprecated(note = "renamed to `FileTree`")]
pub type Tree = FileTree;

#[deprecated(note = "renamed to `PolicyDirectory`")]
pub type PolicyFolder = PolicyDirectory;

/// A type alias cannot be called as the constructor of a tuple struct, so this function stands in.
#[deprecated(note = "renamed to `PolicyDirectory`")]
#[allow(non_snake_case)]
pub fn PolicyFolder(path: PathBuf) -> PolicyDirectory {
    PolicyDirectory(path)
}

#[deprecated(note = "renamed to `remove_stale_entries`")]
pub fn collect() -> Result<()> {
    remove_stale_entries()
}

impl EventSource {
    #[deprecated(note = "renamed to `subscribe`")]
    pub fn enlist(&self, cgroup: u64, report_allowed: bool) -> Result<Subscription> {
        self.subscribe(cgroup, report_allowed)
    }
}

impl EventReader {
    #[deprecated(note = "renamed to `set_report_allowed`")]
    pub fn see_everything(&self, report_allowed: bool) -> Result<()> {
        self.set_report_allowed(report_allowed)
    }
}

impl Hierarchy {
    #[deprecated(note = "renamed to `cgroup_of`")]
    pub fn group_of(self, pid: i32) -> Result<PathBuf> {
        self.cgroup_of(pid)
    }

    #[deprecated(note = "renamed to `ensure_dedicated`")]
    pub fn identify(self, pid: i32, name: &Path) -> Result<u64> {
        self.ensure_dedicated(pid, name)
    }
}

impl FileTree {
    #[deprecated(note = "renamed to `in_current_namespace`")]
    pub fn of_own_namespace(proc: OwnedFd, layout: Layout) -> Result<Self> {
        Self::in_current_namespace(proc, layout)
    }

    #[deprecated(note = "renamed to `read_annotation_file`")]
    pub fn read_named(&self, key: &str, name: &str, max_size: u64) -> Result<Vec<u8>> {
        self.read_annotation_file(key, name, max_size)
    }
}

impl Attributes<'_> {
    #[deprecated(note = "renamed to `apply_to`")]
    pub fn set_on(self, mount: BorrowedFd<'_>) -> io::Result<()> {
        self.apply_to(mount)
    }

    #[deprecated(note = "renamed to `apply_recursively`")]
    pub fn set_beneath(self, mount: BorrowedFd<'_>) -> io::Result<()> {
        self.apply_recursively(mount)
    }
}

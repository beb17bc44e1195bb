//! Opens the process's own page map, with which an HTTP server resets only the pages that a request
//! has written.
//!
//! This must happen before a mount covers `/proc`, and so before it is known whether the workload
//! is a server. Any other workload closes the descriptor when it starts.

use std::os::fd::{OwnedFd, RawFd};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::descriptors;

const PAGEMAP: &str = "/proc/self/pagemap";

static DESCRIPTOR: OnceLock<RawFd> = OnceLock::new();

/// Opens the page map, if this process has one. A server works without it, only more slowly.
///
/// The process must have one thread, and must not fork afterwards.
pub fn open() -> Result<()> {
    let Ok(pagemap) = own_pagemap() else { return Ok(()) };
    // If it is opened with this capability, the file shows the physical address of each page.
    let held = rustix::thread::capabilities(None).context("cannot read the capabilities")?;
    let lowered = CapabilitySets { effective: held.effective - CapabilitySet::SYS_ADMIN, ..held };
    let set =
        |sets| rustix::thread::set_capabilities(None, sets).context("cannot set capabilities");
    if lowered != held {
        set(lowered)?;
    }
    // While the file is open here, Wasmtime finds the same inode.
    let (status, can_scan) = (rustix::fs::fstat(&pagemap), wasmlsm_engine::open_pagemap());
    drop(pagemap);
    if let (Ok(status), true) = (status, can_scan)
        && let [descriptor] = descriptors::open_on(&[status])[..]
    {
        DESCRIPTOR.get_or_init(|| descriptor);
    }
    if lowered != held { set(held) } else { Ok(()) }
}

/// The page map's descriptor, which a server must keep open.
pub(crate) fn descriptor() -> Option<RawFd> {
    DESCRIPTOR.get().copied()
}

/// Lets the engine use the page map. Call this before the code is mapped.
pub(crate) fn offer_to_engine(memory_limit: Option<u64>) {
    if descriptor().is_some() {
        wasmlsm_engine::use_pagemap(memory_limit);
    }
}

/// Opens a handle to the file at [`PAGEMAP`], unless an image or a mount has put another one there.
fn own_pagemap() -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let proc = rustix::fs::openat2(CWD, "/proc", flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    if rustix::fs::fstatfs(&proc)?.f_type != PROC_SUPER_MAGIC {
        return Err(rustix::io::Errno::MEDIUMTYPE);
    }
    let name = PAGEMAP.trim_start_matches("/proc/");
    rustix::fs::openat2(proc, name, flags, Mode::empty(), ResolveFlags::NO_XDEV)
}

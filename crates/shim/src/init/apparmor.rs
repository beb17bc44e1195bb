//! Applies the spec's AppArmor profile. libcontainer requests the profile for the next `execve`,
//! but a Wasm task never calls that.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};

/// Puts this thread under `profile` immediately. `proc` must be a `/proc` in which the thread is
/// visible.
pub fn enter(proc: BorrowedFd<'_>, profile: &str) -> Result<()> {
    if profile.is_empty() {
        return Ok(());
    }
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    rustix::fs::openat(proc, "thread-self/attr/apparmor/current", flags, Mode::empty())
        .and_then(|current| {
            rustix::io::write(current, format!("changeprofile {profile}").as_bytes())
        })
        .map(drop)
        .with_context(|| format!("cannot enter the AppArmor profile {profile}"))
}

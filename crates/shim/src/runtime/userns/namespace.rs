//! Creates the user and mount namespaces that idmapped mounts are made with.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::LinuxIdMapping;
use rustix::process::{Pid, WaitOptions};
use rustix::thread::UnshareFlags;

/// Formats `ranges` as the contents of a `uid_map` or `gid_map` file.
pub fn id_map(ranges: &Option<Vec<LinuxIdMapping>>) -> String {
    let line = |range: &LinuxIdMapping| {
        format!("{} {} {}\n", range.container_id(), range.host_id(), range.size())
    };
    ranges.iter().flatten().map(line).collect()
}

/// Creates a user namespace that contains no process. Only a worker may call this, since it forks.
pub fn create(uid_map: &str, gid_map: &str) -> Result<OwnedFd> {
    ensure!(
        !uid_map.is_empty() && !gid_map.is_empty(),
        "a user namespace or an idmapped mount has no `uidMappings` or no `gidMappings`; give both"
    );
    let (mut parent_end, mut child_end) = UnixStream::pair()?;
    // SAFETY: a worker has one thread, so no lock can be held in the child.
    let forked = unsafe { libc::fork() };
    ensure!(forked >= 0, "cannot make a process: {}", io::Error::last_os_error());
    let Some(child) = Pid::from_raw(forked) else {
        drop(parent_end);
        // SAFETY: the descriptor table is not unshared.
        if unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }.is_ok() {
            // The parent closes the socket once it has the namespace, and reports any failure.
            let _ = child_end.write_all(&[0]).and_then(|()| child_end.read(&mut [0]));
        }
        wasmlsm_guest::exit(0)
    };
    drop(child_end);
    let mut open = || -> Result<OwnedFd> {
        parent_end
            .read_exact(&mut [0])
            .context("the kernel allows no more; raise `user.max_user_namespaces`")?;
        fs::write(format!("/proc/{child}/uid_map"), uid_map)
            .context("the kernel refuses the uid mappings")?;
        fs::write(format!("/proc/{child}/gid_map"), gid_map)
            .context("the kernel refuses the gid mappings")?;
        Ok(File::open(format!("/proc/{child}/ns/user"))?.into())
    };
    let namespace = open().context("cannot make a user namespace");
    drop(parent_end);
    rustix::process::waitpid(Some(child), WaitOptions::empty())?;
    namespace
}

/// Moves the worker to a new mount namespace, which disappears when the worker exits.
pub fn unshare_mounts() -> Result<()> {
    // SAFETY: the descriptor table is not unshared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
        .context("cannot make a mount namespace")
}

//! Tasks with a user namespace, and idmapped mounts.
//!
//! libcontainer opens a task's namespaces and volumes only after it has given up the node's root,
//! which may be the only user who can reach them, and it has no idmapped mounts. So the worker that
//! builds the container opens them first.

pub mod rootfs;
mod volumes;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::LinuxIdMapping;
use rustix::process::{Pid, WaitOptions};
use rustix::thread::UnshareFlags;
use serde_json::Value;

use crate::bundle::Bundle;
use crate::spec_fixups::items;

/// Changes `spec` to refer to what has been opened for it. The descriptors must stay open until
/// libcontainer has built the container. This may move the worker to a mount namespace of its own.
pub fn prepare(spec: &mut Value, bundle: &Bundle) -> Result<Vec<OwnedFd>> {
    let (linux, mut opened, mut user_namespace) = (bundle.linux()?, Vec::new(), None);
    let namespaces = items(&mut spec["linux"]["namespaces"]);
    if namespaces.iter().any(|namespace| namespace["type"] == "user") {
        for namespace in namespaces {
            let file = match namespace["path"].as_str() {
                Some(path) => File::open(path)
                    .with_context(|| format!("cannot open the namespace {path}"))?
                    .into(),
                // libcontainer would need `newuidmap` for more than one range.
                None if namespace["type"] == "user" => {
                    create(&id_map(linux.uid_mappings()), &id_map(linux.gid_mappings()))?
                }
                None => continue,
            };
            namespace["path"] = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
            if namespace["type"] == "user" {
                user_namespace = Some(file.try_clone()?);
            }
            opened.push(file);
        }
    }
    volumes::stage(items(&mut spec["mounts"]), bundle, user_namespace)?;
    Ok(opened)
}

/// The text of a `uid_map` or `gid_map`.
fn id_map(ranges: &Option<Vec<LinuxIdMapping>>) -> String {
    let line = |range: &LinuxIdMapping| {
        format!("{} {} {}\n", range.container_id(), range.host_id(), range.size())
    };
    ranges.iter().flatten().map(line).collect()
}

/// Makes a user namespace that has no process. Only a worker may call this, since it forks.
fn create(uid_map: &str, gid_map: &str) -> Result<OwnedFd> {
    ensure!(
        !uid_map.is_empty() && !gid_map.is_empty(),
        "a user namespace or an idmapped mount has no `uidMappings` or no `gidMappings`; give both"
    );
    let (mut parent_end, mut child_end) = UnixStream::pair()?;
    // SAFETY: a worker has one thread, so the child may do all that its parent could.
    let forked = unsafe { libc::fork() };
    ensure!(forked >= 0, "cannot make a process: {}", io::Error::last_os_error());
    let Some(child) = Pid::from_raw(forked) else {
        drop(parent_end);
        // SAFETY: the table of descriptors is not among what is unshared.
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

/// Moves the worker to a mount namespace of its own, which ends with it.
fn unshare_mounts() -> Result<()> {
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
        .context("cannot make a mount namespace")
}

/// Does `work` with this thread's capabilities, but makes files as the node's user and group `owner`.
///
/// A file system that was mounted in a user namespace takes no file of a user outside it.
pub fn creating_as<T>(owner: (u32, u32), work: impl FnOnce() -> Result<T>) -> Result<T> {
    if owner == (0, 0) {
        return work();
    }
    let capabilities = rustix::thread::capabilities(None)?;
    let switch_to = |(uid, gid)| {
        // SAFETY: neither call takes a pointer.
        unsafe { (libc::setfsuid(uid), libc::setfsgid(gid)) };
        // Leaving root drops the capabilities that override file permissions.
        rustix::thread::set_capabilities(None, capabilities)
    };
    switch_to(owner)?;
    let outcome = work();
    switch_to((0, 0))?;
    outcome
}

//! Support for user namespaces and idmapped mounts.
//!
//! libcontainer has no idmapped mounts. It also opens a task's namespaces and volumes only after it
//! has stopped being the node's root user, who may be the only user with access to them. The worker
//! that builds the container therefore opens them first.

mod namespace;
pub mod rootfs;
mod volumes;

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::oci::bundle::Bundle;
use crate::sys::json::items;

/// Opens the task's namespaces and volumes, and changes `spec` to refer to them.
///
/// The returned descriptors must stay open until libcontainer has built the container. This
/// function may move the worker to a new mount namespace.
pub fn prepare(spec: &mut Value, bundle: &Bundle) -> Result<Vec<OwnedFd>> {
    let (linux, mut opened, mut user_namespace) = (bundle.linux()?, Vec::new(), None);
    let namespaces = items(&mut spec["linux"]["namespaces"]);
    if namespaces.iter().any(|namespace| namespace["type"] == "user") {
        for namespace in namespaces {
            let file = match namespace["path"].as_str() {
                Some(path) => File::open(path)
                    .with_context(|| format!("cannot open the namespace {path}"))?
                    .into(),
                // libcontainer would need the `newuidmap` program for more than one range.
                None if namespace["type"] == "user" => namespace::create(
                    &namespace::id_map(linux.uid_mappings()),
                    &namespace::id_map(linux.gid_mappings()),
                )?,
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

/// Runs `work` with this thread's capabilities, but creates files as `owner`, which is a uid and a
/// gid of the node.
///
/// A file system that was mounted in a user namespace refuses to create a file for a user that is
/// not mapped in that namespace.
pub fn with_file_owner<T>(owner: (u32, u32), work: impl FnOnce() -> Result<T>) -> Result<T> {
    if owner == (0, 0) {
        return work();
    }
    let capabilities = rustix::thread::capabilities(None)?;
    let switch_to = |(uid, gid)| {
        // SAFETY: neither call takes a pointer.
        unsafe { (libc::setfsuid(uid), libc::setfsgid(gid)) };
        // Changing the fsuid from root clears the capabilities that override file permissions, so
        // they are raised again.
        rustix::thread::set_capabilities(None, capabilities)
    };
    switch_to(owner)?;
    let outcome = work();
    switch_to((0, 0))?;
    outcome
}

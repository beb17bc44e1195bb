//! Performs one lookup, in a worker.

use std::fs::{self, File};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};
use wasmlsm_guest::dns;
use wasmlsm_policy::rule::HostName;

use super::files::FILES;
use crate::worker::Job;

/// The job that runs the C library's resolver with the task's files in place of the node's.
#[derive(Serialize, Deserialize)]
pub struct Lookup {
    pub name: HostName,
    pub namespace: WireFd<File>,
    /// The contents of [`FILES`].
    pub files: [Vec<u8>; 2],
}

impl Job for Lookup {
    type Output = String;

    fn execute(self) -> Result<String> {
        rustix::thread::move_into_link_name_space(
            self.namespace.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?;
        // SAFETY: the descriptor table is not unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        // `/run` is covered because it contains the sockets of the node's own resolvers.
        for directory in ["/etc", "/run"] {
            rustix::mount::mount("none", directory, "tmpfs", MountFlags::empty(), c"mode=755")
                .with_context(|| format!("cannot cover {directory}"))?;
        }
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        fs::write("/etc/nsswitch.conf", "hosts: files dns\n")?;
        fs::write("/etc/host.conf", "multi on\n")?;
        for (name, text) in FILES.iter().zip(&self.files) {
            fs::write(name, text)?;
        }
        // A name server's answer is untrusted input, so it is parsed without privileges.
        wasmlsm_confine::capabilities::become_nobody()?;
        Ok(dns::addresses_of(&self.name))
    }
}

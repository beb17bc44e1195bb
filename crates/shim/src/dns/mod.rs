//! Resolves host names for a Wasm guest, in the task's network namespace and with the task's
//! `/etc/hosts` and `/etc/resolv.conf`.
//!
//! Threads of the server, which is root, receive the guest's queries and check them against the
//! policy. Each lookup runs in a worker that becomes `nobody` before it calls the resolver. This
//! code may call [`crate::worker`] and [`crate::oci`].

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};
use wasmlsm_guest::dns;
use wasmlsm_policy::NetAccess;
use wasmlsm_policy::rule::HostName;

use crate::oci::bundle::Bundle;
use crate::worker::Job;

const FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// Starts answering the queries of the process `pid`, and returns that process's end of the socket.
pub fn serve(bundle: &Bundle, pid: Pid, network: NetAccess) -> Result<OwnedFd> {
    // Only files that the client has mounted are used, because the image's own files could point an
    // allowed name at any address.
    let read = |name| match bundle.source_of(Path::new(name))? {
        Some(source) => fs::read(source).with_context(|| format!("cannot read the task's {name}")),
        None if name == FILES[0] => Ok(b"127.0.0.1 localhost\n::1 localhost\n".into()),
        None => match fs::read(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            text => text.with_context(|| format!("cannot read the node's {name}")),
        },
    };
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    let (files, (server_end, guest_end)) =
        ([read(FILES[0])?, read(FILES[1])?], dns::socket_pair()?);
    dns::serve(server_end, network, move |name| {
        let namespace = namespace.try_clone()?.into();
        Lookup { name: name.clone(), namespace, files: files.clone() }.run_in_worker()
    })?;
    Ok(guest_end)
}

/// The job that runs the C library's resolver with the task's files in place of the node's.
#[derive(Serialize, Deserialize)]
struct Lookup {
    name: HostName,
    namespace: WireFd<File>,
    files: [Vec<u8>; 2],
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

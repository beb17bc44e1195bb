//! Looks names up for a Wasm guest: in its network namespace, and with its own files.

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
use wasmlsm_guest::names;
use wasmlsm_policy::NetAccess;
use wasmlsm_policy::rule::HostName;

use crate::bundle::Bundle;
use crate::worker::Job;

const FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// Starts answering for the process `pid`, and returns its end of the line.
pub fn serve(bundle: &Bundle, pid: Pid, network: NetAccess) -> Result<OwnedFd> {
    // The image's own files could send an allowed name anywhere, so only the client's count.
    let read = |name| match bundle.source_of(Path::new(name))? {
        Some(source) => fs::read(source).with_context(|| format!("cannot read the task's {name}")),
        None if name == FILES[0] => Ok(b"127.0.0.1 localhost\n::1 localhost\n".into()),
        None => match fs::read(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            text => text.with_context(|| format!("cannot read the node's {name}")),
        },
    };
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    let (files, (near, far)) = ([read(FILES[0])?, read(FILES[1])?], names::line()?);
    names::serve(near, network, move |name| {
        let namespace = namespace.try_clone()?.into();
        Lookup { name: name.clone(), namespace, files: files.clone() }.run()
    })?;
    Ok(far)
}

/// The C library's lookup, with the task's files in place of the node's.
#[derive(Serialize, Deserialize)]
struct Lookup {
    name: HostName,
    namespace: WireFd<File>,
    files: [Vec<u8>; 2],
}

impl Job for Lookup {
    type Output = String;

    fn perform(self) -> Result<String> {
        rustix::thread::move_into_link_name_space(
            self.namespace.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?;
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        // In `/run` are the sockets of the node's own resolvers.
        for folder in ["/etc", "/run"] {
            rustix::mount::mount("none", folder, "tmpfs", MountFlags::empty(), c"mode=755")
                .with_context(|| format!("cannot cover {folder}"))?;
        }
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        fs::write("/etc/nsswitch.conf", "hosts: files dns\n")?;
        fs::write("/etc/host.conf", "multi on\n")?;
        for (name, text) in FILES.iter().zip(&self.files) {
            fs::write(name, text)?;
        }
        // What a name server answers is hostile too.
        wasmlsm_confine::capabilities::become_nobody()?;
        Ok(names::addresses_of(&self.name))
    }
}

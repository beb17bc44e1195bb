//! Answers a Wasm guest's name lookups: outside its sandbox, and in its network namespace.
//!
//! The guest may have escaped, so its questions are judged again here. `wasmlsm_engine::lookup`
//! describes them.

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::ToSocketAddrs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketFlags,
    SocketType,
};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};
use wasmlsm_policy::NetAccess;
use wasmlsm_policy::rule::HostName;

use crate::bundle::Bundle;
use crate::worker::Job;

const FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];
/// How many lookups a task has under way at once. More wait.
const AT_ONCE: usize = 8;
const MOST_ADDRESSES: usize = 64;

struct Service {
    network: NetAccess,
    namespace: File,
    /// What is in [`FILES`].
    files: [Vec<u8>; 2],
}

/// Starts answering for the process `pid`, and returns its end of the line.
pub fn serve(bundle: &Bundle, pid: Pid, network: NetAccess) -> Result<OwnedFd> {
    // The image's own files could send an allowed name anywhere, so only the client's count.
    let read = |name| match bundle.source_of(Path::new(name)) {
        Some(source) => fs::read(source).unwrap_or_default(),
        None if name == FILES[0] => b"127.0.0.1 localhost\n::1 localhost\n".into(),
        None => fs::read(name).unwrap_or_default(),
    };
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    let service = Arc::new(Service { network, namespace, files: FILES.map(read) });
    let (near, far) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    std::thread::Builder::new().spawn(move || {
        let mut under_way = std::collections::VecDeque::<std::thread::JoinHandle<()>>::new();
        while let Some((name, reply)) = next_question(&near) {
            under_way.retain(|lookup| !lookup.is_finished());
            if under_way.len() == AT_ONCE {
                under_way.pop_front().map(|oldest| oldest.join());
            }
            let service = service.clone();
            under_way
                .extend(std::thread::Builder::new().spawn(move || service.answer(&name, &reply)));
        }
    })?;
    Ok(far)
}

/// `None` once the process has gone, or has sent what is not a question.
fn next_question(line: &OwnedFd) -> Option<(HostName, OwnedFd)> {
    let mut name = [0; 256];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            line,
            &mut [IoSliceMut::new(&mut name)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    });
    let RecvAncillaryMessage::ScmRights(mut attached) = control.drain().next()? else {
        return None;
    };
    HostName::new(str::from_utf8(name.get(..received.ok()?.bytes)?).ok()?).zip(attached.next())
}

impl Service {
    fn answer(&self, name: &HostName, reply: &OwnedFd) {
        if !self.network.allows_lookup(name) {
            return;
        }
        let namespace = self.namespace.try_clone().map_err(anyhow::Error::from);
        let lookup = |namespace: File| {
            Lookup { name: name.clone(), namespace: namespace.into(), files: self.files.clone() }
                .run()
        };
        match namespace.and_then(lookup) {
            Ok(lines) => {
                _ = rustix::net::send(
                    reply,
                    lines.as_bytes(),
                    SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                )
            }
            Err(error) => log::warn!("cannot look up {name}: {error:#}"),
        }
    }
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
        let found = (self.name.to_string(), 0).to_socket_addrs().into_iter().flatten();
        Ok(found.take(MOST_ADDRESSES).map(|address| format!("{}\n", address.ip())).collect())
    }
}

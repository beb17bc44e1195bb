//! Answers a Wasm guest's name lookups, outside its sandbox.
//!
//! The guest may have escaped, so its questions are judged again here. `wasmlsm_engine::lookup`
//! describes them.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::ToSocketAddrs;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use anyhow::Result;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketFlags,
    SocketType,
};
use wasmlsm_policy::NetAccess;
use wasmlsm_policy::rule::HostName;

/// How many lookups a task has under way at once. More wait.
const AT_ONCE: usize = 8;
const MOST_ADDRESSES: usize = 64;

/// The two ends of a line: one for [`serve`], and one for the guest.
pub fn line() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// Starts answering, with what `find` gives, those questions on `line` that `network` allows.
pub fn serve(
    line: OwnedFd,
    network: NetAccess,
    find: impl Fn(&HostName) -> Result<String> + Send + Sync + 'static,
) -> io::Result<()> {
    let answer = Arc::new(move |name: HostName, reply: OwnedFd| {
        match network.allows_lookup(&name).then(|| find(&name)) {
            None => {}
            Some(Ok(lines)) => {
                _ = rustix::net::send(
                    reply,
                    lines.as_bytes(),
                    SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                )
            }
            Some(Err(error)) => log::warn!("cannot look up {name}: {error:#}"),
        }
    });
    let work = move || {
        let mut under_way = VecDeque::<JoinHandle<()>>::new();
        while let Some((name, reply)) = next_question(&line) {
            under_way.retain(|lookup| !lookup.is_finished());
            if under_way.len() == AT_ONCE {
                under_way.pop_front().map(JoinHandle::join);
            }
            let answer = answer.clone();
            match Builder::new().spawn(move || answer(name, reply)) {
                Ok(lookup) => under_way.push_back(lookup),
                Err(error) => log::warn!("cannot start a thread for a lookup: {error}"),
            }
        }
    };
    Builder::new().spawn(work).map(drop)
}

/// The C library's answer for `name`, as a guest takes it.
pub fn addresses_of(name: &HostName) -> String {
    let found = (name.to_string(), 0).to_socket_addrs().into_iter().flatten();
    found.take(MOST_ADDRESSES).map(|address| format!("{}\n", address.ip())).collect()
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

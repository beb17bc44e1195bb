//! Answers a Wasm guest's host name lookups. This code runs outside the sandbox, in the shim's
//! server or in `wasmlsm run`.
//!
//! The guest may have escaped from Wasm and bypassed the gate, so each query is checked against the
//! policy again here. `wasmlsm_engine::lookup` describes the format of a query.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, ToSocketAddrs};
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

/// The most lookups that one task can have in progress. Further queries wait.
const MAX_CONCURRENT_LOOKUPS: usize = 8;
const MAX_ADDRESSES: usize = 64;

/// Returns a socket pair, with one end for [`serve`] and one for the guest.
pub fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// Starts a thread that answers the queries on `socket`. It calls `resolve` only for host names
/// that `network` allows.
pub fn serve(
    socket: OwnedFd,
    network: NetAccess,
    resolve: impl Fn(&HostName) -> Result<String> + Send + Sync + 'static,
) -> io::Result<()> {
    let answer = Arc::new(move |name: HostName, reply: OwnedFd| {
        match network.allows_lookup(&name).then(|| resolve(&name)) {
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
        let mut in_progress = VecDeque::<JoinHandle<()>>::new();
        while let Some((name, reply)) = next_query(&socket) {
            in_progress.retain(|lookup| !lookup.is_finished());
            if in_progress.len() == MAX_CONCURRENT_LOOKUPS {
                in_progress.pop_front().map(JoinHandle::join);
            }
            let answer = answer.clone();
            match Builder::new().spawn(move || answer(name, reply)) {
                Ok(lookup) => in_progress.push_back(lookup),
                Err(error) => log::warn!("cannot start a thread for a lookup: {error}"),
            }
        }
    };
    Builder::new().spawn(work).map(drop)
}

/// Resolves `name` with the C library, and formats the answer as the guest expects it.
pub fn addresses_of(name: &HostName) -> String {
    let found = (name.to_string(), 0).to_socket_addrs().into_iter().flatten();
    found.take(MAX_ADDRESSES).map(|address| format!("{}\n", address.ip())).collect()
}

/// The addresses in an `answer` of [`addresses_of`].
pub fn addresses_in(answer: &str) -> impl Iterator<Item = IpAddr> {
    answer.lines().take(MAX_ADDRESSES).filter_map(|line| line.parse().ok())
}

/// Returns the next host name and the socket for its reply. Returns `None` once the guest has
/// exited or has sent anything that is not a query.
fn next_query(socket: &OwnedFd) -> Option<(HostName, OwnedFd)> {
    let mut name = [0; 256];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            socket,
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

#[cfg(test)]
mod tests {
    use std::io::IoSlice;
    use std::os::fd::AsFd;

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};

    use super::*;
    use crate::test_support::network_access;

    /// Sends a query as an escaped guest could, without the gate, and returns the reply.
    fn query(socket: &OwnedFd, name: &str) -> String {
        let (reply, server_end) = socket_pair().unwrap();
        let attached = [server_end.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&attached)));
        let name = [IoSlice::new(name.as_bytes())];
        rustix::net::sendmsg(socket, &name, &mut control, SendFlags::empty()).unwrap();
        drop(server_end);
        io::read_to_string(std::fs::File::from(reply)).unwrap()
    }

    #[test]
    fn only_a_host_name_that_the_policy_allows_is_resolved() {
        let (server_end, guest_end) = socket_pair().unwrap();
        let network = network_access(Some("connect tcp allowed.test:443"));
        serve(server_end, network, |_| Ok("192.0.2.1\n".into())).unwrap();
        assert_eq!(query(&guest_end, "other.test"), "");
        assert_eq!(query(&guest_end, "allowed.test"), "192.0.2.1\n");
    }
}

//! Sends and receives whole messages, with their descriptors, over a Unix stream socket.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasmlsm_confine::seccomp::UNOBSERVED_SEND;

use super::fd;

/// A Spin application needs one descriptor for each component, besides those that every task needs.
const MAX_DESCRIPTORS: usize = 16 + wasmlsm_spin::MAX_COMPONENTS;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS), ScmCredentials(1));

pub struct Received<T> {
    pub message: T,
    /// The sender's pid in the receiver's pid namespace, as the kernel reports it.
    pub sender: Option<Pid>,
}

/// Sends the length of `message` with its descriptors attached, and then its bytes.
pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    let (body, fds) = fd::encode(message)?;
    let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        ensure!(control.push(SendAncillaryMessage::ScmRights(&fds)), "too many descriptors");
    }
    let length = body.len().to_ne_bytes();
    let flags = SendFlags::NOSIGNAL | SendFlags::from_bits_retain(UNOBSERVED_SEND.cast_unsigned());
    rustix::net::sendmsg(socket, &[IoSlice::new(&length)], &mut control, flags)?;
    Ok(socket.write_all(&body)?)
}

/// Returns the next message, or `None` if the other end has been closed.
pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> Result<Option<Received<T>>> {
    let mut length = [0; size_of::<usize>()];
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
    let header = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut length)], &mut control, flags)
    });
    let header = header.context("the task's process does not answer")?;
    if header.bytes == 0 {
        return Ok(None);
    }
    // The kernel drops the descriptors that do not fit, and one of them could be a ruleset.
    ensure!(
        !header.flags.contains(ReturnFlags::CTRUNC),
        "the process has no room for the files that confine it; raise its limit on open files"
    );
    let (mut fds, mut sender) = (Vec::new(), None);
    for item in control.drain() {
        match item {
            RecvAncillaryMessage::ScmRights(received) => fds.extend(received),
            RecvAncillaryMessage::ScmCredentials(credentials) => sender = Some(credentials.pid),
            _ => {}
        }
    }
    let mut body = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut body)?;
    Ok(Some(Received { message: fd::decode(&body, fds)?, sender }))
}

#[cfg(test)]
mod tests {
    use super::super::fd::PassedFd;
    use super::*;

    #[test]
    fn a_message_whose_descriptors_the_kernel_has_dropped_is_an_error() {
        const TOO_MANY: usize = MAX_DESCRIPTORS + 48;
        for (count, arrives) in [(2, true), (TOO_MANY, false)] {
            let (receiver, sender) = UnixStream::pair().unwrap();
            let body = rmp_serde::to_vec(&Vec::from_iter(0..count)).unwrap();
            let attached = vec![sender.as_fd(); count];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(TOO_MANY))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&attached)));
            let length = body.len().to_ne_bytes();
            let parts = [IoSlice::new(&length), IoSlice::new(&body)];
            rustix::net::sendmsg(&sender, &parts, &mut control, SendFlags::empty()).unwrap();
            match receive::<Vec<PassedFd>>(&receiver) {
                Ok(received) => assert!(arrives && received.unwrap().message.len() == count),
                Err(error) => assert!(!arrives && error.to_string().contains("open files")),
            }
        }
    }
}

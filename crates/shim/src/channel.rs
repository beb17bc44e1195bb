//! The line between the shim and a process that it is confining.
//!
//! The process closes its end before any of the workload runs, so no message is the guest's.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

const SPACE: usize = rustix::cmsg_space!(ScmRights(12), ScmCredentials(1));

pub struct Channel(UnixStream);

pub struct Received<T> {
    pub message: T,
    pub descriptors: std::vec::IntoIter<OwnedFd>,
    /// As the kernel names it in the shim's pid namespace.
    pub sender: Option<Pid>,
}

impl Channel {
    /// The shim's end, and the other.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let (near, far) = UnixStream::pair().context("cannot make a socket pair")?;
        rustix::net::sockopt::set_socket_passcred(&near, true)?;
        Ok((Self(near), far.into()))
    }

    pub fn give_up_after(&self, timeout: Duration) -> Result<()> {
        self.0.set_read_timeout(Some(timeout))?;
        Ok(self.0.set_write_timeout(Some(timeout))?)
    }

    pub fn send<T: Serialize>(&self, message: &T, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let body = rmp_serde::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            anyhow::ensure!(
                control.push(SendAncillaryMessage::ScmRights(descriptors)),
                "too many files"
            );
        }
        let length = body.len().to_ne_bytes();
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&length)], &mut control, SendFlags::NOSIGNAL)?;
        Ok((&self.0).write_all(&body)?)
    }

    /// The next message, or `None` if the other end has closed.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<Received<T>>> {
        let mut length = [0; size_of::<usize>()];
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
        let header = rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, flags)
        });
        let header = header.context("the task's process does not answer")?;
        if header.bytes == 0 {
            return Ok(None);
        }
        // The kernel drops the descriptors that do not fit, and one of them could be a ruleset.
        anyhow::ensure!(
            !header.flags.contains(rustix::net::ReturnFlags::CTRUNC),
            "the process has no room for the files that confine it; raise its limit on open files"
        );
        let (mut descriptors, mut sender) = (Vec::new(), None);
        for item in control.drain() {
            match item {
                RecvAncillaryMessage::ScmRights(received) => descriptors.extend(received),
                RecvAncillaryMessage::ScmCredentials(credentials) => sender = Some(credentials.pid),
                _ => {}
            }
        }
        let mut body = vec![0; usize::from_ne_bytes(length)];
        (&self.0).read_exact(&mut body)?;
        let message = rmp_serde::from_slice(&body)?;
        Ok(Some(Received { message, descriptors: descriptors.into_iter(), sender }))
    }

    /// Tells the other end how a step went.
    pub fn report<T: Serialize>(
        &self,
        outcome: Result<T, &anyhow::Error>,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        self.send(&outcome.map_err(|error| format!("{error:#}")), descriptors)
    }

    /// What the other end reports, or `None` if it has closed.
    pub fn outcome<T: DeserializeOwned>(&self) -> Result<Option<Received<T>>> {
        let Some(Received { message, descriptors, sender }) =
            self.receive::<Result<T, String>>()?
        else {
            return Ok(None);
        };
        Ok(Some(Received { message: message.map_err(anyhow::Error::msg)?, descriptors, sender }))
    }
}

impl From<OwnedFd> for Channel {
    fn from(end: OwnedFd) -> Self {
        Self(end.into())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_has_lost_a_descriptor_is_an_error() {
        for (count, arrives) in [(2, true), (64, false)] {
            let (near, far) = Channel::pair().unwrap();
            let (body, attached) = (rmp_serde::to_vec(&()).unwrap(), vec![far.as_fd(); count]);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&attached)));
            let length = body.len().to_ne_bytes();
            let parts = [IoSlice::new(&length), IoSlice::new(&body)];
            rustix::net::sendmsg(&far, &parts, &mut control, SendFlags::empty()).unwrap();
            let received = near.receive::<()>().map(|own| own.unwrap().descriptors.len());
            assert_eq!(received.ok(), arrives.then_some(count));
        }
    }
}

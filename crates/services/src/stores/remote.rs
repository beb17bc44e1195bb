//! The guest's side of the socket to the store process.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::net::UnixStream;

use crate::protocol::{self, Failure, Label, MAX_LABELS_SIZE, Operation, Outcome, TIMEOUT};

/// How much longer than the store process the guest waits, so that it learns the cause of a delay.
const GRACE: Duration = Duration::from_secs(1);

/// Waits for the list of stores. It stays in the socket, for the task's other processes.
pub fn labels(socket: &OwnedFd) -> Result<Vec<Label>> {
    let mut packet = vec![0; MAX_LABELS_SIZE];
    let peek = || rustix::net::recv(socket, &mut packet[..], RecvFlags::PEEK);
    let (length, _) = rustix::io::retry_on_intr(peek).context("cannot list the stores")?;
    postcard::from_bytes(&packet[..length]).context("the list of stores has not arrived")
}

pub async fn execute(socket: &OwnedFd, server: u8, operation: &Operation) -> Outcome {
    let exchange = async {
        let mut stream = open_stream(socket, server)?;
        // If the store process has given up early, its reply says why.
        protocol::send(&mut stream, operation).await;
        protocol::receive(&mut stream).await.ok_or(Failure::NoAnswer)?
    };
    tokio::time::timeout(TIMEOUT + GRACE, exchange).await.unwrap_or(Err(Failure::TimedOut))
}

pub fn open_stream(socket: &OwnedFd, server: u8) -> Result<UnixStream, Failure> {
    let (stream, other_end) = UnixStream::pair().map_err(|_| Failure::Busy)?;
    let attached = [other_end.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&attached));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    match rustix::net::sendmsg(socket, &[IoSlice::new(&[server])], &mut control, flags) {
        Ok(_) => Ok(stream),
        Err(Errno::AGAIN | Errno::TOOMANYREFS) => Err(Failure::Busy),
        Err(_) => Err(Failure::NoAnswer),
    }
}

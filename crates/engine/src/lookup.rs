//! The guest's side of name lookup. Lookups run outside the sandbox, so that the guest needs neither
//! the resolver's files nor port 53.
//!
//! A question is one packet with the name in it and a socket attached. The answer comes on that
//! socket: an address on each line.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use wasmlsm_policy::rule::HostName;

/// A packet socket whose other end answers questions.
#[derive(Debug)]
pub struct Resolver(pub OwnedFd);

impl Resolver {
    /// The addresses of `name`; none if it has none.
    pub(crate) async fn resolve(&self, name: &HostName) -> io::Result<Vec<IpAddr>> {
        let (mut near, far) = UnixStream::pair()?;
        self.ask(name, far)?;
        let mut answer = String::new();
        near.read_to_string(&mut answer).await?;
        Ok(answer.lines().filter_map(|line| line.parse().ok()).collect())
    }

    fn ask(&self, name: &HostName, answer: UnixStream) -> io::Result<()> {
        let attached = [answer.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&attached));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        rustix::net::sendmsg(
            &self.0,
            &[IoSlice::new(name.to_string().as_bytes())],
            &mut control,
            flags,
        )?;
        Ok(())
    }
}

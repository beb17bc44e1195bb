//! The guest's side of host name lookup. Lookups run outside the sandbox, so that the guest needs
//! access to neither the resolver's configuration files nor port 53.
//!
//! A query is one packet that contains the host name and has a socket attached. The answer arrives
//! on that socket, with one IP address on each line.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use wasmlsm_policy::rule::HostName;

/// The guest's end of the packet socket on which queries are sent.
#[derive(Debug)]
pub struct Resolver(pub OwnedFd);

impl Resolver {
    /// Returns the addresses of `name`. The list is empty if the lookup found none.
    pub async fn resolve(&self, name: &HostName) -> io::Result<Vec<IpAddr>> {
        let (mut reader, writer) = UnixStream::pair()?;
        self.send_query(name, writer)?;
        let mut answer = String::new();
        reader.read_to_string(&mut answer).await?;
        Ok(answer.lines().filter_map(|line| line.parse().ok()).collect())
    }

    fn send_query(&self, name: &HostName, reply_socket: UnixStream) -> io::Result<()> {
        let attached = [reply_socket.as_fd()];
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

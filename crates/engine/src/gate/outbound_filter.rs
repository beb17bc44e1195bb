//! The interface through which an application says what each of its components may reach.

use std::fmt::Debug;
use std::net::SocketAddr;

use wasmlsm_policy::NetOp;
use wasmlsm_policy::rule::{HostName, Protocol};

/// The list of what one component may reach. It never allows more than the task's rules do.
pub trait OutboundFilter: Debug + Send + Sync {
    /// Fails if the component may not make `access`. The error tells the user how to allow it.
    fn check(&self, access: NetworkAccess<'_>) -> Result<(), String>;
}

/// One use of the network by a component.
#[derive(Debug, Clone, Copy)]
pub enum NetworkAccess<'a> {
    /// An outgoing HTTP request.
    Request {
        /// `http` or `https`.
        scheme: &'a str,
        /// The host as a URL has it, in lower case. It is empty in a relative URL.
        host: &'a str,
        /// The port of the URL, or the scheme's default.
        port: u16,
    },
    /// The creation of a socket. It is checked only to explain why the task's rules deny it.
    Socket(Protocol),
    /// An operation of a socket, other than the implicit bind of a client.
    Address {
        /// What the socket does with the address.
        operation: NetOp,
        /// The socket's protocol.
        protocol: Protocol,
        /// The peer, or the local address. It is never an IPv4-mapped address.
        address: SocketAddr,
        /// The host names that have resolved to the address, the most recent last.
        names: &'a [HostName],
    },
    /// The lookup of a host name.
    Lookup(&'a HostName),
}

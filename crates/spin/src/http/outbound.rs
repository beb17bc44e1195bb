//! Decides whether a component's `allowed_outbound_hosts` allow a use of the network, and words the
//! entry that would.

use std::net::SocketAddr;

use wasmlsm_engine::application::{NetworkAccess, OutboundFilter};
use wasmlsm_policy::NetOp;
use wasmlsm_policy::rule::{Action, Protocol};

use super::local_host::LocalHost;
use crate::allowed_hosts::AllowedHosts;

impl OutboundFilter for AllowedHosts {
    fn check(&self, access: NetworkAccess<'_>) -> Result<(), String> {
        let entry = match access {
            NetworkAccess::Request { host, .. }
                if LocalHost::parse(host) == Some(LocalHost::Application) =>
            {
                (!self.allows_self()).then(|| "http://self".into())
            }
            NetworkAccess::Request { scheme, host, port } => {
                (!self.allows(scheme, host, port)).then(|| format!("{scheme}://{host}:{port}"))
            }
            NetworkAccess::Socket(protocol) => {
                let is_used = self.rules().any(|rule| rule.applies_to(Action::Connect, protocol));
                (!is_used).then(|| format!("{protocol}://HOST:PORT"))
            }
            NetworkAccess::Address {
                operation: NetOp::Bind | NetOp::Listen,
                protocol: Protocol::Tcp,
                ..
            } => return Err("a Spin component cannot accept connections".into()),
            NetworkAccess::Address { protocol, address, names, .. } => {
                (!self.allows_socket(protocol, address, names)).then(|| match names.last() {
                    Some(name) => format!("{protocol}://{name}:{}", address.port()),
                    // This leaves out the scope of an IPv6 address, which an entry cannot have.
                    None => {
                        format!("{protocol}://{}", SocketAddr::new(address.ip(), address.port()))
                    }
                })
            }
            NetworkAccess::Lookup(name) => {
                (!self.allows_lookup(name)).then(|| format!("tcp://{name}:PORT"))
            }
        };
        match entry {
            None => Ok(()),
            Some(entry) => {
                Err(format!("add \"{entry}\" to its allowed_outbound_hosts in spin.toml"))
            }
        }
    }
}

//! Binds the listening socket of an HTTP component. This happens before confinement, so Landlock
//! and seccomp need not allow binding at all.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result, bail};
use wasmlsm_engine::Gate;
use wasmlsm_policy::NetVerdict;

use crate::invocation::Invocation;

const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 8080);
/// The environment variable with which runwasi's Wasmtime shim lets a user choose another address.
const ADDRESS_VARIABLE: &str = "WASMTIME_HTTP_PROXY_SOCKET_ADDR";

/// Binds the listener if the policy allows its address.
///
/// Any address other than the default needs a rule, because an image can set the variable. The
/// default address needs a rule too if the task shares the node's network.
pub fn bind(invocation: &Invocation, gate: &Gate, on_node_network: bool) -> Result<TcpListener> {
    let parse = |text: &str| {
        text.parse().with_context(|| {
            format!("{ADDRESS_VARIABLE} is not an address; write it as `0.0.0.0:8080`")
        })
    };
    let address = invocation.variable(ADDRESS_VARIABLE).map_or(Ok(DEFAULT_ADDRESS), parse)?;
    match gate.admits_listener(address, address == DEFAULT_ADDRESS && !on_node_network) {
        NetVerdict::Allowed => {}
        NetVerdict::Lacks(rule) => {
            let place = if on_node_network { " of the node's network" } else { "" };
            bail!("listening on {address}{place} needs a rule; add `net-allow={rule}`")
        }
        NetVerdict::Excepted(rule) => bail!(
            "`net-deny={rule}` forbids listening on {address}; set {ADDRESS_VARIABLE} to another address"
        ),
    }
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

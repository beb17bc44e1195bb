//! The listener of an HTTP component. It is bound before confinement, so no layer has to allow it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result, bail};
use wasmlsm_engine::Gate;
use wasmlsm_policy::NetVerdict;

use super::Invocation;

const DEFAULT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 8080);
/// runwasi's name for another address.
const VARIABLE: &str = "WASMTIME_HTTP_PROXY_SOCKET_ADDR";

/// The image can set the variable, so any address but the default needs a rule. So does that one,
/// where it would be the node's.
pub fn bind(invocation: &Invocation, gate: &Gate, on_node_network: bool) -> Result<TcpListener> {
    let parse = |text: &str| {
        text.parse()
            .with_context(|| format!("{VARIABLE} is not an address; write it as `0.0.0.0:8080`"))
    };
    let address = invocation.variable(VARIABLE).map_or(Ok(DEFAULT), parse)?;
    match gate.admits_listener(address, address == DEFAULT && !on_node_network) {
        NetVerdict::Allowed => {}
        NetVerdict::Lacks(rule) => {
            let place = if on_node_network { " of the node's network" } else { "" };
            bail!("listening on {address}{place} needs a rule; add `net-allow={rule}`")
        }
        NetVerdict::Excepted(rule) => bail!(
            "`net-deny={rule}` forbids listening on {address}; set {VARIABLE} to another address"
        ),
    }
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

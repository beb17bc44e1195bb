//! Binds the listening socket of an HTTP component. This happens before confinement, so Landlock
//! and seccomp need not allow binding at all.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use wasmlsm_engine::Gate;
use wasmlsm_policy::rule::{Address, NetRule};
use wasmlsm_policy::{Acceptance, NetVerdict, Rules};

use crate::invocation::Invocation;

const DEFAULT_PORT: u16 = 8080;
/// The environment variable with which runwasi's Wasmtime shim lets a user choose another address.
const ADDRESS_VARIABLE: &str = "WASMTIME_HTTP_PROXY_SOCKET_ADDR";
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

/// Binds the listener if the policy allows its address. `requested` is the value of `http-listen`,
/// and `of_application` the address that a Spin application's environment asks for.
///
/// The setting needs no rule, because the deployer wrote it and the ceilings have been checked. An
/// address from a variable does, because an image can set the variable. The default port needs a
/// rule only if the task shares the node's network. An error suggests only a rule that `node` accepts.
pub fn bind(
    requested: Option<SocketAddr>,
    of_application: Option<SocketAddr>,
    invocation: &Invocation,
    gate: &Gate,
    node: &Acceptance,
    on_node_network: bool,
) -> Result<TcpListener> {
    let address = match (requested.or(of_application), invocation.variable(ADDRESS_VARIABLE)) {
        (Some(address), _) => address,
        (None, Some(text)) => text.parse().with_context(|| {
            format!("{ADDRESS_VARIABLE} is not an address; write it as `0.0.0.0:8080`")
        })?,
        (None, None) => (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(),
    };
    let default_port = of_application.map_or(DEFAULT_PORT, |_| wasmlsm_spin::DEFAULT_LISTEN.port());
    let is_default = address.ip().is_unspecified() && address.port() == default_port;
    let needs_no_rule = requested.is_some() || (is_default && !on_node_network);
    let cannot_listen = |address| move || format!("cannot listen on {address}");

    // `[::]` stands for both families. It becomes one family alone if the rules allow only that one,
    // and IPv4 alone if the kernel has no IPv6.
    let (is_dual_stack, port) = (address.ip() == Ipv6Addr::UNSPECIFIED, address.port());
    let any_ipv4 = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
    let is_allowed = |address| gate.admits_listener(address, needs_no_rule) == NetVerdict::Allowed;
    if is_dual_stack && is_allowed(address) {
        match listen(address, is_allowed(any_ipv4)) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::ADDRINUSE) => {}
            listener => return listener.with_context(cannot_listen(address)),
        }
    }
    let address = if is_dual_stack { any_ipv4 } else { address };
    match gate.admits_listener(address, needs_no_rule) {
        NetVerdict::Allowed => listen(address, true).with_context(cannot_listen(address)),
        NetVerdict::Lacks(rule) => {
            let place = if on_node_network { " of the node's network" } else { "" };
            let check = |rule: NetRule| {
                let rules = Rules { net: vec![rule.clone()], ..Rules::default() };
                node.check_added(rules).map(|()| rule)
            };
            let for_both = is_dual_stack.then(|| NetRule { address: Address::Any, ..rule.clone() });
            let remedy = match for_both
                .and_then(|rule| check(rule).ok())
                .map_or_else(|| check(rule), Ok)
            {
                Ok(rule) => format!("add `net-allow={rule}`"),
                Err(reason) => format!("choose another address, as no rule can allow it: {reason}"),
            };
            bail!("listening on {address}{place} needs a rule; {remedy}")
        }
        NetVerdict::Excepted(rule) => bail!(
            "`net-deny={rule}` forbids listening on {address}; set `http-listen` to another address"
        ),
    }
}

fn listen(address: SocketAddr, accepts_ipv4: bool) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        // The default depends on `net.ipv6.bindv6only`.
        sockopt::set_ipv6_v6only(&socket, !accepts_ipv4)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

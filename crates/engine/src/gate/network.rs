//! Judges network calls, by address.

use std::net::SocketAddr;

use wasmlsm_policy::rule::{Action, Protocol};
use wasmlsm_policy::{NetOp, NetVerdict};
use wasmtime_wasi::sockets::SocketAddrUse;

use super::Gate;

impl Gate {
    /// Wasmtime's question before each use of an address.
    pub(crate) fn admits(&self, address: SocketAddr, purpose: SocketAddrUse) -> bool {
        let (operation, protocol) = match purpose {
            SocketAddrUse::TcpBind => (NetOp::Bind, Protocol::Tcp),
            SocketAddrUse::TcpListen => (NetOp::Listen, Protocol::Tcp),
            SocketAddrUse::TcpConnect => (NetOp::Connect, Protocol::Tcp),
            SocketAddrUse::UdpBind => (NetOp::Bind, Protocol::Udp),
            SocketAddrUse::UdpSend => (NetOp::Connect, Protocol::Udp),
            // The listener has been judged.
            SocketAddrUse::TcpAccept => return true,
            // A client hears only from those that it may send to.
            SocketAddrUse::UdpReceive => {
                return self.network.ever_allows(Action::Bind, Protocol::Udp)
                    || self.network.judge(NetOp::Connect, Protocol::Udp, address)
                        == NetVerdict::Allowed;
            }
        };
        // This comes before the address of the peer is known, and the rule to suggest is for that.
        // The socket can do nothing until its connect, send or listen is judged.
        if purpose_is_implicit(operation, address) && protocol == Protocol::Tcp {
            return true;
        }
        self.judge_address(operation, protocol, address)
    }

    pub(crate) fn judge_address(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
    ) -> bool {
        let advice = match self.network.judge(operation, protocol, address) {
            NetVerdict::Allowed => return true,
            NetVerdict::Lacks(rule) => format!("allow with net-allow={rule}"),
            NetVerdict::Excepted(rule) => format!("`net-deny={rule}` forbids it"),
        };
        let verb = match operation {
            NetOp::Connect => "connecting to",
            NetOp::Bind => "binding",
            NetOp::Listen => "listening on",
        };
        self.reporter.denied(&format!("{verb} {protocol} {address}"), &advice);
        false
    }

    /// Whether a socket of `protocol` may be made. Seccomp says the same, without a message.
    pub(super) fn admits_socket(&self, protocol: Protocol) -> bool {
        let admitted = self.network.uses(protocol);
        if !admitted {
            let advice = format!(
                "allow with net-allow=connect {protocol} ADDRESS:PORT, or bind {protocol} ADDRESS:PORT"
            );
            self.reporter.denied(&format!("opening a {protocol} socket"), &advice);
        }
        admitted
    }

    /// Whether `name` may be looked up. An address needs no lookup.
    pub(super) fn admits_lookup(&self, name: &str) -> bool {
        let is_address = name.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok();
        if !is_address {
            let name: String = name.chars().take(255).collect();
            self.reporter.denied(&format!("looking up {name}"), "this version resolves no names");
        }
        is_address
    }
}

fn purpose_is_implicit(operation: NetOp, address: SocketAddr) -> bool {
    operation == NetOp::Bind && address.ip().is_unspecified() && address.port() == 0
}

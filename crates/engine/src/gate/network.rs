//! Judges network calls, by address.

use std::net::SocketAddr;

use wasmlsm_policy::rule::{Action, HostName, Protocol};
use wasmlsm_policy::{NetOp, NetVerdict};
use wasmtime_wasi::sockets::SocketAddrUse;

use super::Gate;

impl Gate {
    /// Wasmtime's question before each use of an address.
    pub(crate) fn admits(&self, address: SocketAddr, purpose: SocketAddrUse) -> bool {
        let names = self.resolved.names_of(address.ip());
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
                    || self.network.judge_resolved(NetOp::Connect, Protocol::Udp, address, &names)
                        == NetVerdict::Allowed;
            }
        };
        // A client binds so before it names its peer, and the rule to suggest is the one for that.
        // The socket can do nothing until its connect, send or listen is judged.
        if matches!(purpose, SocketAddrUse::TcpBind)
            && address.ip().is_unspecified()
            && address.port() == 0
        {
            return true;
        }
        self.judge_resolved(operation, protocol, address, &names)
    }

    /// Judges `address`, which each of `names` has resolved to.
    pub(super) fn judge_resolved(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> bool {
        let names = if operation == NetOp::Connect { names } else { &[] };
        let advice = match self.network.judge_resolved(operation, protocol, address, names) {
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
}

//! Judges network calls, by address.

use std::net::SocketAddr;

use wasmlsm_audit::{Event, NetCall, Verdict};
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
            // A client hears only from those that it may send to, or once could.
            SocketAddrUse::UdpReceive => {
                let network = self.judge.network(false);
                return network.ever_allows(Action::Bind, Protocol::Udp)
                    || network.judge_resolved(NetOp::Connect, Protocol::Udp, address, &names)
                        == NetVerdict::Allowed;
            }
        };
        // A client binds so before it names its peer, and the rule to suggest is the one for that.
        // The socket can do nothing until its connect, send or listen is judged.
        if protocol == Protocol::Tcp && operation.is_implicit(address) {
            return true;
        }
        self.judge_resolved(operation, protocol, address, &names)
    }

    /// Judges an HTTP component's listener. If it `is_free`, only an exception can be against it.
    pub fn admits_listener(&self, address: SocketAddr, is_free: bool) -> NetVerdict {
        let call =
            NetCall { operation: NetOp::Listen, protocol: Protocol::Tcp, address, names: &[] };
        let ruling = self.judge.address(call, self.reporter.board().is_tainted());
        if is_free && !matches!(ruling.why, NetVerdict::Excepted(_)) {
            return NetVerdict::Allowed;
        } else if ruling.verdict == Verdict::Denied {
            return ruling.why;
        }
        if ruling.is_notable() || self.records_everything() {
            self.reporter.report_whole(self.judge.address_event(call, &ruling));
        }
        NetVerdict::Allowed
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
        let (call, is_tainted) =
            (NetCall { operation, protocol, address, names }, self.check_taint());
        let ruling = self.judge.address(call, is_tainted);
        let event = || self.judge.address_event(call, &ruling);
        if ruling.is_notable() || self.records_everything() {
            self.reporter.report((call, is_tainted), event);
        }
        if let Some(rule) = ruling.taint.clone().filter(|_| !is_tainted) {
            self.taint(|| event().tainting(rule));
            // Nothing tells the gate when the call has been made. If the kernel would refuse it
            // afterwards, that is told at the next call.
            if self.judge.address(call, true).verdict != Verdict::Denied {
                self.check_taint();
            }
        }
        ruling.verdict != Verdict::Denied
    }

    /// Whether a socket of `protocol` may be made. Seccomp says the same, without a message.
    pub(super) fn admits_socket(&self, protocol: Protocol) -> bool {
        self.settle(self.judge.socket(protocol))
    }

    /// Records `event` if need be, and returns whether its operation goes ahead.
    pub(super) fn settle(&self, event: Event) -> bool {
        let goes_ahead = event.verdict != Some(Verdict::Denied);
        if event.is_denial() || self.records_everything() {
            self.reporter.report_whole(event);
        }
        goes_ahead
    }
}

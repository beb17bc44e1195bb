//! Decides whether the policy allows a socket, or the use of an IP address and port.

use std::net::SocketAddr;

use wasmlsm_audit::{DescribeDecision, Event, Verdict};
use wasmlsm_policy::evaluator::NetCall;
use wasmlsm_policy::rule::{Action, HostName, Protocol};
use wasmlsm_policy::{NetOp, NetVerdict};
use wasmtime_wasi::sockets::SocketAddrUse;

use super::outbound_filter::NetworkAccess;
use super::state::Gate;

impl Gate {
    /// Whether the guest may use `address` for `purpose`. Wasmtime calls this before each socket
    /// operation that involves an address.
    pub(crate) fn allows_socket_address(
        &self,
        address: SocketAddr,
        purpose: SocketAddrUse,
    ) -> bool {
        let names = self.resolved_hosts.names_of(address.ip());
        let access = |operation, protocol| NetworkAccess::Address {
            operation,
            protocol,
            address: SocketAddr::new(address.ip().to_canonical(), address.port()),
            names: &names,
        };
        let (operation, protocol) = match purpose {
            SocketAddrUse::TcpBind => (NetOp::Bind, Protocol::Tcp),
            SocketAddrUse::TcpListen => (NetOp::Listen, Protocol::Tcp),
            SocketAddrUse::TcpConnect => (NetOp::Connect, Protocol::Tcp),
            SocketAddrUse::UdpBind => (NetOp::Bind, Protocol::Udp),
            SocketAddrUse::UdpSend => (NetOp::Connect, Protocol::Udp),
            // The `listen` call has already been checked.
            SocketAddrUse::TcpAccept => return true,
            // A socket without a `bind` rule receives only from peers that it may send to, or could
            // send to before the task was tainted.
            SocketAddrUse::UdpReceive => {
                if self.check_filter(access(NetOp::Connect, Protocol::Udp)).is_err() {
                    return false;
                }
                let network = self.evaluator.network(false);
                return network.ever_allows(Action::Bind, Protocol::Udp)
                    || network.evaluate_resolved(NetOp::Connect, Protocol::Udp, address, &names)
                        == NetVerdict::Allowed;
            }
        };
        // A client makes this implicit bind before it names its peer, and a denial should suggest
        // the rule for that peer. Allowing the bind is safe, because the socket can do nothing
        // until its `connect` or `listen` has been checked.
        if protocol == Protocol::Tcp && operation.is_implicit(address) {
            return true;
        }
        (operation.is_implicit(address) || self.component_allows(access(operation, protocol)))
            && self.allows_address(operation, protocol, address, &names)
    }

    /// Checks the address that an HTTP component will listen on. If `needs_no_rule` is set, the
    /// address is allowed unless an exception (`net-deny`) matches it.
    pub fn admits_listener(&self, address: SocketAddr, needs_no_rule: bool) -> NetVerdict {
        let call =
            NetCall { operation: NetOp::Listen, protocol: Protocol::Tcp, address, names: &[] };
        let decision =
            self.evaluator.evaluate_address(call, self.reporter.shared_state().is_tainted());
        if needs_no_rule && !matches!(decision.why, NetVerdict::Excepted(_)) {
            return NetVerdict::Allowed;
        } else if decision.verdict == Verdict::Denied {
            return decision.why;
        }
        if decision.is_notable() || self.records_allowed_calls() {
            self.reporter.report_event(self.evaluator.address_event(call, &decision));
        }
        NetVerdict::Allowed
    }

    /// Whether the policy allows `operation` on `address`. `names` are the host names that have
    /// resolved to the address, which lets a `connect` match a rule for a host name.
    ///
    /// This also reports the operation if it is to be recorded, and taints the task if a `taint`
    /// rule matches.
    pub(crate) fn allows_address(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        names: &[HostName],
    ) -> bool {
        let names = if operation == NetOp::Connect { names } else { &[] };
        let (call, is_tainted) =
            (NetCall { operation, protocol, address, names }, self.sync_taint());
        let decision = self.evaluator.evaluate_address(call, is_tainted);
        let event = || self.evaluator.address_event(call, &decision);
        if decision.is_notable() || self.records_allowed_calls() {
            self.reporter.report((call, is_tainted), event);
        }
        if let Some(rule) = decision.taint.clone().filter(|_| !is_tainted) {
            self.taint(|| event().to_taint_event(rule));
            // Wasmtime does not tell the gate when the call has finished, so the kernel's startup
            // rules are dropped now. If this call itself needs a startup rule, they are dropped at
            // the next call instead.
            if self.evaluator.evaluate_address(call, true).verdict != Verdict::Denied {
                self.sync_taint();
            }
        }
        decision.verdict != Verdict::Denied
    }

    /// Whether the guest may create a socket of `protocol`. Seccomp enforces the same rule, but
    /// cannot explain a denial.
    pub(crate) fn allows_socket(&self, protocol: Protocol) -> bool {
        let event = self.evaluator.socket_event(protocol);
        // If the task may have the socket, a component's list is asked about the address instead,
        // so that a denial can name the entry to add.
        (event.verdict != Some(Verdict::Denied)
            || self.component_allows(NetworkAccess::Socket(protocol)))
            && self.apply_verdict(event)
    }

    /// Reports `event` if it is to be recorded, and returns whether its operation may proceed.
    pub(super) fn apply_verdict(&self, event: Event) -> bool {
        let may_proceed = event.verdict != Some(Verdict::Denied);
        if event.is_denial() || self.records_allowed_calls() {
            self.reporter.report_event(event);
        }
        may_proceed
    }
}

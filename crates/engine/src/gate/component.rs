//! Narrows the task's network rules for one component of an application.
//!
//! The kernel cannot tell the components of a process apart, so only the gate enforces this. The
//! filter is asked before the task's rules, and applies in audit mode too, because the application
//! itself may rely on it.

use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_policy::NetOp;
use wasmlsm_policy::rule::Protocol;

use super::outbound_filter::NetworkAccess;
use super::state::Gate;

impl Gate {
    /// Whether the component's own list allows `access`. A denial is reported.
    pub(crate) fn component_allows(&self, access: NetworkAccess<'_>) -> bool {
        let Err(advice) = self.check_filter(access) else { return true };
        let (op, protocol, address) = match access {
            NetworkAccess::Request { host, port, .. } => {
                (Op::Connect, Some(Protocol::Tcp), Some(format!("{host}:{port}")))
            }
            NetworkAccess::Socket(protocol) => (Op::Socket, Some(protocol), None),
            NetworkAccess::Address { operation, protocol, address, .. } => {
                let op = match operation {
                    NetOp::Connect => Op::Connect,
                    NetOp::Bind => Op::Bind,
                    NetOp::Listen => Op::Listen,
                };
                (op, Some(protocol), Some(address.to_string()))
            }
            NetworkAccess::Lookup(name) => (Op::Lookup, None, Some(name.to_string())),
        };
        let (verdict, note) = (Some(Verdict::Denied), Some(advice));
        self.reporter.report_event(Event { protocol, address, verdict, note, ..Event::of(op) });
        false
    }

    /// Asks the component's own list about `access`, and reports nothing.
    pub(super) fn check_filter(&self, access: NetworkAccess<'_>) -> Result<(), String> {
        self.outbound.as_ref().map_or(Ok(()), |filter| filter.check(access))
    }
}

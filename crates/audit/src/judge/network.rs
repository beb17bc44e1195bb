//! Sockets, addresses and names.

use std::net::SocketAddr;

use wasmlsm_policy::rule::{HostName, NetRule, Protocol};
use wasmlsm_policy::{NetAccess, NetOp, NetVerdict};

use super::{ABOVE_CEILING, Book, Judge, Ruling};
use crate::{Event, Op, Verdict};

/// Something done with an address.
#[derive(Debug, Clone, Copy, Hash)]
#[allow(missing_docs)]
pub struct NetCall<'a> {
    pub operation: NetOp,
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// The names that have resolved to it, the latest last.
    pub names: &'a [HostName],
}

impl NetCall<'_> {
    fn is_matched_by(self, rule: &NetRule) -> bool {
        rule.matches(self.operation, self.protocol, self.address, self.names)
    }
}

impl Book {
    pub(super) fn network(&self, tainted: bool) -> &NetAccess {
        if tainted { &self.once_tainted } else { &self.network }
    }

    fn judge(&self, call: NetCall<'_>, tainted: bool) -> NetVerdict {
        let NetCall { operation, protocol, address, names } = call;
        // A socket that a `startup` rule has let be bound may still begin to listen.
        let was_bound = |rule: &NetRule| !rule.ports.contains(&0) && call.is_matched_by(rule);
        let tainted =
            tainted && !(operation == NetOp::Listen && self.network.allow.iter().any(was_bound));
        self.network(tainted).judge_resolved(operation, protocol, address, names)
    }
}

impl Judge {
    /// Judges `call`.
    pub fn address(&self, call: NetCall<'_>, tainted: bool) -> Ruling<NetVerdict> {
        let (verdict, why) = self.weigh(NetVerdict::Allowed, |book| book.judge(call, tainted));
        let counts = !call.operation.is_implicit(call.address);
        let taint = self.taint_network.iter().find(|rule| counts && call.is_matched_by(rule));
        let taint =
            taint.filter(|_| verdict != Verdict::Denied).map(|rule| format!("taint.net={rule}"));
        let is_audited = self.audit_network.iter().any(|rule| counts && call.is_matched_by(rule));
        Ruling { verdict, why, is_audited, taint }
    }

    /// What a record says of `call`, less the layer.
    pub fn address_event(&self, call: NetCall<'_>, ruling: &Ruling<NetVerdict>) -> Event {
        let NetCall { operation, protocol, address, names } = call;
        let op = match operation {
            NetOp::Connect => Op::Connect,
            NetOp::Bind => Op::Bind,
            NetOp::Listen => Op::Listen,
        };
        let mut event = Event {
            protocol: Some(protocol),
            address: Some(address.to_string()),
            verdict: Some(ruling.verdict),
            needs: Some(format!(
                "net-allow={}",
                NetRule::just(operation, protocol, address, names)
            )),
            ..Event::of(op)
        };
        let Book { network, once_tainted, .. } = self.stated();
        let rule_of = |access: &NetAccess, key: &str| {
            access
                .allow
                .iter()
                .find(|rule| call.is_matched_by(rule))
                .map(|rule| format!("{key}={rule}"))
        };
        let matching =
            rule_of(once_tainted, "net-allow").or_else(|| rule_of(network, "startup.net"));
        match &ruling.why {
            NetVerdict::Allowed => event.rule = matching,
            NetVerdict::Lacks(rule) => {
                event.allow = Some(format!("net-allow={rule}"));
                event.note = matching.as_ref().map(|rule| format!("`{rule}` has ended"));
                event.rule = matching;
            }
            NetVerdict::Excepted(rule) => {
                event.rule = Some(format!("net-deny={rule}"));
                event.needs.take_if(|_| ruling.verdict == Verdict::Denied);
            }
        }
        self.conclude(event)
    }

    /// Judges making a socket of `protocol`.
    pub fn socket(&self, protocol: Protocol) -> Event {
        let (verdict, _) = self.weigh(true, |book| book.network.uses(protocol));
        let advice = format!(
            "allow with net-allow=connect {protocol} ADDRESS:PORT, or bind {protocol} ADDRESS:PORT"
        );
        Event { protocol: Some(protocol), ..self.advised(Op::Socket, verdict, advice) }
    }

    /// Judges looking `name` up. `port` is for the advice.
    pub fn lookup(&self, name: &HostName, port: Option<u16>, tainted: bool) -> Event {
        let (verdict, _) = self.weigh(true, |book| book.network(tainted).allows_lookup(name));
        let book = if verdict == Verdict::Denied { &self.held } else { self.stated() };
        let port = port.map_or("PORT".into(), |port| port.to_string());
        let advice = format!("allow with net-allow=connect tcp {name}:{port}");
        let mut event =
            Event { address: Some(name.to_string()), ..self.advised(Op::Lookup, verdict, advice) };
        if let Some(rule) = book.network.exception_for(name).filter(|_| event.is_denial()) {
            (event.rule, event.note) = (Some(format!("net-deny={rule}")), None);
        }
        event
    }

    /// These operations have no port, so the advice is no whole rule.
    fn advised(&self, op: Op, verdict: Verdict, advice: String) -> Event {
        let note = match verdict {
            Verdict::Allowed => None,
            Verdict::Denied if self.is_on_trial() => Some(ABOVE_CEILING.into()),
            _ => Some(advice),
        };
        Event { verdict: Some(verdict), note, ..Event::of(op) }
    }
}

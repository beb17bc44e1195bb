//! The network rules that events need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use wasmlsm_policy::rule::{Action, Address, HostName, NetRule, Protocol, parse_list};
use wasmlsm_policy::{NetAccess, NetOp, NetVerdict, Policy};

use super::{Error, has_lapsed};
use crate::{Event, Op};

const MOST: usize = 10_000;
/// Nothing can be reached there. A rule for it allows a lookup or a socket, and no more.
const NO_PORT: u16 = 0;

#[derive(Debug)]
pub(super) struct Network {
    given: NetAccess,
    once_tainted: NetAccess,
    /// What was needed after the `startup` rule for it had ended.
    late: BTreeMap<String, NetRule>,
    /// By operation, since connecting brings a bind with it, and binding listening.
    needed: BTreeMap<(Op, String), NetRule>,
    lookups: BTreeSet<String>,
    sockets: Vec<Protocol>,
}

impl Network {
    pub fn new(base: &Policy) -> Self {
        let given = NetAccess { deny: Vec::new(), ..NetAccess::of(base) };
        let once_tainted = NetAccess::once_tainted(base);
        Self {
            given,
            once_tainted,
            late: BTreeMap::new(),
            needed: BTreeMap::new(),
            lookups: BTreeSet::new(),
            sockets: Vec::new(),
        }
    }

    pub fn observe(&mut self, event: &Event, rules: &str) -> Result<(), Error> {
        match event.op {
            Op::Socket => {
                self.sockets.extend(event.protocol.filter(|own| !self.sockets.contains(own)))
            }
            Op::Lookup => self.lookups.extend(event.address.clone().filter(|name| {
                HostName::new(name).is_some_and(|name| !self.given.allows_lookup(&name))
            })),
            op => {
                let rules =
                    parse_list::<NetRule>(rules).into_iter().flatten().map(|(rule, _)| rule);
                for rule in rules {
                    let gives =
                        |access: &NetAccess| access.allow.iter().any(|own| own.covers(&rule));
                    if !gives(&self.given) {
                        self.needed.insert((op, rule.to_string()), rule);
                    } else if has_lapsed(event) && !gives(&self.once_tainted) {
                        self.late.insert(rule.to_string(), rule);
                    }
                }
            }
        }
        if self.needed.len() + self.late.len() + self.lookups.len() > MOST {
            Err(Error::Endless("addresses"))
        } else {
            Ok(())
        }
    }

    pub fn rules(&self) -> Vec<NetRule> {
        let mut access = self.given.clone();
        for ((op, _), rule) in &self.needed {
            let operation = match op {
                Op::Bind => NetOp::Bind,
                Op::Listen => NetOp::Listen,
                _ => NetOp::Connect,
            };
            let is_allowed = match (&rule.address, rule.protocol) {
                (Address::Net(net), Some(protocol)) => {
                    let address = SocketAddr::new(net.addr(), *rule.ports.start());
                    access.judge(operation, protocol, address) == NetVerdict::Allowed
                }
                _ => false,
            };
            access.allow.extend((!is_allowed).then(|| rule.clone()));
        }
        access.allow.extend(self.late.values().cloned());
        let nowhere = |protocol, address| NetRule {
            action: Action::Connect,
            protocol: Some(protocol),
            address,
            ports: NO_PORT..=NO_PORT,
        };
        for name in self.lookups.iter().filter_map(|name| HostName::new(name)) {
            if !access.allows_lookup(&name) {
                access.allow.push(nowhere(Protocol::Tcp, Address::Name(name)));
            }
        }
        for protocol in &self.sockets {
            if !access.uses(*protocol) {
                access.allow.push(nowhere(
                    *protocol,
                    Address::Net(std::net::IpAddr::from([127, 0, 0, 1]).into()),
                ));
            }
        }
        access.allow.split_off(self.given.allow.len())
    }
}

//! Builds the events for system calls on sockets.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use libc::{c_int, c_long};
use rustix::net::{ipproto, sockopt};
use wasmlsm_audit::{DescribeDecision, Event, Layer, Op, SharedState, Verdict};
use wasmlsm_confine::bpf::watch::parse_address;
use wasmlsm_policy::NetOp;
use wasmlsm_policy::evaluator::NetCall;
use wasmlsm_policy::rule::Protocol;

use super::caller::Caller;
use super::{CallMapper, as_int};

/// The bits of the `type` argument of `socket` that are not flags.
const SOCK_TYPE_MASK: c_int = 0xf;

impl CallMapper {
    /// The event for a call of `socket`. If seccomp has not denied it, audit mode observes it.
    pub(super) fn map_socket(&self, arguments: &[u64; 6], is_denied: bool) -> Option<Event> {
        let [family, kind, protocol] = [0, 1, 2].map(|index| as_int(arguments[index]));
        let verdict = |is_requested| match (is_denied, is_requested) {
            (true, _) => Verdict::Denied,
            (false, false) => Verdict::WouldDeny,
            (false, true) => Verdict::Allowed,
        };
        let event = match (family, kind & SOCK_TYPE_MASK, protocol) {
            (libc::AF_UNIX, ..) if !is_denied => return None,
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
                self.evaluator().socket_event(Protocol::Tcp)
            }
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => {
                self.evaluator().socket_event(Protocol::Udp)
            }
            (libc::AF_NETLINK, _, libc::NETLINK_ROUTE) => {
                self.evaluator().interface_event(verdict(self.requests_interfaces))
            }
            _ if !is_denied && self.requests_every_socket => return None,
            (family, kind, protocol) => Event {
                call: Some("socket".into()),
                verdict: Some(verdict(false)),
                note: Some(format!(
                    "only `policy=container` without a `net-deny` allows family {family} with type \
                     {kind} and protocol {protocol}"
                )),
                ..Event::of(Op::Syscall)
            },
        };
        Some(Event { layer: Some(Layer::Seccomp), ..event })
    }

    /// The events for a call that uses an IP address, or `None` for any other call.
    pub(super) fn map_address_call(
        &self,
        caller: &Caller,
        (number, arguments): (c_long, &[u64; 6]),
        is_denied: bool,
        state: &SharedState,
    ) -> Option<Vec<Event>> {
        let call = address_call(caller, number, arguments)?;
        let NetCall { operation, protocol, address, .. } = call;
        let verdict = self.evaluator().evaluate_address(call, false).verdict;
        if is_denied && verdict != Verdict::Denied {
            return None;
        }
        // The cgroup programs see neither `listen` nor a port that Landlock has denied.
        let is_port_denied = || {
            let ports = self.evaluator().network(false).ports(operation.action(), protocol);
            verdict == Verdict::Denied && !ports.iter().any(|port| port == address.port())
        };
        if self.cgroup_reports_addresses
            && !is_denied
            && operation != NetOp::Listen
            && !is_port_denied()
        {
            return Some(Vec::new());
        }
        let error = (verdict == Verdict::Denied).then_some(libc::EACCES);
        let (event, taint) =
            self.operations.map_address(operation, protocol, address, error, state);
        let events =
            event.into_iter().chain(taint).map(|event| match is_denied || error.is_none() {
                true => Event { layer: Some(Layer::Seccomp), ..event },
                false => event,
            });
        Some(events.collect())
    }
}

/// Reads the operation, protocol and address of a call on a TCP or UDP socket.
fn address_call(caller: &Caller, number: c_long, arguments: &[u64; 6]) -> Option<NetCall<'static>> {
    let read_address =
        |pointer| parse_address(&caller.read(pointer, size_of::<libc::sockaddr_in6>())?);
    // The address is the first member of a message's header. Of several messages, the first counts.
    let read_destination = || read_address(caller.read_u64(arguments[1])?);
    let (operation, address, send_flags) = match number {
        libc::SYS_connect => (NetOp::Connect, Some(read_address(arguments[1])?), None),
        libc::SYS_bind => (NetOp::Bind, Some(read_address(arguments[1])?), None),
        libc::SYS_listen => (NetOp::Listen, None, None),
        libc::SYS_sendto => (NetOp::Connect, Some(read_address(arguments[4])?), Some(arguments[3])),
        libc::SYS_sendmsg => (NetOp::Connect, Some(read_destination()?), Some(arguments[2])),
        libc::SYS_sendmmsg => (NetOp::Connect, Some(read_destination()?), Some(arguments[3])),
        _ => return None,
    };
    let socket = caller.duplicate(as_int(arguments[0]))?;
    let protocol = protocol_of(&socket)?;
    // TCP ignores the destination of a send, unless it connects by Fast Open.
    let is_plain_send = send_flags.is_some_and(|flags| as_int(flags) & libc::MSG_FASTOPEN == 0);
    if protocol == Protocol::Tcp && is_plain_send {
        return None;
    }
    let local_address = || SocketAddr::try_from(rustix::net::getsockname(&socket).ok()?).ok();
    Some(NetCall { operation, protocol, address: address.or_else(local_address)?, names: &[] })
}

fn protocol_of(socket: &OwnedFd) -> Option<Protocol> {
    match sockopt::socket_protocol(socket).ok()?? {
        ipproto::TCP => Some(Protocol::Tcp),
        ipproto::UDP => Some(Protocol::Udp),
        _ => None,
    }
}

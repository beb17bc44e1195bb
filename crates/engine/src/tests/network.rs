//! The gate's decisions on sockets, addresses and host names. No packet is sent to any address.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use wasmlsm_audit::Op;
use wasmlsm_policy::NetVerdict;
use wasmlsm_policy::rule::Protocol;
use wasmtime_wasi::sockets::SocketAddrUse::{
    self, TcpBind, TcpConnect, TcpListen, UdpReceive, UdpSend,
};

use super::fixture::{Fixture, GateConfig, block_on, policy};
use crate::application::{NetworkAccess, OutboundFilter};
use crate::gate::{Host, LookupError};
use crate::lookup::Resolver;
use crate::{Functions, Gate};

fn gate(fixture: &Fixture, yaml: &str) -> Gate {
    fixture.gate(GateConfig { policy: policy(yaml), ..GateConfig::default() })
}

fn allows(gate: &Gate, purpose: SocketAddrUse, address: &str) -> bool {
    gate.allows_socket_address(address.parse().unwrap(), purpose)
}

/// A resolver that expects one query, for `name`, and replies with `answer`.
fn mock_resolver(name: &'static str, answer: &'static str) -> Resolver {
    let (guest_end, server_end) = UnixDatagram::pair().unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 256];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut query)];
        let received =
            rustix::net::recvmsg(&server_end, buffers, &mut control, RecvFlags::empty()).unwrap();
        assert_eq!(&query[..received.bytes], name.as_bytes());
        if let Some(RecvAncillaryMessage::ScmRights(mut sockets)) = control.drain().next() {
            rustix::io::write(sockets.next().unwrap(), answer.as_bytes()).unwrap();
        }
    });
    Resolver(guest_end.into())
}

#[test]
fn a_connect_rule_allows_only_its_protocol_addresses_and_port() {
    let fixture = Fixture::new();
    let rules =
        r#"{allow: {net: "connect tcp 192.0.2.0/24:443"}, deny: {net: "connect tcp 192.0.2.9:*"}}"#;
    let gate = gate(&fixture, rules);
    assert!(gate.allows_socket(Protocol::Tcp));
    assert!(allows(&gate, TcpBind, "0.0.0.0:0"), "a client's implicit bind needs no rule");
    assert!(allows(&gate, TcpConnect, "192.0.2.1:443"));
    assert_eq!(fixture.events(), []);

    assert!(!gate.allows_socket(Protocol::Udp));
    assert!(!allows(&gate, TcpConnect, "192.0.2.1:80"));
    assert!(!allows(&gate, TcpConnect, "198.51.100.1:443"));
    assert!(!allows(&gate, TcpConnect, "192.0.2.9:443"));
    assert!(!allows(&gate, TcpConnect, "[::ffff:192.0.2.9]:443"));
    assert!(!allows(&gate, UdpSend, "192.0.2.1:443"));
    assert!(!allows(&gate, TcpListen, "0.0.0.0:0"));
    assert_eq!(fixture.events().iter().filter(|event| event.is_denial()).count(), 7);
}

#[test]
fn a_udp_client_receives_only_from_its_peers_and_a_server_from_anyone() {
    let fixture = Fixture::new();
    let client = gate(&fixture, r#"allow: {net: "connect udp 192.0.2.1:53"}"#);
    assert!(allows(&client, UdpReceive, "192.0.2.1:53"));
    assert!(!allows(&client, UdpReceive, "192.0.2.2:53"));
    let server = gate(&fixture, r#"allow: {net: "bind udp *:5353"}"#);
    assert!(allows(&server, UdpReceive, "192.0.2.2:53"));
}

/// Lets a component use only the addresses with this port.
#[derive(Debug)]
struct OnlyPort(u16);

impl OutboundFilter for OnlyPort {
    fn check(&self, access: NetworkAccess<'_>) -> Result<(), String> {
        match access {
            NetworkAccess::Address { address, .. } if address.port() == self.0 => Ok(()),
            _ => Err("list it".into()),
        }
    }
}

#[test]
fn a_component_receives_only_from_its_own_peers_and_each_ones_denials_are_recorded() {
    let fixture = Fixture::new();
    let task = gate(&fixture, r#"allow: {net: ["connect udp *:*", "bind udp *:*"]}"#);
    for name in ["a", "b"] {
        let component = task.for_component(name, Functions::default(), Arc::new(OnlyPort(53)));
        assert!(allows(&component, UdpReceive, "192.0.2.1:53"));
        assert!(!allows(&component, UdpReceive, "192.0.2.1:54"));
        assert!(!allows(&component, UdpSend, "192.0.2.1:54"));
    }
    assert!(allows(&task, UdpReceive, "192.0.2.1:54"));
    let components = fixture.events().into_iter().map(|event| event.component.unwrap());
    assert_eq!(Vec::from_iter(components), ["a", "b"]);
}

#[test]
fn a_host_name_rule_allows_an_address_only_after_the_name_has_resolved_to_it() {
    let fixture = Fixture::new();
    let gate = fixture.gate(GateConfig {
        policy: policy(r#"allow: {net: "connect tcp api.example:443"}"#),
        resolver: Some(mock_resolver("api.example", "192.0.2.1\n")),
        ..GateConfig::default()
    });
    assert!(!allows(&gate, TcpConnect, "192.0.2.1:443"));

    let host = gate.check_host("API.example").unwrap();
    assert_eq!(block_on(gate.resolve_host(&host)), Ok(vec![IpAddr::from([192, 0, 2, 1])]));
    assert!(allows(&gate, TcpConnect, "192.0.2.1:443"));
    assert!(allows(&gate, TcpConnect, "[::ffff:192.0.2.1]:443"));
    assert!(!allows(&gate, TcpConnect, "192.0.2.1:80"));
    assert!(!allows(&gate, TcpConnect, "192.0.2.2:443"));
}

#[test]
fn only_a_host_name_that_a_rule_covers_may_be_looked_up() {
    let fixture = Fixture::new();
    let gate = gate(&fixture, r#"allow: {net: "connect tcp *.api.example:443"}"#);
    assert!(matches!(gate.check_host("eu.api.example"), Ok(Host::Name(_))));
    assert!(matches!(gate.check_host("[2001:db8::1]"), Ok(Host::Address(_))));
    assert_eq!(gate.check_host("not a name").err(), Some(LookupError::Invalid));
    assert_eq!(gate.check_url("https", "other.example", 8443).err(), Some(LookupError::Denied));
    let [event] = fixture.events().try_into().unwrap();
    assert_eq!(event.op, Op::Lookup);
    assert!(event.note.unwrap().contains("connect tcp other.example:8443"));
}

#[test]
fn a_listener_that_needs_no_rule_is_still_subject_to_exceptions() {
    let fixture = Fixture::new();
    let gate = gate(&fixture, r#"{allow: {net: "bind tcp *:81"}, deny: {net: "bind tcp *:82"}}"#);
    let check = |port, needs_no_rule| gate.admits_listener(([0; 4], port).into(), needs_no_rule);
    assert_eq!(check(80, true), NetVerdict::Allowed);
    assert!(matches!(check(80, false), NetVerdict::Lacks(_)));
    assert_eq!(check(81, false), NetVerdict::Allowed);
    assert!(matches!(check(82, true), NetVerdict::Excepted(_)));
}

//! Suggested network and IPC rules.

use std::net::SocketAddr;

use proptest::prelude::*;
use wasmlsm_audit::learn::Learner;
use wasmlsm_audit::{DescribeDecision, Event, Op, Verdict};
use wasmlsm_policy::evaluator::{Evaluator, NetCall};
use wasmlsm_policy::rule::{HostName, IpcKind, Protocol};
use wasmlsm_policy::{
    Acceptance, AuditContext, CeilingFiles, FileAccess, HintContext, KernelSupport, NetOp,
    NodeSupport, Plan, Policy, Workload,
};

use super::{Node, cases, nodes, printed_rule};

const RULE: &str = r"(connect|bind) (tcp|udp|any) (\*|10\.0\.0\.0/8|10\.0\.0\.1|0\.0\.0\.0|\[fd00::/8\]):(\*|80|443|80-443)|connect tcp (\*|a|b)\.test:(\*|80|443)";
const ADDRESS: &str =
    r"(10\.0\.0\.[12]|192\.0\.2\.1|0\.0\.0\.0|\[fd00::1\]|\[::ffff:10\.0\.0\.1\]):(80|443|40000)";

#[derive(Debug, Clone)]
enum Call {
    Address(NetOp, Protocol, SocketAddr),
    Socket(Protocol),
    Lookup(HostName, Option<u16>),
}

impl Call {
    fn event(&self, evaluator: &Evaluator) -> Event {
        match *self {
            Self::Address(operation, protocol, address) => {
                let call = NetCall { operation, protocol, address, names: &[] };
                evaluator.address_event(call, &evaluator.evaluate_address(call, false))
            }
            Self::Socket(protocol) => evaluator.socket_event(protocol),
            Self::Lookup(ref name, port) => evaluator.lookup_event(name, port, false),
        }
    }

    /// Whether `node`'s workload can make this call. Only the gate sees a lookup.
    fn is_possible_on(&self, node: &Node) -> bool {
        node.workload == Workload::Wasm || !matches!(self, Self::Lookup(..))
    }
}

fn calls() -> impl Strategy<Value = Call> {
    let protocol = || prop::sample::select(&Protocol::ALL[..]);
    let operation = prop::sample::select(&[NetOp::Connect, NetOp::Bind, NetOp::Listen][..]);
    let port = prop::option::of(prop::sample::select(&[80, 443][..]));
    prop_oneof![
        3 => (operation, protocol(), ADDRESS)
            .prop_map(|(operation, protocol, address)| Call::Address(operation, protocol, address.parse().unwrap())),
        1 => protocol().prop_map(Call::Socket),
        1 => (r"[ab]\.test", port).prop_map(|(name, port)| Call::Lookup(HostName::new(&name).unwrap(), port)),
    ]
}

fn ceilings() -> impl Strategy<Value = String> {
    let rules = |count| prop::collection::vec(RULE, count);
    (rules(1..4), rules(0..2))
        .prop_map(|(allow, deny)| format!("{{allow: {{net: {allow:?}}}, deny: {{net: {deny:?}}}}}"))
}

fn evaluator(plan: &Plan) -> Evaluator {
    let acceptance = Acceptance::new(plan, std::iter::repeat_with(CeilingFiles::default));
    let hints = HintContext::new(plan, acceptance, "/".as_ref());
    let trial = plan.policy().trial.as_ref().map(|_| FileAccess::default());
    Evaluator::new(
        plan.policy(),
        FileAccess::default(),
        AuditContext { hints, trial, ..AuditContext::default() },
    )
}

proptest! {
    #![proptest_config(cases(1500))]

    #[test]
    fn a_suggested_network_rule_is_accepted_and_allows_the_call(
        node in nodes(ceilings()),
        rules in prop::collection::vec(("net-(allow|deny)", RULE), 0..3),
        bpf in "auto|auto|off",
        call in calls(),
    ) {
        let mut annotations = vec![format!("bpf={bpf}")];
        for (key, rule) in rules {
            annotations.push(format!("{key}={rule}"));
            annotations.truncate(annotations.len() - usize::from(node.plan(&annotations).is_err()));
        }
        let Ok(plan) = node.plan(&annotations) else { return Ok(()) };
        let denial = call.event(&evaluator(&plan));
        if !denial.is_denial() || !call.is_possible_on(&node) {
            return Ok(());
        }
        let allows = |rule: &str| {
            let plan = node.plan(&[annotations.clone(), vec![rule.into()]].concat());
            plan.map(|plan| !call.event(&evaluator(&plan)).is_denial())
        };
        match (printed_rule(&denial), &call) {
            (Some(rule), _) => prop_assert_eq!(allows(&rule), Ok(true), "{}", denial),
            // Where the line says that no rule helps, the obvious ones do not.
            (None, Call::Address(operation, protocol, address)) => {
                let action = if *operation == NetOp::Connect { "connect" } else { "bind" };
                for address in [address.to_string(), format!("*:{}", address.port())] {
                    prop_assert_ne!(allows(&format!("net-allow={action} {protocol} {address}")), Ok(true));
                }
            }
            (None, _) => {}
        }
    }

    #[test]
    fn a_learned_network_policy_is_accepted_and_allows_the_calls(
        node in nodes(ceilings()),
        calls in prop::collection::vec(calls(), 1..4),
    ) {
        let Ok(plan) = node.plan(&["mode=audit".into()]) else { return Ok(()) };
        let (audited, mut learner) = (evaluator(&plan), Learner::new(Policy::default(), false));
        let is_learnable = |call: &&Call| call.is_possible_on(&node) && call.event(&audited).needs.is_some();
        let calls = Vec::from_iter(calls.iter().filter(is_learnable));
        calls.iter().for_each(|call| learner.observe(&call.event(&audited)).unwrap());
        let rules = learner.finish(None).unwrap().policy.allow.net;
        let plan = node.plan(&Vec::from_iter(rules.iter().map(|rule| format!("net-allow={rule}"))));
        prop_assert!(plan.is_ok(), "{:?}", plan.err());
        let enforced = evaluator(&plan.unwrap());
        for call in calls {
            prop_assert_eq!(call.event(&enforced).verdict, Some(Verdict::Allowed), "{:?}", rules);
        }
    }
}

fn native_node(abi: u32, bpf: Result<(), String>, ceiling: Option<&str>) -> Node {
    let support = NodeSupport::from(&KernelSupport { landlock: Ok(abi), bpf });
    Node { support, workload: Workload::Native, ceiling: ceiling.map(String::from) }
}

#[test]
fn without_bpf_a_native_program_is_offered_the_port_or_told_what_the_kernel_lacks() {
    let call = Call::Address(NetOp::Connect, Protocol::Tcp, "10.0.0.1:443".parse().unwrap());
    let line = |abi, bpf| {
        call.event(&evaluator(&native_node(abi, bpf, None).plan(&[]).unwrap())).to_string()
    };
    assert!(line(2, Ok(())).ends_with("; allow with net-allow=connect tcp 10.0.0.1:443"));
    let ports_only = line(4, Err("it is off".into()));
    assert!(ports_only.ends_with("but not the address, allow with net-allow=connect tcp *:443"));
    let neither = line(3, Err("it is off".into()));
    assert!(neither.contains("no rule can allow it") && neither.contains("it is off"), "{neither}");
}

#[test]
fn no_address_is_suggested_where_it_would_make_a_deny_of_a_host_name_unenforceable() {
    let node = Node { workload: Workload::Wasm, ..native_node(6, Ok(()), None) };
    let rules = ["net-allow=connect tcp *.test:*", "net-deny=connect tcp a.test:443"];
    let evaluator = evaluator(&node.plan(&rules.map(String::from)).unwrap());
    let suggested = |address: &str| {
        let call = Call::Address(NetOp::Connect, Protocol::Udp, address.parse().unwrap());
        printed_rule(&call.event(&evaluator))
    };
    assert_eq!(suggested("10.0.0.1:443"), None);
    assert_eq!(suggested("10.0.0.1:53").unwrap(), "net-allow=connect udp 10.0.0.1:53");
}

#[test]
fn a_suggested_ipc_rule_stays_within_the_ceiling_and_no_rule_is_offered_against_a_deny() {
    let ceiling = Some("allow: {ipc: ['unix db', 'unix cache', 'signal']}");
    for (ceiling, rule, kind, expected) in [
        (None, "ipc-allow=unix db", IpcKind::Signal, Some("ipc-allow=signal")),
        (ceiling, "ipc-allow=unix db", IpcKind::Unix, Some("ipc-allow=unix cache")),
        (ceiling, "ipc-allow=unix db", IpcKind::SysV, None),
        (None, "ipc-deny=signal", IpcKind::Signal, None),
        (None, "ipc-allow=signal", IpcKind::Signal, None),
    ] {
        let node = native_node(6, Ok(()), ceiling);
        let denial = evaluator(&node.plan(&[rule.into()]).unwrap()).ipc_event(Op::Signal, kind);
        let suggested = printed_rule(&denial);
        assert_eq!(suggested.as_deref(), expected, "{rule}");
        node.plan(&Vec::from_iter([rule.to_owned()].into_iter().chain(suggested))).unwrap();
    }
}

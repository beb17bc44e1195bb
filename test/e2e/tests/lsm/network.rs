//! TCP and UDP, by address, in the kernel.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;

use serde_json::json;
use wasmlsm_confine::bpf;
use wasmlsm_e2e::{Dice, Guest, Session};
use wasmlsm_policy::rule::{NetRule, Protocol};
use wasmlsm_policy::{NetAccess, NetOp, NetVerdict, Policy};

use crate::task;

fn with(guest: Guest, allow: &str, deny: &str) -> Session {
    task(guest).flags("--net-host").with("net-allow", allow).with("net-deny", deny).start()
}

#[test]
fn each_task_is_held_to_its_own_addresses_and_the_node_to_none() {
    let _listener = TcpListener::bind("[::]:7100").unwrap();
    let mut other = with(Guest::Native, "connect any 127.0.1.1:*", "");
    for guest in [Guest::Native, Guest::Component] {
        with(
            guest,
            "connect any 127.0.0.0/24:7100; connect tcp [::1]:7100; bind any 127.0.0.1:7101",
            "",
        )
        .expect(
            "connect tcp 127.0.0.2:7100 -> ok
             connect tcp 127.0.1.1:7100 -> EACCES
             connect tcp 127.0.0.2:7101 -> EACCES
             send udp 127.0.0.2:7100 -> ok
             send udp 127.0.1.1:7100 -> EACCES
             connect tcp [::1]:7100 -> ok
             send udp [::1]:7100 -> EACCES
             listen tcp 127.0.0.1:7101 -> ok
             bind udp 127.0.0.1:7101 -> ok
             bind udp 127.0.0.2:7101 -> EACCES",
        );
    }
    other.expect("connect tcp 127.0.1.1:7100 -> ok \n connect tcp 127.0.0.2:7100 -> EACCES");
    Session::on_the_node()
        .expect("connect tcp 127.0.1.1:7100 -> ok \n connect tcp 127.0.0.2:7100 -> ok");
}

#[test]
fn the_ways_round_a_naive_matcher_are_closed() {
    let _listener = TcpListener::bind("[::]:7110").unwrap();
    let attempts = "connect tcp 127.0.0.1:7110
        connect tcp 0.0.0.0:7110
        connect tcp [::]:7110
        connect tcp [::ffff:127.0.0.1]:7110
        send udp [::ffff:127.0.0.1]:7110
        send udp 127.0.0.1:7110 unspec
        send tcp 127.0.0.1:7110
        connect mptcp 127.0.0.1:7110
        bind tcp 0.0.0.0:7111
        bind udp [::]:7111
        listen tcp 0.0.0.0:0 unbound";
    let table = |verdict| {
        attempts.lines().map(|attempt| format!("{attempt} -> {verdict}\n")).collect::<String>()
    };
    Session::on_the_node().expect(&table("ok"));
    with(
        Guest::Native,
        "connect any *:*; bind any *:*",
        "connect any 127.0.0.1:*; bind any 127.0.0.1:*",
    )
    .expect(&table("EACCES"))
    .expect(
        "connect tcp 127.0.0.2:7110 -> ok
         connect tcp [::ffff:127.0.0.2]:7110 -> ok
         send udp 127.0.0.2:7110 unspec -> ok
         send tcp 127.0.0.2:7110 -> ok
         listen tcp 127.0.0.2:7111 -> ok
         socket 2 3 17 -> EACCES",
    );

    // A longer prefix hides a shorter one in neither direction.
    with(
        Guest::Native,
        "connect tcp 127.0.0.0/8:7110; connect tcp 127.0.0.2:1; connect tcp 127.9.9.9:7110",
        "connect tcp 127.9.0.0/16:*",
    )
    .expect("connect tcp 127.0.0.2:7110 -> ok \n connect tcp 127.9.9.9:7110 -> EACCES");
}

const NETS: [&str; 13] = [
    "*",
    "0.0.0.0/0",
    "0.0.0.0",
    "127.0.0.0/8",
    "127.0.0.0/30",
    "127.0.0.1",
    "127.128.0.0/9",
    "10.1.0.0/16",
    "[::/0]",
    "[::1]",
    "[fd00::/8]",
    "[fd00:0:0:1:8000::/65]",
    "[::ffff:127.0.0.2]",
];
const PORTS: [&str; 7] = ["*", "*", "0", "255", "256", "255-257", "257-65535"];
const ADDRESSES: [&str; 14] = [
    "0.0.0.0",
    "127.0.0.1",
    "127.0.0.2",
    "127.0.0.4",
    "127.128.0.1",
    "10.1.255.255",
    "10.2.0.0",
    "::",
    "::1",
    "fd00:0:0:1::1",
    "fd00:0:0:1:8000::1",
    "fe00::1",
    "::ffff:127.0.0.2",
    "::ffff:0.0.0.0",
];

/// What an operation that is allowed can answer in a network namespace with no route.
const NOT_DENIED: [&str; 5] =
    ["ok", "EINVAL", "ENETUNREACH", "EADDRNOTAVAIL", "Address already in use"];

fn random_policy(dice: &mut Dice) -> String {
    let mut rules = |count| {
        let rule = |_| {
            let (action, protocol) =
                (dice.pick(&["connect", "bind"]), dice.pick(&["tcp", "udp", "any", "any"]));
            format!("{action} {protocol} {}:{}", dice.pick(&NETS), dice.pick(&PORTS))
        };
        json!({ "net": Vec::from_iter((0..count).map(rule)) })
    };
    json!({ "allow": rules(9), "deny": rules(3), "startup": rules(8), "taint": rules(2) })
        .to_string()
}

fn random_address(dice: &mut Dice) -> SocketAddr {
    let ip: IpAddr = dice.pick(&ADDRESSES).parse().unwrap();
    SocketAddr::new(ip, dice.pick(&[0, 1, 255, 256, 257, 258, 65535]))
}

/// A line for the probe, and what the evaluator is asked about it.
#[derive(Clone)]
struct Attempt {
    line: String,
    operation: NetOp,
    protocol: Protocol,
    address: SocketAddr,
}

impl Attempt {
    fn random(dice: &mut Dice) -> Self {
        let address = random_address(dice);
        let (verb, operation, protocol) = dice.pick(&[
            ("connect tcp", NetOp::Connect, Protocol::Tcp),
            ("connect udp", NetOp::Connect, Protocol::Udp),
            ("send udp", NetOp::Connect, Protocol::Udp),
            ("bind tcp", NetOp::Bind, Protocol::Tcp),
            ("bind udp", NetOp::Bind, Protocol::Udp),
        ]);
        Self { line: format!("{verb} {address}"), operation, protocol, address }
    }

    /// Ways to listen. The sockets are bound before the probe is under any rule, so that each
    /// answer is the verdict on listening and not on binding.
    fn listens(probe: &mut Session, dice: &mut Dice) -> Vec<Self> {
        let listen = |line, address| Self {
            line,
            operation: NetOp::Listen,
            protocol: Protocol::Tcp,
            address,
        };
        let unbound = ["0.0.0.0:0", "[::]:0"].map(|address| {
            listen(format!("listen tcp {address} unbound"), address.parse().unwrap())
        });
        let bound = (0..20).map(|_| {
            let mut address = random_address(dice);
            let answer = probe.value(&format!("bind_and_keep {address}"));
            let (descriptor, port) = answer.split_once(' ').unwrap();
            address.set_port(port.parse().unwrap());
            listen(format!("listen_on {descriptor}"), address)
        });
        bound.chain(unbound).collect()
    }

    fn is_matched_by(&self, rule: &NetRule) -> bool {
        rule.matches(self.operation, self.protocol, self.address, &[])
    }

    fn is_allowed(&self, policy: &Policy, is_tainted: bool) -> bool {
        // A socket that a `startup` rule for its port has let be bound may still begin to listen.
        let still_listens = self.operation == NetOp::Listen
            && policy
                .startup
                .net
                .iter()
                .any(|rule| !rule.ports.contains(&0) && self.is_matched_by(rule));
        let access = if is_tainted && !still_listens {
            NetAccess::once_tainted(policy)
        } else {
            NetAccess::of(policy)
        };
        access.judge(self.operation, self.protocol, self.address) == NetVerdict::Allowed
    }

    fn taints(&self, policy: &Policy) -> bool {
        !self.operation.is_implicit(self.address)
            && policy.taint.net.iter().any(|rule| self.is_matched_by(rule))
    }
}

/// Whether the programs have tainted `cgroup`. A pinned map reads as lines of `KEY: VALUE`.
fn is_tainted_in_the_kernel(cgroup: u64) -> bool {
    let map =
        fs::read_to_string(format!("/sys/fs/bpf/wasmlsm/{}/maps/taints", bpf::version())).unwrap();
    map.lines().find_map(|line| line.strip_prefix(&format!("{cgroup}: "))).expect(&map) != "0"
}

#[test]
fn the_programs_and_the_evaluator_agree() {
    let mut tally = BTreeMap::<_, u32>::new();
    for seed in 0..10 {
        let mut dice = Dice::new(seed);
        let document = random_policy(&mut dice);
        let policy =
            Policy::from_annotations([("wasmlsm.io/policy-inline", &*document)], None).unwrap();
        let confined = task(Guest::Native).with("policy-inline", &document).start();
        // This probe has neither Landlock nor seccomp, so every denial is the programs'. Its
        // network namespace has no route, so what is allowed ends at once.
        let mut probe = Session::new(
            "probe",
            wasmlsm_e2e::command([
                "unshare".into(),
                "--net".into(),
                wasmlsm_e2e::paths::guests().join("probe"),
            ]),
            || (),
        );
        let listens = Attempt::listens(&mut probe, &mut dice);
        let group = format!("/sys/fs/cgroup/default/{}", confined.id);
        fs::write(format!("{group}/cgroup.procs"), probe.value("pid")).unwrap();
        let cgroup = fs::metadata(group).unwrap().ino();

        let mut is_tainted = false;
        for _ in 0..300 {
            let is_listen = dice.below(4) == 0;
            let attempt = if is_listen { dice.pick(&listens) } else { Attempt::random(&mut dice) };
            let is_allowed = attempt.is_allowed(&policy, is_tainted);
            let answer = probe.ask(&attempt.line);
            let context = format!(
                "seed {seed}, {document}, tainted {is_tainted}: `{}` at {} gave {answer}",
                attempt.line, attempt.address
            );
            let expected = if is_allowed { &NOT_DENIED[..] } else { &["EACCES"] };
            assert!(expected.contains(&&*answer), "{context}");

            let kind = match attempt.is_allowed(&policy, !is_tainted) {
                otherwise if otherwise != is_allowed => "decided by the taint",
                _ if is_listen => "listen",
                _ => "other",
            };
            *tally.entry((kind, is_allowed)).or_default() += 1;
            is_tainted |= is_allowed && attempt.taints(&policy);
            assert_eq!(is_tainted_in_the_kernel(cgroup), is_tainted, "{context}");
        }
    }
    assert!(
        tally.len() == 6 && tally.values().all(|count| *count > 20),
        "too few of some kind were denied or allowed: {tally:?}"
    );
}

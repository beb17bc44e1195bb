//! TCP and UDP, by address, in the kernel.

use std::net::{IpAddr, SocketAddr, TcpListener};

use wasmlsm_e2e::{Dice, Guest, Session};
use wasmlsm_policy::rule::Protocol;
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

#[test]
fn the_programs_and_the_evaluator_agree() {
    let mut tally = [0, 0];
    for seed in 0..10 {
        let mut dice = Dice::new(seed);
        let mut rules = |count| -> String {
            let rule = |_| {
                let (action, protocol) =
                    (dice.pick(&["connect", "bind"]), dice.pick(&["tcp", "udp", "any", "any"]));
                format!("{action} {protocol} {}:{};", dice.pick(&NETS), dice.pick(&PORTS))
            };
            (0..count).map(rule).collect()
        };
        let (allow, deny) = (rules(12), rules(3));
        let policy = Policy::from_annotations(
            [("wasmlsm.io/net-allow", &*allow), ("wasmlsm.io/net-deny", &*deny)],
            None,
        );
        let access = NetAccess::of(&policy.unwrap());
        // Its network namespace has no route, so what is allowed fails at once, in another way.
        let confined =
            task(Guest::Native).with("net-allow", &allow).with("net-deny", &deny).start();
        // This one has neither Landlock nor seccomp, so every answer is the programs'.
        let mut probe = Session::new(
            "probe",
            wasmlsm_e2e::command([
                "unshare".into(),
                "--net".into(),
                wasmlsm_e2e::paths::guests().join("probe"),
            ]),
            || (),
        );
        std::fs::write(
            format!("/sys/fs/cgroup/default/{}/cgroup.procs", confined.id),
            probe.value("pid"),
        )
        .unwrap();

        for _ in 0..300 {
            let ip: IpAddr = dice.pick(&ADDRESSES).parse().unwrap();
            let address = SocketAddr::new(ip, dice.pick(&[0, 1, 255, 256, 257, 258, 65535]));
            let (verb, operation, protocol) = dice.pick(&[
                ("connect tcp", NetOp::Connect, Protocol::Tcp),
                ("connect udp", NetOp::Connect, Protocol::Udp),
                ("send udp", NetOp::Connect, Protocol::Udp),
                ("bind tcp", NetOp::Bind, Protocol::Tcp),
                ("bind udp", NetOp::Bind, Protocol::Udp),
            ]);
            let verdict = access.judge(operation, protocol, address);
            let answer = probe.ask(&format!("{verb} {address}"));
            let allowed = verdict == NetVerdict::Allowed;
            assert_eq!(
                answer != "EACCES",
                allowed,
                "seed {seed}, allow {allow}, deny {deny}: `{verb} {address}` gave {answer}, not {verdict:?}"
            );
            tally[usize::from(allowed)] += 1;
        }
    }
    assert!(tally.iter().all(|count| *count > 500), "too few were denied or allowed: {tally:?}");
}

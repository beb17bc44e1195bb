//! Network rules with the BPF LSM turned off, so that the gate, Landlock and seccomp enforce them.

use std::net::TcpListener;

use wasmlsm_e2e::{Guest, Guests, Task, node};

fn host_network_task(guest: Guest) -> Task {
    Task::new(guest).flags("--net-host").with("bpf", "off")
}

#[test]
fn with_no_network_rule_there_is_no_network() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let open = listener.local_addr().unwrap();
    for guest in Guests(&[Guest::Component, Guest::P3, Guest::Native]) {
        let table = |verdict| {
            format!(
                "connect tcp {open} -> {verdict} \n send udp {open} -> {verdict} \n listen tcp 127.0.0.1:7001 -> {verdict}"
            )
        };
        host_network_task(guest).start().expect(&table("EACCES"));
        host_network_task(guest).with("policy", "container").start().expect(&table("ok"));
    }
    host_network_task(Guest::Native)
        .start()
        .expect("socket 1 1 0 -> ok \n socket 16 3 0 -> EACCES \n socket 17 3 0 -> EACCES");
}

#[test]
fn a_wasm_guest_is_restricted_to_exact_addresses_and_ports() {
    let _listeners = ["0.0.0.0:7010", "0.0.0.0:7011", "[::1]:7012"]
        .map(|address| TcpListener::bind(address).unwrap());
    for guest in Guest::COMPONENTS {
        let mut probe = host_network_task(guest)
        .with(
            "net-allow",
            "connect tcp 127.0.0.0/24:7010; connect any [::1]:7012-7013; bind tcp 127.0.0.1:7020",
        )
        .with("net-deny", "connect tcp 127.0.0.9:*")
        .start();
        probe.expect(
            "connect tcp 127.0.0.1:7010 -> ok
         connect tcp 127.0.0.1:7011 -> EACCES
         connect tcp 127.0.1.1:7010 -> EACCES
         connect tcp 127.0.0.8:7010 -> ok
         connect tcp 127.0.0.9:7010 -> EACCES
         connect tcp [::1]:7012 -> ok
         send udp [::1]:7013 -> ok
         send udp [::1]:7014 -> EACCES
         send udp 127.0.0.1:7010 -> EACCES
         listen tcp 127.0.0.1:7020 -> ok
         listen tcp 0.0.0.0:7020 -> EACCES
         listen tcp 0.0.0.0:0 -> EACCES
         bind udp 127.0.0.1:7020 -> EACCES
         lookup 127.0.0.1 -> ok 127.0.0.1
         lookup localhost -> EACCES",
        );
        probe
        .finish()
        .assert_stderr_has("denied connecting to tcp 127.0.0.1:7011; allow with net-allow=connect tcp 127.0.0.1:7011")
        .assert_stderr_has("`net-deny=connect tcp 127.0.0.9:*` forbids it");
    }
}

#[test]
fn a_native_program_gets_the_port_rules_that_landlock_can_express() {
    let _listeners =
        ["0.0.0.0:7030", "0.0.0.0:7031"].map(|address| TcpListener::bind(address).unwrap());
    let task = |rules| host_network_task(Guest::Native).with("net-allow", rules);
    task("connect tcp 127.0.0.1:7030").assert_refused("Landlock knows only `*:PORTS`");

    if node::landlock_abi() < 4 {
        task("connect tcp *:7030").assert_refused("Landlock ABI 4 would do too");
    } else {
        task("connect tcp *:7030").start().expect(
            "connect tcp 127.0.0.1:7030 -> ok
             connect tcp 127.0.0.1:7031 -> EACCES
             connect mptcp 127.0.0.1:7031 -> EACCES
             send tcp 127.0.0.1:7031 -> EACCES
             send udp 127.0.0.1:7030 -> EACCES
             bind tcp 127.0.0.1:7032 -> EACCES
             listen tcp 0.0.0.0:0 unbound -> EACCES",
        );
        let served =
            task("bind tcp *:7032").run(&["listen tcp 0.0.0.0:7032", "listen tcp 0.0.0.0:7033"]);
        assert_eq!(
            served.assert_stderr_has("can also listen on a port that the kernel picks").ok(),
            "ok\nEACCES"
        );
    }
    if node::landlock_abi() < 10 {
        task("connect udp *:7030").assert_refused("Landlock ABI 10 would do too");
    } else {
        task("connect udp *:7030")
            .start()
            .expect("send udp 127.0.0.1:7030 -> ok \n send udp 127.0.0.1:7031 -> EACCES");
    }
}

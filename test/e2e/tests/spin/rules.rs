//! How the components' lists and the task's rules combine, as the kernel enforces them.
//!
//! The component makes raw system calls, as if it had escaped from Wasm, so the gate has no part in
//! these results. Nothing listens in the task's network, so an allowed connection is refused.

use libc::{AF_INET, EACCES, ECONNREFUSED, EPERM, SOCK_STREAM, SYS_connect, SYS_socket};
use wasmlsm_e2e::spin::{SpinApp, SpinComponent, SpinImage};
use wasmlsm_e2e::{Server, Task, node, paths};

use crate::probe;

/// The two lists have the ports 1001, 1002 and 1003 of 127.0.0.1 between them.
fn image() -> SpinImage {
    let escaping = SpinComponent::new("escaping", &paths::guests().join("escaping-server.wasm"));
    SpinApp::new("rules")
        .variable("port", Some("1001"))
        .component(escaping.route("/...").allow_host("http://127.0.0.1:{{ port }}"))
        .component(probe("other").private().allow_host("tcp://127.0.0.1/32:1002..1004"))
        .build()
}

/// Whether the kernel lets the task connect to `port` of 127.0.0.`host`.
fn can_connect(server: &Server, host: u8, port: u16) -> bool {
    let call = |arguments: String| -> i32 {
        server.body(&format!("raw+own,{arguments}")).strip_prefix("ok ").unwrap().parse().unwrap()
    };
    let result = match call(format!("{SYS_socket},{AF_INET},{SOCK_STREAM},0")) {
        socket @ 0.. => call(format!("{SYS_connect},{socket},x0200{port:04x}7f0000{host:02x},16")),
        error => error,
    };
    assert!([ECONNREFUSED, EACCES, EPERM].contains(&-result), "port {port} gave {result}");
    result == -ECONNREFUSED
}

fn open_ports(task: &Task) -> Vec<u16> {
    let server = Server::start(task, 80);
    (1000..=1005).filter(|port| can_connect(&server, 1, *port)).collect()
}

#[test]
fn the_kernel_allows_only_what_the_tasks_rules_and_some_components_list_both_allow() {
    let image = image();
    assert_eq!(open_ports(&image.task()), [0; 0]);
    let some = image.task().with("net-allow", "connect tcp 127.0.0.0/8:1002-1005");
    assert_eq!(open_ports(&some), [1002, 1003]);
    let all = image.task().with("policy", "container").flags("--env SPIN_VARIABLE_PORT=1005");
    assert_eq!(open_ports(&all), [1002, 1003, 1005]);
}

#[test]
fn the_kernel_enforces_the_addresses_of_the_lists_too() {
    let server = Server::start(&image().task().with("net-allow", "connect tcp *:*"), 80);
    assert_eq!([1, 2].map(|host| can_connect(&server, host, 1001)), [true, false]);
}

#[test]
fn an_accepted_list_grants_within_the_ceiling() {
    let image = image();
    let accepting = || image.task().with("image-policy", "accept");
    assert_eq!(open_ports(&accepting().with("net-deny", "connect tcp *:1002")), [1001, 1003]);

    let ceiling = "allow: {net: ['connect tcp 127.0.0.1:1001-1003']}";
    let _config =
        node::configure(&[("config.toml", "ceiling = 'top'"), ("policies/top.yaml", ceiling)]);
    assert_eq!(open_ports(&accepting()), [1001, 1002, 1003]);
    (accepting().flags("--env SPIN_VARIABLE_PORT=1005"))
        .assert_refused("connect tcp 127.0.0.1:1005`: it is above this node's ceiling");
}

#[test]
fn a_denial_that_the_ignored_list_would_have_allowed_says_so() {
    let server = Server::start(&image().task(), 80);
    assert_eq!(server.body("get+http+127.0.0.1:1001"), "EACCES");
    (server.stop().assert_stderr_has("net-allow=connect tcp 127.0.0.1:1001"))
        .assert_stderr_has("wasmlsm.io/image-policy=accept");
}

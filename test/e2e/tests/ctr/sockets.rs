//! Connections to unix sockets in the file system, which Landlock restricts from ABI 9.

use std::os::unix::net::{UnixDatagram, UnixListener};

use wasmlsm_e2e::{Guest, Task, TempTree, node};

use crate::task_with_data;

/// Returns the result, on this kernel, of a connection that no rule allows.
fn result_without_rule() -> &'static str {
    if node::landlock_abi() < 9 { "ok" } else { "EACCES" }
}

#[test]
fn any_file_rule_that_covers_a_unix_socket_allows_connecting_to_it() {
    let data = TempTree::new("ro/ rw/ other/");
    let _listeners = ["ro/s", "rw/s", "named", "other/s"]
        .map(|name| UnixListener::bind(data.path(name)).unwrap());
    let _datagrams = ["ro/d", "other/d"].map(|name| UnixDatagram::bind(data.path(name)).unwrap());
    let mut probe =
        task_with_data(&data, Guest::Native, "/data/ro:ro; /data/rw:rw; /data/named:R").start();
    probe.expect(&format!(
        "unix_reach /data/ro/s -> ok
         unix_reach /data/rw/s -> ok
         unix_reach /data/named -> ok
         unix_reach /data/ro/d dgram -> ok
         unix_serve /data/rw/made -> ok
         unix_reach /data/rw/made -> ok
         unix_reach /data/other/s -> {0}
         unix_reach /data/other/d dgram -> {0}",
        result_without_rule()
    ));
    if node::landlock_abi() >= 11 {
        probe.finish().assert_stderr_has("/data/other/s:R");
    }
}

#[test]
fn the_node_can_let_tasks_connect_to_any_unix_socket() {
    let data = TempTree::new("");
    let _listener = UnixListener::bind(data.path("s")).unwrap();
    let task = || Task::new(Guest::Native).mount(data.root(), "/data");
    task().start().expect(&format!("unix_reach /data/s -> {}", result_without_rule()));
    task().with("policy", "container").start().expect("unix_reach /data/s -> ok");
    let _node = node::configure(&[("config.toml", "unix-sockets = 'any'")]);
    task().start().expect("unix_reach /data/s -> ok");
}

//! Serving HTTP components.

use std::thread::JoinHandle;

use wasmlsm_e2e::{Outcome, Server, Task, TempTree, eventually, node, run_ok};

const OTHER_ADDRESS: &str = "--env WASMTIME_HTTP_PROXY_SOCKET_ADDR=127.0.0.1:9090";
const VERSIONS: [&str; 3] = ["--http1.0", "--http1.1", "--http2-prior-knowledge"];

/// Requests `path` over each HTTP version, and returns once the first chunk has arrived on each.
fn streams(server: &Server, path: &str) -> [JoinHandle<Outcome>; 3] {
    VERSIONS.map(|version| server.start_streaming_request(&format!("{path} {version}"), "first"))
}

/// Returns, for each stream, whether curl considered the response complete.
fn are_complete(streams: [JoinHandle<Outcome>; 3]) -> [bool; 3] {
    streams.map(|stream| stream.join().unwrap().status == 0)
}

#[test]
fn components_are_served_over_http_1_and_h2c_with_rules_and_an_instance_per_request() {
    let data = TempTree::new("a=1 b=2");
    // The network rule registers the task with the BPF LSM, if there is one. The default listener
    // must still need no rule.
    let task = Task::from_entrypoint("/server.wasm")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data/a:R")
        .with("net-allow", "connect tcp 10.0.0.1:1");
    let server = Server::start(&task.flags("--seccomp"), 8080);
    assert_eq!(server.get("read+/data/a"), "ok 1|200|1.1");
    assert_eq!(server.get("read+/data/b --http2-prior-knowledge"), "EACCES|200|2");
    assert_eq!(server.get("listen+tcp+0.0.0.0:8081"), "EACCES|200|1.1");
    assert_eq!([server.get("count"), server.get("count")], ["ok 1|200|1.1"; 2]);
    assert_eq!(server.get("count -H Host:"), "|400|1.1");
    assert_eq!(server.stop().assert_stderr_has("denied reading /data/b").status, 143);
}

#[test]
fn with_http_reuse_an_instance_serves_that_many_requests_unless_it_traps() {
    let server =
        Server::start(&Task::from_entrypoint("/server.wasm").with("http-reuse", "3"), 8080);
    // An instance becomes available again only shortly after its response.
    let count =
        || (std::thread::sleep(std::time::Duration::from_millis(100)), server.body("count")).1;
    assert_eq!([(); 4].map(|()| count()), ["ok 1", "ok 2", "ok 3", "ok 1"]);
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert_eq!(server.get("abort"), "|500|1.1");
    assert_eq!(count(), "ok 1");
    Task::from_entrypoint("/server.wasm")
        .with("http-reuse", "0")
        .assert_refused("not a number of requests");
}

#[test]
fn a_request_sees_no_state_of_the_previous_one_in_memory_or_preopens() {
    let data = TempTree::new("a=1");
    let task = Task::from_entrypoint("/server.wasm")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data:ro");
    let server = Server::start(&task, 8080);
    let listed = server.body("list+/data");
    assert!(listed.starts_with("ok"), "{listed}");
    assert_eq!([server.body("list+/data"), server.body("count")], [&listed, "ok 1"]);
    data.add("b=2");
    assert_ne!(server.body("list+/data"), listed);
    assert_eq!([server.body("read+/data/b"), server.body("count")], ["ok 2", "ok 1"]);
    server.stop();
}

#[test]
fn a_trap_or_too_much_memory_fails_one_request() {
    let server = Server::start(&Task::from_entrypoint("/server.wasm"), 8080);
    assert_eq!(server.get("abort"), "|500|1.1");
    assert_eq!(server.get("eat+200"), "ok|200|1.1");
    assert_eq!(server.get("eat+300"), "Out of memory|200|1.1");
    assert_eq!(server.get("say+alive"), "ok alive|200|1.1");
    server.stop().assert_stderr_has("wasmlsm: a request failed").assert_stderr_has("do_abort");
}

#[test]
fn a_body_that_ends_early_is_broken_on_every_http_version_and_a_finished_one_is_not() {
    let data = TempTree::new("");
    let task = Task::from_entrypoint("/server.wasm")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data:ro");
    let server = Server::start(&task.with("http-reuse", "5"), 8080);
    let mut mismatches = Vec::new();
    for (length, ending, is_complete) in [
        ("-", "finish", true),
        ("-", "abort", false),
        ("-", "exit", false),
        ("-", "drop", false),
        ("-", "return", false),
        ("9", "finish", false),
        ("9", "abort", false),
    ] {
        let signal = format!("{ending}{length}");
        let streams = streams(&server, &format!("stream+{length}+/data/{signal}+{ending}"));
        data.add(&format!("{signal}="));
        let complete = are_complete(streams);
        mismatches.extend((complete != [is_complete; 3]).then_some((length, ending, complete)));
    }
    assert_eq!(mismatches, []);
    for version in VERSIONS {
        let get = |path| server.get(&format!("{path} {version}"));
        assert!(get("stream+5+/data+finish").starts_with("first|200"), "{version}");
        assert!(get("announce+9").starts_with("|500"), "{version}");
        assert!(get("announce+0").starts_with("|200"), "{version}");
        assert!(get("announce+9 --head").contains("content-length: 9"), "{version}");
    }

    let streams = streams(&server, "stream+-+/data/never+finish");
    run_ok(&format!("ctr task kill --signal KILL {}", server.session.id));
    assert_eq!(are_complete(streams), [false; 3]);
    server
        .session
        .wait()
        .assert_stderr_has("the handler returned before it had set its response and finished");
}

#[test]
fn another_address_or_the_nodes_network_needs_a_bind_rule() {
    let task = |flags| Task::from_entrypoint("/server.wasm").flags(flags);
    task(OTHER_ADDRESS).assert_refused("add `net-allow=bind tcp 127.0.0.1:9090`");
    task("--net-host").assert_refused("of the node's network needs a rule");
    task("").with("net-deny", "bind any *:*").assert_refused("forbids listening");
    task("--env WASMTIME_HTTP_PROXY_SOCKET_ADDR=80").assert_refused("is not an address");

    let allowed = || task(OTHER_ADDRESS).flags("--net-host").with("net-allow", "bind tcp *:9090");
    let server = Server::start(&allowed(), 9090);
    assert_eq!(server.get("say+here"), "ok here|200|1.1");
    allowed().assert_refused("cannot listen on 127.0.0.1:9090: Address already in use");
    server.stop();
}

#[test]
fn sigterm_lets_the_requests_in_flight_finish() {
    let upstream = std::net::TcpListener::bind("127.0.0.1:7200").unwrap();
    let task = Task::from_entrypoint("/server.wasm").flags("--net-host");
    let server =
        Server::start(&task.with("net-allow", "bind tcp *:8080; connect tcp 127.0.0.1:7200"), 8080);
    let request = server.start_request("get+http+127.0.0.1:7200");
    let (mut waiting, _) = upstream.accept().unwrap();
    run_ok(&format!("ctr task kill {}", server.session.id));
    eventually("the server accepts no more requests", || {
        server.get("say+late").starts_with("|000")
    });
    std::io::Write::write_all(&mut waiting, b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\ndone")
        .unwrap();
    assert_eq!(request.join().unwrap(), "ok 200 done|200|1.1");
    assert_eq!(server.session.wait().status, 143);
    node::assert_clean();
}

/// This test waits for the one-minute request timeout.
mod slow {
    use super::*;

    #[test]
    fn at_most_128_requests_run_and_a_busy_one_blocks_no_other_and_times_out() {
        // Two more cases use the same minute: one server lets its response bodies time out, and the
        // other is stopped while it streams.
        let streaming =
            [(); 2].map(|()| Server::start(&Task::from_entrypoint("/server.wasm"), 8080));
        let late = streaming.each_ref().map(|server| streams(server, "stream+-+/never+finish"));
        run_ok(&format!("ctr task kill {}", streaming[1].session.id));

        let server = Server::start(
            &Task::from_entrypoint("/server.wasm").with("fs-allow", "/server.wasm:R"),
            8080,
        );
        let find_open_files = format!("find /proc/{}/fd -lname /server.wasm", server.session.pid());
        let instances = || run_ok(&find_open_files).lines().count();
        let spinning = [(); 9].map(|()| server.start_request("holding+/server.wasm+spin"));
        eventually("all nine requests are spinning", || instances() == 9);
        assert_eq!(server.get("say+served"), "ok served|200|1.1");

        let sleeping = [(); 130].map(|()| server.start_request("holding+/server.wasm+sleep+1000"));
        let sockets = || {
            run_ok(&format!("nsenter --net --target {} ss -Htn sport = 8080", server.session.pid()))
                .lines()
                .count()
        };
        eventually("all requests have arrived", || sockets() == 139 && instances() >= 128);
        assert_eq!(instances(), 128);
        for request in spinning.into_iter().chain(sleeping) {
            assert_eq!(request.join().unwrap(), "|504|1.1");
        }
        assert_eq!(server.get("say+alive"), "ok alive|200|1.1");
        server.stop().assert_stderr_has("it took over 60s");
        assert_eq!(late.map(are_complete), [[false; 3]; 2]);
    }
}

//! HTTP components.

use std::thread::JoinHandle;

use wasmlsm_e2e::{Outcome, Server, Task, Tree, eventually, must, node};

const ELSEWHERE: &str = "--env WASMTIME_HTTP_PROXY_SOCKET_ADDR=127.0.0.1:9090";
const VERSIONS: [&str; 3] = ["--http1.0", "--http1.1", "--http2-prior-knowledge"];

/// Requests `path` over each HTTP version, and returns once the first chunk has arrived on each.
fn streams(server: &Server, path: &str) -> [JoinHandle<Outcome>; 3] {
    VERSIONS.map(|version| server.begin_streaming(&format!("{path} {version}"), "first"))
}

/// Whether curl took each of them for a complete response.
fn are_complete(streams: [JoinHandle<Outcome>; 3]) -> [bool; 3] {
    streams.map(|stream| stream.join().unwrap().status == 0)
}

#[test]
fn it_is_served_over_http_1_and_h2c_with_its_rules_and_an_instance_for_each_request() {
    let data = Tree::new("a=1 b=2");
    // With a rule that registers it, where there is a BPF LSM: the listener still needs none.
    let task = Task::of("/server.wasm")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data/a:R")
        .with("net-allow", "connect tcp 10.0.0.1:1");
    let server = Server::start(&task.flags("--seccomp"), 8080);
    assert_eq!(server.get("read+/data/a"), "ok 1|200|1.1");
    assert_eq!(server.get("read+/data/b --http2-prior-knowledge"), "EACCES|200|2");
    assert_eq!(server.get("listen+tcp+0.0.0.0:8081"), "EACCES|200|1.1");
    assert_eq!([server.get("count"), server.get("count")], ["ok 1|200|1.1"; 2]);
    assert_eq!(server.get("count -H Host:"), "|400|1.1");
    assert_eq!(server.stop().says("denied reading /data/b").status, 143);
}

#[test]
fn with_http_reuse_an_instance_serves_that_many_requests_unless_it_traps() {
    let server = Server::start(&Task::of("/server.wasm").with("http-reuse", "3"), 8080);
    // An instance is free again a moment after its response.
    let count =
        || (std::thread::sleep(std::time::Duration::from_millis(100)), server.body("count")).1;
    assert_eq!([(); 4].map(|()| count()), ["ok 1", "ok 2", "ok 3", "ok 1"]);
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert_eq!(server.get("abort"), "|500|1.1");
    assert_eq!(count(), "ok 1");
    Task::of("/server.wasm").with("http-reuse", "0").refused("not a number of requests");
}

#[test]
fn a_request_finds_nothing_of_the_last_in_memory_or_in_its_preopens() {
    let data = Tree::new("a=1");
    let task = Task::of("/server.wasm").mount(data.root(), "/data").with("fs-allow", "/data:ro");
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
    let server = Server::start(&Task::of("/server.wasm"), 8080);
    assert_eq!(server.get("abort"), "|500|1.1");
    assert_eq!(server.get("eat+200"), "ok|200|1.1");
    assert_eq!(server.get("eat+300"), "Out of memory|200|1.1");
    assert_eq!(server.get("say+alive"), "ok alive|200|1.1");
    server.stop().says("wasmlsm: a request failed").says("do_abort");
}

#[test]
fn a_body_that_ends_early_is_broken_on_every_http_version_and_a_finished_one_is_not() {
    let data = Tree::new("");
    let task = Task::of("/server.wasm").mount(data.root(), "/data").with("fs-allow", "/data:ro");
    let server = Server::start(&task.with("http-reuse", "5"), 8080);
    let mut wrong = Vec::new();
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
        wrong.extend((complete != [is_complete; 3]).then_some((length, ending, complete)));
    }
    assert_eq!(wrong, []);
    for version in VERSIONS {
        let get = |path| server.get(&format!("{path} {version}"));
        assert!(get("stream+5+/data+finish").starts_with("first|200"), "{version}");
        assert!(get("announce+9").starts_with("|500"), "{version}");
        assert!(get("announce+0").starts_with("|200"), "{version}");
        assert!(get("announce+9 --head").contains("content-length: 9"), "{version}");
    }

    let streams = streams(&server, "stream+-+/data/never+finish");
    must(&format!("ctr task kill --signal KILL {}", server.session.id));
    assert_eq!(are_complete(streams), [false; 3]);
    server.session.wait().says("the handler returned before it had set its response and finished");
}

#[test]
fn another_address_or_the_nodes_network_needs_a_bind_rule() {
    let task = |flags| Task::of("/server.wasm").flags(flags);
    task(ELSEWHERE).refused("add `net-allow=bind tcp 127.0.0.1:9090`");
    task("--net-host").refused("of the node's network needs a rule");
    task("").with("net-deny", "bind any *:*").refused("forbids listening");
    task("--env WASMTIME_HTTP_PROXY_SOCKET_ADDR=80").refused("is not an address");

    let allowed = || task(ELSEWHERE).flags("--net-host").with("net-allow", "bind tcp *:9090");
    let server = Server::start(&allowed(), 9090);
    assert_eq!(server.get("say+here"), "ok here|200|1.1");
    allowed().refused("cannot listen on 127.0.0.1:9090: Address already in use");
    server.stop();
}

#[test]
fn sigterm_lets_the_requests_in_flight_finish() {
    let upstream = std::net::TcpListener::bind("127.0.0.1:7200").unwrap();
    let task = Task::of("/server.wasm").flags("--net-host");
    let server =
        Server::start(&task.with("net-allow", "bind tcp *:8080; connect tcp 127.0.0.1:7200"), 8080);
    let request = server.begin("get+http+127.0.0.1:7200");
    let (mut waiting, _) = upstream.accept().unwrap();
    must(&format!("ctr task kill {}", server.session.id));
    eventually("it takes no more", || server.get("say+late").starts_with("|000"));
    std::io::Write::write_all(&mut waiting, b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\ndone")
        .unwrap();
    assert_eq!(request.join().unwrap(), "ok 200 done|200|1.1");
    assert_eq!(server.session.wait().status, 143);
    node::assert_clean();
}

/// It takes the minute that a request may.
mod slow {
    use super::*;

    #[test]
    fn at_most_128_requests_run_and_a_busy_one_neither_stops_the_others_nor_lasts() {
        // These share the minute: one server lets its bodies time out, and one is stopped meanwhile.
        let streaming = [(); 2].map(|()| Server::start(&Task::of("/server.wasm"), 8080));
        let late = streaming.each_ref().map(|server| streams(server, "stream+-+/never+finish"));
        must(&format!("ctr task kill {}", streaming[1].session.id));

        let server =
            Server::start(&Task::of("/server.wasm").with("fs-allow", "/server.wasm:R"), 8080);
        let held = format!("find /proc/{}/fd -lname /server.wasm", server.session.pid());
        let instances = || must(&held).lines().count();
        let spinning = [(); 9].map(|()| server.begin("holding+/server.wasm+spin"));
        eventually("they all spin", || instances() == 9);
        assert_eq!(server.get("say+served"), "ok served|200|1.1");

        let sleeping = [(); 130].map(|()| server.begin("holding+/server.wasm+sleep+1000"));
        let sockets = || {
            must(&format!("nsenter --net --target {} ss -Htn sport = 8080", server.session.pid()))
                .lines()
                .count()
        };
        eventually("they have all come", || sockets() == 139 && instances() >= 128);
        assert_eq!(instances(), 128);
        for request in spinning.into_iter().chain(sleeping) {
            assert_eq!(request.join().unwrap(), "|504|1.1");
        }
        assert_eq!(server.get("say+alive"), "ok alive|200|1.1");
        server.stop().says("it took over 60s");
        assert_eq!(late.map(are_complete), [[false; 3]; 2]);
    }
}

//! Serving HTTP components.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread::JoinHandle;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde_json::json;
use wasmlsm_e2e::{Outcome, Server, Task, TempTree, eventually, node, paths, run_ok};

const OTHER_ADDRESS: &str = "--env WASMTIME_HTTP_PROXY_SOCKET_ADDR=127.0.0.1:9090";
/// The same handler for WASI 0.2 and for WASI 0.3.
pub const HANDLERS: [&str; 2] = ["/server.wasm", "/p3-server.wasm"];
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
    for handler in HANDLERS {
        let data = TempTree::new("a=1 b=2");
        // The network rule registers the task with the BPF LSM, if there is one. The default listener
        // must still need no rule.
        let task = Task::from_entrypoint(handler)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data/a:R")
            .with("net-allow", "connect tcp 10.0.0.1:1");
        let server = Server::start(&task.flags("--seccomp"), 8080);
        assert_eq!(server.get("read+/data/a"), "ok 1|200|1.1");
        assert_eq!(server.get("read+/data/b --http2-prior-knowledge"), "EACCES|200|2");
        assert_eq!(server.get("listen+tcp+0.0.0.0:8081"), "EACCES|200|1.1");
        assert_eq!([server.get("count"), server.get("count")], ["ok 1|200|1.1"; 2]);
        assert_eq!(server.get("count -H Host:"), "|400|1.1");
        assert_eq!(server.stop().assert_stderr_has("denied reading /data/b").status, 0);
    }
}

/// From Linux 6.7, only the pages that the page map shows as written are reset.
#[test]
fn a_new_instance_finds_nothing_that_an_earlier_request_has_written() {
    for flags in ["--user 65534:65534 --seccomp", "--privileged"] {
        let server = Server::start(&Task::from_entrypoint(HANDLERS[0]).flags(flags), 8080);
        // The larger size exceeds what the pool keeps resident.
        for mebibytes in [1, 1, 16, 16, 1] {
            assert_eq!(server.body(&format!("scribble+{mebibytes}")), "ok 0");
        }

        let pid = server.session.pid();
        let is_pagemap = |number: &i32| {
            std::fs::read_link(format!("/proc/{pid}/fd/{number}"))
                .is_ok_and(|path| path == *"/proc/1/pagemap")
        };
        let number = (0..1024).find(is_pagemap).expect("the page map is open");
        let pidfd = pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty());
        let pagemap = pidfd_getfd(pidfd.unwrap(), number, PidfdGetfdFlags::empty());
        // The entry of the first page of the stack says that it is present, but not where.
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let stack: u64 = stat.split(' ').nth(27).unwrap().parse().unwrap();
        let mut entry = [0; 8];
        File::from(pagemap.unwrap()).read_exact_at(&mut entry, stack / 4096 * 8).unwrap();
        let entry = u64::from_ne_bytes(entry);
        assert_eq!((entry >> 63, entry & ((1 << 55) - 1)), (1, 0));
        assert_eq!(server.stop().status, 0);
    }

    let limited = Task::from_entrypoint(HANDLERS[0]).flags("--memory-limit 268435456");
    let limited = Server::start(&limited, 8080);
    assert_eq!([(); 2].map(|()| limited.body("scribble+1")), ["ok 0"; 2]);
    limited.stop();

    let reusing = Server::start(&Task::from_entrypoint(HANDLERS[0]).with("http-reuse", "9"), 8080);
    eventually("a used instance shows its static buffer", || reusing.body("scribble+1") == "ok 1");
}

#[test]
fn with_http_reuse_an_instance_serves_that_many_requests_unless_it_traps() {
    for handler in HANDLERS {
        let task = Task::from_entrypoint(handler).with("http-reuse", "3");
        let server = Server::start(&task.with("http-concurrency", "1"), 8080);
        // An instance becomes available again only shortly after its response.
        let count =
            || (std::thread::sleep(std::time::Duration::from_millis(100)), server.body("count")).1;
        assert_eq!([(); 4].map(|()| count()), ["ok 1", "ok 2", "ok 3", "ok 1"]);
        std::thread::sleep(std::time::Duration::from_millis(100));
        assert_eq!(server.get("abort"), "|500|1.1");
        assert_eq!(count(), "ok 1");
        Task::from_entrypoint(handler)
            .with("http-reuse", "0")
            .assert_refused("not a number of requests");
    }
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
    for handler in HANDLERS {
        let server = Server::start(&Task::from_entrypoint(handler), 8080);
        assert_eq!(server.get("abort"), "|500|1.1");
        assert_eq!(server.get("eat+200"), "ok|200|1.1");
        assert_eq!(server.get("eat+300"), "Out of memory|200|1.1");
        assert_eq!(server.get("say+alive"), "ok alive|200|1.1");
        server.stop().assert_stderr_has("wasmlsm: a request failed").assert_stderr_has("do_abort");
    }
}

#[test]
fn a_body_that_ends_early_is_broken_on_every_http_version_and_a_finished_one_is_not() {
    for handler in HANDLERS {
        let data = TempTree::new("");
        let task =
            Task::from_entrypoint(handler).mount(data.root(), "/data").with("fs-allow", "/data:ro");
        let server = Server::start(&task.with("http-reuse", "5"), 8080);
        let mut mismatches = Vec::new();
        for (length, ending, is_complete) in [
            ("-", "finish", true),
            ("-", "abort", false),
            ("-", "exit", false),
            ("-", "drop", false),
            ("9", "finish", false),
            ("9", "abort", false),
        ] {
            let signal = format!("{ending}{length}");
            let streams = streams(&server, &format!("stream+{length}+/data/{signal}+{ending}"));
            data.add(&format!("{signal}="));
            let complete = are_complete(streams);
            mismatches.extend((complete != [is_complete; 3]).then_some((length, ending, complete)));
        }
        assert_eq!(mismatches, [], "{handler}");
        for version in VERSIONS {
            let get = |path| server.get(&format!("{path} {version}"));
            assert!(get("stream+5+/data+finish").starts_with("first|200"), "{version}");
            // The headers of a WASI 0.3 response may leave before its missing body is noticed.
            let announced = server.run_curl(&format!("announce+9 {version}"));
            let is_broken = handler == HANDLERS[1] && announced.status != 0;
            assert!(is_broken || announced.stdout.starts_with("|500"), "{version} {announced:?}");
            assert!(get("announce+0").starts_with("|200"), "{version}");
            assert!(get("announce+9 --head").contains("content-length: 9"), "{version}");
        }

        let streams = streams(&server, "stream+-+/data/never+finish");
        run_ok(&format!("ctr task kill --signal KILL {}", server.session.id));
        assert_eq!(are_complete(streams), [false; 3]);
        server.session.wait();
    }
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
    for handler in HANDLERS {
        let upstream = std::net::TcpListener::bind("127.0.0.1:7200").unwrap();
        let task = Task::from_entrypoint(handler).flags("--net-host");
        let server = Server::start(
            &task.with("net-allow", "bind tcp *:8080; connect tcp 127.0.0.1:7200"),
            8080,
        );
        let request = server.start_request("get+http+127.0.0.1:7200");
        let (mut waiting, _) = upstream.accept().unwrap();
        run_ok(&format!("ctr task kill {}", server.session.id));
        eventually("the server accepts no more requests", || {
            server.get("say+late").starts_with("|000")
        });
        std::io::Write::write_all(
            &mut waiting,
            b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\ndone",
        )
        .unwrap();
        assert_eq!(request.join().unwrap(), "ok 200 done|200|1.1");
        assert_eq!(server.session.wait().status, 0);
        node::assert_clean();
    }
}

#[test]
fn a_body_that_the_handler_abandons_or_that_outlasts_the_timeout_is_broken() {
    for handler in HANDLERS {
        let task =
            Task::from_entrypoint(handler).with("http-timeout", "3s").with("http-reuse", "5");
        let data = TempTree::new("");
        let server = Server::start(&task.mount(data.root(), "/data"), 8080);
        let requests = ["stream+-+/data/signal+return", "stream+-+/never+finish"];
        let [abandoned, late] = requests.map(|path| streams(&server, path));
        data.add("signal=");
        let headless = ["spin", "sleep+1000"].map(|path| server.start_request(path));
        assert_eq!(server.get("say+served"), "ok served|200|1.1");
        assert_eq!(headless.map(|request| request.join().unwrap()), ["|504|1.1"; 2]);
        // The timeout also bounds the drain.
        let draining = streams(&server, "stream+-+/never+finish");
        let outcome = server.stop();
        assert_eq!([abandoned, late, draining].map(are_complete), [[false; 3]; 3], "{handler}");
        assert_eq!(outcome.assert_stderr_has("it took over 3s; raise `http-timeout`").status, 0);
        if handler == HANDLERS[0] {
            outcome.assert_stderr_has("returned before it had set its response and finished");
        }
    }
}

#[test]
fn reuse_steps_aside_for_a_component_that_fails_its_second_request() {
    let task = || Task::from_entrypoint("/server.wasm").with("http-reuse", "100");
    let message = "fails its second request, so each request now gets a new instance";
    // With one request at a time, each request finds the instance of the previous one.
    let server = Server::start(&task().with("http-concurrency", "1"), 8080);
    assert_eq!([(); 6].map(|()| server.get("once")), ["ok|200|1.1"; 6]);
    assert_eq!(server.stop().stderr.matches(message).count(), 1);

    // A request that may have effects is never repeated.
    let server = Server::start(&task().with("http-concurrency", "1"), 8080);
    let statuses = [(); 9].map(|()| server.get("once -X POST").ends_with("|200|1.1"));
    assert_eq!(statuses, [true, false, true, false, true, false, true, true, true]);
    server.stop().assert_stderr_has(message);

    // A request that fails in a new instance too says nothing about reuse.
    let server = Server::start(&task().with("http-concurrency", "1"), 8080);
    let answers = ["count", "abort", "count", "count"].map(|path| server.get(path));
    assert_eq!(answers, ["ok 1|200|1.1", "|500|1.1", "ok 1|200|1.1", "ok 2|200|1.1"]);
    assert!(!server.stop().stderr.contains(message));
}

#[test]
fn the_default_listener_takes_both_ip_families_or_as_many_as_it_can_and_may() {
    let families = |task: Task, port: u16| {
        let server = Server::start(&task, port);
        let over_ipv6 = format!("say+6 --connect-to ::[::1]:{port}");
        let reached = ["say+4", &over_ipv6].map(|path| server.get(path).ends_with("|200|1.1"));
        assert_eq!(server.stop().status, 0);
        reached
    };
    let task = || Task::from_entrypoint("/server.wasm");
    let on_the_node = |rule| task().flags("--net-host").with("net-allow", rule);
    assert_eq!(families(task(), 8080), [true, true]);
    assert_eq!(families(on_the_node("bind tcp *:8080"), 8080), [true, true]);
    assert_eq!(families(on_the_node("bind tcp 0.0.0.0:8080"), 8080), [true, false]);
    assert_eq!(families(on_the_node("bind tcp [::]:8080"), 8080), [false, true]);
    assert_eq!(families(task().with("net-deny", "bind tcp [::1]:*"), 8080), [true, false]);
    // `http-listen` needs no rule, and wins over the variable.
    let listening = |address| task().flags(OTHER_ADDRESS).with("http-listen", address);
    assert_eq!(families(listening("*:9191"), 9191), [true, true]);
    assert_eq!(families(listening("[::1]:9191").flags("--net-host"), 9191), [false, true]);
    listening("*:9191").with("net-deny", "bind tcp *:9191").assert_refused("forbids listening");

    let image = TempTree::new("");
    std::fs::copy(paths::guests().join("server.wasm"), image.path("server.wasm")).unwrap();
    let without_ipv6 = task().rootfs(image.root()).edit_spec(|spec| {
        spec["linux"]["sysctl"] = json!({ "net.ipv6.conf.all.disable_ipv6": "1" });
    });
    assert_eq!(families(without_ipv6, 8080), [true, false]);
    // A kernel without IPv6 refuses to create the socket.
    let without_ipv6_sockets = task().rootfs(image.root()).edit_spec(|spec| {
        spec["linux"]["seccomp"] = json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{
            "names": ["socket"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EAFNOSUPPORT,
            "args": [{ "index": 0, "value": libc::AF_INET6, "op": "SCMP_CMP_EQ" }],
        }] });
    });
    assert_eq!(families(without_ipv6_sockets, 8080), [true, false]);
}

#[test]
fn http_memory_limits_each_instance_and_settings_that_cannot_work_are_refused() {
    let task = |key, value| Task::from_entrypoint("/server.wasm").with(key, value);
    for (memory, fits, too_much) in [("16Mi", "eat+14", "eat+17"), ("400Mi", "eat+300", "eat+401")]
    {
        let server = Server::start(&task("http-memory", memory), 8080);
        assert_eq!([server.body(fits), server.body(too_much)], ["ok", "Out of memory"]);
        server.stop();
    }
    task("http-memory", "64Ki").assert_refused("raise `http-memory`");
    task("http-connections", "5000").assert_refused("lower it, or raise RLIMIT_NOFILE");
}

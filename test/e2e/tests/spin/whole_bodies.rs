//! Spin's own HTTP interfaces, which its Go SDK uses up to version 2.

use std::io::{Read, Write};
use std::net::TcpListener;

use wasmlsm_e2e::spin::SpinApp;
use wasmlsm_e2e::{Server, TempTree};

use crate::probes::{HANDLERS, probe, task_of};

const LISTEN_PORT: u16 = 7317;

#[test]
fn a_handler_of_spins_own_interfaces_has_the_same_routes_limits_and_outbound_hosts() {
    let files = TempTree::new("");
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = upstream.local_addr().unwrap();
    let old = probe("old", "inbound.wasm").route("/old/...").allow_host("http://self");
    let new = probe("new", HANDLERS[1]).route("/new").allow_host("http://old.spin.internal");
    let app = SpinApp::new("whole")
        .component(old.allow_host(&format!("http://{address}")))
        .component(new.allow_host("http://127.0.0.1:1"));
    let task = task_of(app).flags("--net-host").with("net-allow", "connect tcp 127.0.0.1:*");
    let task = task.with("http-listen", &format!("127.0.0.1:{LISTEN_PORT}"));
    let server =
        Server::start(&task.with("http-memory", "1Mi").with("http-timeout", "3s"), LISTEN_PORT);

    assert_eq!(server.body("old/a?do=request_header+spin-path-info -H spin-path-info:x"), "ok /a;");
    assert_eq!(server.body("old?do=request_body -d parcel"), "ok parcel");
    assert_eq!(server.body("new?do=call+old.spin.internal+/+env+NAME"), "ok 200 ok old");
    assert_eq!(server.body("old?do=post+/new?do=request_body+parcel"), "ok 200 ok parcel");
    assert_eq!(server.get("old?do=say+hi -X PURGE"), "|405|1.1");
    assert_eq!(server.get("old?do=abort"), "|500|1.1");
    assert_eq!(server.get("old?do=spin"), "|504|1.1");
    std::fs::write(files.path("large"), vec![0; (1 << 20) + 1]).unwrap();
    let upload = format!("old?do=say+hi --data-binary @{}", files.path("large").display());
    assert_eq!(server.get(&upload), "|413|1.1");

    let request = server.start_request(&format!("old?do=post+http://{address}/a+parcel"));
    let (mut stream, mut received) = (upstream.accept().unwrap().0, String::new());
    while !received.ends_with("\r\n\r\nparcel") {
        assert_ne!((&stream).take(1).read_to_string(&mut received).unwrap(), 0, "{received}");
    }
    assert!(received.contains(&format!("host: {address}\r\n")) && !received.contains("forged"));
    stream.write_all(b"HTTP/1.1 201 Created\r\ncontent-length: 4\r\n\r\ndone").unwrap();
    assert_eq!(request.join().unwrap(), "ok 201 done|200|1.1");
    for (url, answer) in [
        ("http://127.0.0.1:1/", "EACCES"),
        ("http://new.spin.internal/", "EACCES"),
        (&format!("ftp://{address}/"), "EINVAL"),
    ] {
        assert_eq!(server.body(&format!("old?do=post+{url}+x")), answer, "{url}");
    }
    server.stop().assert_stderr_has("in component `old`, add \"http://127.0.0.1:1\" to");
}

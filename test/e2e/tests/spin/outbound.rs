//! What each component may reach on the network, against servers of the test node.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use wasmlsm_e2e::spin::SpinApp;
use wasmlsm_e2e::{Server, Task, TempTree, node, records};

use crate::probes::{HANDLERS, probe, task_of};

const LISTEN_PORT: u16 = 7316;

/// Starts an HTTP server that keeps its connections open. Returns its port, and its count of them.
fn upstream() -> (u16, Arc<AtomicUsize>) {
    node::ensure_ready();
    let listener = TcpListener::bind("0.0.0.0:0").unwrap();
    let (port, connections) =
        (listener.local_addr().unwrap().port(), Arc::<AtomicUsize>::default());
    let count = connections.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            count.fetch_add(1, Ordering::SeqCst);
            std::thread::spawn(move || {
                for _ in
                    BufReader::new(&stream).lines().map_while(Result::ok).filter(String::is_empty)
                {
                    let _ =
                        (&stream).write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello");
                }
            });
        }
    });
    (port, connections)
}

/// Runs one probe for each of `lists`, at the route of its name and on the test node's network.
fn application(handler: &str, lists: &[(&str, Vec<String>)], files: &TempTree) -> Task {
    let app = lists.iter().fold(SpinApp::new("outbound"), |app, (name, list)| {
        let component = probe(name, handler).route(&format!("/{name}"));
        app.component(list.iter().fold(component, |component, entry| component.allow_host(entry)))
    });
    let hosts = "127.0.0.2 api.test\n127.0.0.3 a.wild.test\n127.0.0.4 other.test\n";
    std::fs::write(files.path("hosts"), hosts).unwrap();
    // `--net-host` would mount the node's own hosts file over this one.
    let network = format!("--with-ns network:/proc/{}/ns/net", std::process::id());
    (task_of(app).flags(&network).mount_read_only(files.path("hosts"), "/etc/hosts"))
        .with("http-listen", &format!("127.0.0.1:{LISTEN_PORT}"))
}

/// Checks each line of `script`, which is `COMPONENT OPERATION -> ANSWER`.
#[track_caller]
fn expect(server: &Server, script: &str) {
    for line in script.lines().map(str::trim) {
        let (request, answer) = line.split_once(" -> ").unwrap();
        let path = request.replacen(' ', "?do=", 1).replace(' ', "+");
        assert_eq!(
            server.body(&format!("{path} --globoff")),
            answer,
            "{line}: {}",
            server.session.stderr()
        );
    }
}

#[test]
fn a_request_needs_the_components_own_entry_even_if_another_has_left_a_connection_open() {
    for handler in HANDLERS {
        let ((port, connections), (second, _), files) = (upstream(), upstream(), TempTree::new(""));
        let lists = [
            ("api", vec![format!("http://api.test:{port}")]),
            ("wild", vec!["http://*.wild.test:*".into(), format!("http://127.0.0.8/30:{second}")]),
            ("none", Vec::new()),
        ];
        let task = application(handler, &lists, &files).with("net-allow", "connect tcp *:*");
        let server = Server::start(&task, LISTEN_PORT);
        expect(
            &server,
            &format!(
                "api get http api.test:{port} all -> ok 200 hello
             none get http api.test:{port} all -> EACCES
             wild get http api.test:{port} all -> EACCES
             api get http API.test.:{port} all -> ok 200 hello"
            ),
        );
        assert_eq!(connections.load(Ordering::SeqCst), 1);
        expect(
            &server,
            &format!(
                "api get http api.test:{second} -> EACCES
             api get https api.test:{port} -> EACCES
             api get http 127.0.0.2:{port} -> EACCES
             api connect tcp 127.0.0.2:{port} -> EACCES
             wild get http a.wild.test:{second} -> ok 200 hello
             api get http a.wild.test:{second} -> EACCES
             wild get http wild.test:{second} -> EACCES
             wild get http 127.0.0.9:{second} -> ok 200 hello
             wild get http 127.0.0.12:{second} -> EACCES
             api get http [::ffff:127.0.0.9]:{second} -> EACCES"
            ),
        );
        let address = format!("api.test:{port}");
        let note = format!("add \"http://{address}\" to its allowed_outbound_hosts in spin.toml");
        for name in ["none", "wild"] {
            let denial = json!({ "op": "connect", "address": address, "component": name, "note": note, "allow": null });
            records::wait_for(&server.session.id, denial);
        }
        let line =
            format!("wasmlsm: denied connecting to tcp {address}; in component `none`, {note}\n");
        server.stop().assert_stderr_has(&line);
    }
}

#[test]
fn sockets_and_lookups_need_the_components_own_entry_in_audit_mode_too() {
    for (handler, mode) in
        [(HANDLERS[0], "enforce"), (HANDLERS[1], "enforce"), (HANDLERS[0], "audit")]
    {
        let ((tcp, _), files) = (upstream(), TempTree::new(""));
        let peer = UdpSocket::bind("127.0.0.5:0").unwrap();
        let udp = peer.local_addr().unwrap();
        let lists = [
            ("stream", vec![format!("tcp://api.test:{tcp}"), format!("tcp://127.0.0.5:{tcp}")]),
            ("datagram", vec![format!("udp://{udp}"), "tcp://other.test:1".into()]),
        ];
        let task = application(handler, &lists, &files).with("mode", mode);
        let task = task.with("net-allow", "connect any *:*; bind any 127.0.0.1:*");
        let server = Server::start(&task, LISTEN_PORT);
        expect(
            &server,
            &format!(
                "stream connect tcp 127.0.0.5:{tcp} -> ok
             datagram connect tcp 127.0.0.5:{tcp} -> EACCES
             stream connect tcp 127.0.0.2:{tcp} -> EACCES
             stream lookup api.test -> ok 127.0.0.2
             stream connect tcp 127.0.0.2:{tcp} -> ok
             datagram connect tcp 127.0.0.2:{tcp} -> EACCES
             datagram lookup api.test -> EACCES
             datagram lookup other.test -> ok 127.0.0.4
             stream lookup other.test -> EACCES
             stream get http api.test:{tcp} -> EACCES
             datagram send udp {udp} -> ok
             stream send udp {udp} -> EACCES
             stream listen tcp 127.0.0.1:0 -> EACCES
             datagram bind udp 127.0.0.1:0 -> EACCES"
            ),
        );
        peer.set_nonblocking(true).unwrap();
        assert_eq!(std::iter::from_fn(|| peer.recv(&mut [0]).ok()).count(), 1);
        let outcome = server.stop();
        for advice in [
            format!("`datagram`, add \"tcp://api.test:{tcp}\" to"),
            format!("`stream`, add \"udp://{udp}\" to"),
            "looking up other.test; in component `stream`, add \"tcp://other.test:PORT\" to".into(),
            "`stream`, a Spin component cannot accept connections".into(),
        ] {
            outcome.assert_stderr_has(&advice);
        }
    }
}

#[test]
fn an_entry_grants_nothing_that_the_tasks_rules_lack_and_the_denial_names_the_rule() {
    for handler in HANDLERS {
        let ((port, _), files) = (upstream(), TempTree::new(""));
        let lists = [("all", vec!["*://*:*".to_owned()])];
        let task = application(handler, &lists, &files);
        let task = task.with("net-allow", "connect tcp 127.0.0.4/31:*");
        let server = Server::start(&task.with("net-deny", "connect tcp 127.0.0.4:*"), LISTEN_PORT);
        expect(
            &server,
            &format!(
                "all get http 127.0.0.5:{port} -> ok 200 hello
             all connect tcp 127.0.0.5:{port} -> ok
             all get http 127.0.0.4:{port} -> EACCES
             all get http 127.0.0.6:{port} -> EACCES
             all connect tcp 127.0.0.7:{port} -> EACCES
             all get http api.test:{port} -> EACCES
             all send udp 127.0.0.5:{port} -> EACCES"
            ),
        );
        let rule = format!("net-allow=connect tcp 127.0.0.7:{port}");
        records::wait_for(&server.session.id, json!({ "component": "all", "allow": rule }));
        let outcome = server.stop();
        for host in ["127.0.0.6", "127.0.0.7", "api.test"] {
            outcome.assert_stderr_has(&format!(
                "in component `all`, allow with net-allow=connect tcp {host}:{port}\n"
            ));
        }
        outcome.assert_stderr_has("in component `all`, `net-deny=connect tcp 127.0.0.4:*` forbids");
    }
}

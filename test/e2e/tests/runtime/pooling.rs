//! The reuse of connections by outgoing HTTP requests, against servers that count their connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use wasmlsm_e2e::{Guest, Server, Task, eventually, records};

use crate::outgoing::{FILES, in_test_network, listen, read_until};

const HELLO: &str = "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello";

/// An HTTP server that keeps its connections open, on every address of the test network.
struct Upstream {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Every connection that has been accepted.
    connections: Vec<TcpStream>,
    closed: usize,
    requests: usize,
    /// Replaces the next response. If it is empty, the connection is closed without a response.
    next_response: Option<&'static str>,
}

impl Upstream {
    fn start(tls: Option<ServerConfig>) -> Self {
        let (listener, tls) = (listen(), tls.map(Arc::new));
        let upstream = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = upstream.state.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                state.lock().unwrap().connections.push(socket.try_clone().unwrap());
                let (state, tls) = (state.clone(), tls.clone());
                std::thread::spawn(move || {
                    match tls.map(|config| ServerConnection::new(config).unwrap()) {
                        Some(session) => serve(StreamOwned::new(session, &socket), &state),
                        None => serve(&socket, &state),
                    }
                    state.lock().unwrap().closed += 1;
                    let _ = socket.shutdown(Shutdown::Both);
                });
            }
        });
        upstream
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn connections(&self) -> usize {
        self.state().connections.len()
    }

    /// Waits until `count` connections have been closed in all.
    #[track_caller]
    fn wait_for_closed(&self, count: usize) {
        eventually(&format!("{count} connections are closed"), || self.state().closed == count);
    }
}

fn serve(mut stream: impl Read + Write, state: &Mutex<State>) {
    let mut first_letter = [0];
    while stream.read_exact(&mut first_letter).is_ok() {
        // Only the probe's POST requests have a body, and that body is chunked.
        let end = if first_letter == *b"P" { "\r\n0\r\n\r\n" } else { "\r\n\r\n" };
        if !read_until(&mut stream, end) {
            return;
        }
        state.lock().unwrap().requests += 1;
        let response = state.lock().unwrap().next_response.take().unwrap_or(HELLO);
        if response.is_empty() || stream.write_all(response.as_bytes()).is_err() {
            return;
        }
    }
}

/// The TLS settings of a server for `api.test`.
#[allow(deprecated, reason = "the workspace has only one crypto provider to choose from")]
fn tls_config(demands_client_certificate: bool) -> ServerConfig {
    let certificate = |name| CertificateDer::from_pem_file(FILES.path(name)).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let verifier = match demands_client_certificate {
        true => WebPkiClientVerifier::builder(roots.into()).build().unwrap(),
        false => WebPkiClientVerifier::no_client_auth(),
    };
    let key = PrivateKeyDer::from_pem_file(FILES.path("key.pem")).unwrap();
    let config = ServerConfig::builder().with_client_cert_verifier(verifier);
    config.with_single_cert(vec![certificate("cert.pem")], key).unwrap()
}

fn client(guest: Guest, policy: &str) -> Task {
    in_test_network(Task::new(guest)).with("ca-file", "/files/ca.pem").with("policy-inline", policy)
}

#[test]
fn requests_to_one_server_share_a_connection_and_each_is_recorded() {
    for guest in Guest::COMPONENTS {
        for (scheme, tls) in [("http", None), ("https", Some(tls_config(false)))] {
            let upstream = Upstream::start(tls);
            let port = upstream.port;
            let rule = format!("{{net: 'connect tcp api.test:{port}'}}");
            let task = client(guest, &format!("{{allow: {rule}, audit: {rule}}}"));
            let mut probe = task.start();
            for host in ["api.test", "API.test", "api.test", "api.test.", "api.test"] {
                probe.expect(&format!("get {scheme} {host}:{port} all -> ok 200 hello"));
            }
            probe.finish().ok();
            assert_eq!((upstream.connections(), upstream.state().requests), (1, 5), "{scheme}");
            let recorded = json!({ "op": "connect", "verdict": "allowed" });
            assert_eq!(records::count(&task.id, recorded), 5);
        }
    }
}

#[test]
fn a_connection_serves_only_the_host_name_and_scheme_that_it_was_opened_for() {
    for guest in Guest::COMPONENTS {
        let upstream = Upstream::start(Some(tls_config(false)));
        let port = upstream.port;
        let policy =
            format!("allow: {{net: ['connect tcp api.test:{port}', 'connect tcp b.test:{port}']}}");
        // All of these hosts have the same address, and the certificate is valid for the first.
        client(guest, &policy).start().expect(&format!(
            "get https api.test:{port} all -> ok 200 hello
             get https unlisted.test:{port} all -> EACCES
             get https 127.0.0.2:{port} all -> EACCES
             get https b.test:{port} all -> EPERM
             get http api.test:{port} all -> EIO
             get https api.test:{port} all -> ok 200 hello"
        ));
        assert_eq!((upstream.connections(), upstream.state().requests), (3, 2));
    }
}

#[test]
fn the_instances_of_a_server_share_their_connections() {
    let upstream = Upstream::start(None);
    let task = in_test_network(Task::from_entrypoint("/server.wasm"));
    let server = Server::start(&task.with("net-allow", "connect tcp 127.0.0.2:*"), 8080);
    for _ in 0..5 {
        let answer = server.body(&format!("get+http+127.0.0.2:{}+all", upstream.port));
        assert_eq!(answer.trim_end(), "ok 200 hello");
        // A connection returns to the pool only shortly after its response.
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert_eq!(upstream.connections(), 1);
    server.stop();
}

#[test]
fn the_taint_closes_idle_connections_and_none_from_before_it_is_reused() {
    for guest in Guest::COMPONENTS {
        let [early, lasting] = [None, None].map(Upstream::start);
        let [early_at, lasting_at] = [early.port, lasting.port].map(|at| format!("127.0.0.2:{at}"));
        let policy = format!(
            "allow: {{net: 'connect tcp {lasting_at}', fs: '/files/hosts:R'}}\n\
             startup: {{net: 'connect tcp {early_at}'}}\n\
             taint: {{fs: '/files/hosts:R'}}"
        );
        let mut probe = client(guest, &policy).start();
        for address in [&early_at, &lasting_at, &early_at, &lasting_at] {
            probe.expect(&format!("get http {address} all -> ok 200 hello"));
        }
        assert_eq!((early.connections(), lasting.connections()), (1, 1));

        probe.expect("read /files/hosts -> ok");
        early.wait_for_closed(1);
        lasting.wait_for_closed(1);
        probe.expect(&format!(
            "get http {early_at} all -> EACCES
             get http {lasting_at} all -> ok 200 hello
             get http {lasting_at} all -> ok 200 hello"
        ));
        assert_eq!((early.state().requests, lasting.connections()), (2, 2));
    }
}

#[test]
fn the_connection_of_the_request_that_taints_the_task_is_not_kept() {
    let upstream = Upstream::start(None);
    let rule = "{net: 'connect tcp 127.0.0.2:*'}";
    let mut probe =
        client(Guest::Component, &format!("{{startup: {rule}, taint: {rule}}}")).start();
    let get = format!("get http 127.0.0.2:{} all", upstream.port);
    probe.expect(&format!("{get} -> ok 200 hello"));
    upstream.wait_for_closed(1);
    probe.expect(&format!("{get} -> EACCES"));
}

#[test]
fn a_connection_that_the_peer_closes_or_misuses_does_not_fail_the_next_request() {
    for guest in Guest::COMPONENTS {
        let upstream = Upstream::start(None);
        let address = format!("127.0.0.2:{}", upstream.port);
        let get = format!("get http {address} all -> ok 200 hello");
        let post = format!("post {address} / finish");
        let mut probe = client(guest, "allow: {net: 'connect tcp 127.0.0.2:*'}").start();
        probe.expect(&format!("{get} \n {post} -> ok 200 hello \n {get}"));
        assert_eq!(upstream.connections(), 1);

        // A POST is never repeated, so it succeeds only if the closed connection is not tried.
        upstream.state().connections[0].shutdown(Shutdown::Both).unwrap();
        probe.expect(&format!("{post} -> ok 200 hello"));
        assert_eq!(upstream.connections(), 2);

        let unasked = b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n";
        upstream.state().connections[1].write_all(unasked).unwrap();
        probe.expect(&get);
        assert_eq!(upstream.connections(), 3);

        upstream.state().next_response =
            Some("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 5\r\n\r\nhello");
        probe.expect(&format!("{get} \n {get}"));
        assert_eq!((upstream.connections(), upstream.state().requests), (4, 7));

        // The peer closes the connection when the request is already on its way.
        upstream.state().next_response = Some("");
        probe.expect(&get);
        assert_eq!((upstream.connections(), upstream.state().requests), (5, 9));
        upstream.state().next_response = Some("");
        probe.expect(&format!("{post} -> EIO"));
        assert_eq!((upstream.connections(), upstream.state().requests), (5, 10));
    }
}

#[test]
fn a_connection_with_an_unfinished_response_is_not_reused() {
    for guest in Guest::COMPONENTS {
        let upstream = Upstream::start(None);
        upstream.state().next_response = Some("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nstart");
        let get = format!("get http 127.0.0.2:{}", upstream.port);
        client(guest, "allow: {net: 'connect tcp 127.0.0.2:*'}").start().expect(&format!(
            "{get} -> ok 200 start \n {get} all -> ok 200 hello \n {get} all -> ok 200 hello"
        ));
        assert_eq!(upstream.connections(), 2);
    }
}

#[test]
fn at_most_64_idle_connections_are_kept_and_the_oldest_is_closed_first() {
    let upstream = Upstream::start(None);
    let mut probe = client(Guest::Component, "allow: {net: 'connect tcp 127.0.1.0/24:*'}").start();
    let mut get = |host: u8| {
        probe.expect(&format!("get http 127.0.1.{host}:{} all -> ok 200 hello", upstream.port));
        upstream.connections()
    };
    assert!((1..=100).map(&mut get).eq(1..=100));
    upstream.wait_for_closed(36);
    assert_eq!([100, 37, 36].map(get), [100, 100, 101]);
}

#[test]
fn a_tls_failure_is_logged_with_its_cause_and_a_flood_of_them_hides_no_denial() {
    const FLOOD: usize = 300;
    let [working, demanding] =
        [false, true].map(|demands| Upstream::start(Some(tls_config(demands))));
    let (working, demanding) = (working.port, demanding.port);
    let task = client(
        Guest::Component,
        "allow: {net: ['connect tcp *.test:*', 'connect tcp 127.0.0.2:80']}",
    );
    let mut probe = task.start();
    probe.expect(&format!(
        "get https api.test:{working} all -> ok 200 hello
         get https other.test:{working} -> EPERM
         get https api.test:{demanding} -> EIO"
    ));
    for _ in 0..FLOOD {
        probe.expect("get https 127.0.0.2:80 -> EIO");
    }
    probe.expect("get http 127.0.0.3 -> EACCES");
    let outcome = probe.finish();
    outcome
        .assert_stderr_has(&format!(
            "wasmlsm: TLS with other.test:{working} failed: invalid peer certificate: certificate not valid for name \"other.test\""
        ))
        .assert_stderr_has(&format!(
            "TLS with api.test:{demanding} failed: received fatal alert: CertificateRequired"
        ))
        .assert_stderr_has("denied connecting to tcp 127.0.0.3:80");
    assert!(!outcome.stderr.contains(&format!("api.test:{working}")), "{outcome:?}");
    let lines = outcome.stderr.matches("does not speak TLS on this port").count();
    assert!((1..FLOOD).contains(&lines), "{outcome:?}");
}

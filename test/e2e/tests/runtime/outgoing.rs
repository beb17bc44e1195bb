//! Host name rules and outgoing HTTP, against test servers in a separate network namespace.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use wasmlsm_e2e::{Guest, Server, Task, TempTree, eventually, node, run, run_ok};

const NAMESPACE: &str = "/run/netns/outgoing";
/// The host names that the test's DNS server has been queried for.
static DNS_QUERIES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Serves DNS for `.test`. A host name resolves to 127.0.0.9 if it starts with `inner`, and to
/// 127.0.0.2 otherwise.
fn serve_dns(socket: &UdpSocket) {
    let mut packet = [0; 512];
    while let Ok((length, peer)) = socket.recv_from(&mut packet) {
        let end = 12 + packet[12..length].iter().position(|byte| *byte == 0).unwrap();
        let name: String = packet[13..end]
            .iter()
            .map(|byte| if *byte < 32 { '.' } else { char::from(*byte) })
            .collect();
        let (exists, wants_ipv4) = (name.ends_with(".test"), packet[end + 2] == 1);
        let mut reply = packet[..end + 5].to_vec();
        reply[2..12].copy_from_slice(&[
            0x81,
            if exists { 0x80 } else { 0x83 },
            0,
            1,
            0,
            u8::from(exists && wants_ipv4),
            0,
            0,
            0,
            0,
        ]);
        if exists && wants_ipv4 {
            reply.extend([
                0xc0,
                12,
                0,
                1,
                0,
                1,
                0,
                0,
                0,
                60,
                0,
                4,
                127,
                0,
                0,
                if name.starts_with("inner") { 9 } else { 2 },
            ]);
        }
        DNS_QUERIES.lock().unwrap().push(name);
        socket.send_to(&reply, peer).unwrap();
    }
}

fn serve_http(listener: &TcpListener) {
    for mut stream in listener.incoming().flatten() {
        std::thread::spawn(move || {
            if stream.read(&mut [0; 1024]).is_ok_and(|length| length > 0) {
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello").unwrap();
            }
        });
    }
}

fn enter_test_network() {
    let namespace = fs::File::open(NAMESPACE).unwrap();
    rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
}

/// The `hosts` and `resolv.conf` files that a client would mount, and the TLS certificates. The
/// first use also starts the servers.
pub static FILES: LazyLock<TempTree> = LazyLock::new(|| {
    node::ensure_ready();
    run_ok("ip netns add outgoing");
    run_ok("ip -n outgoing link set lo up");
    let bind_in_namespace = || {
        enter_test_network();
        (
            UdpSocket::bind("127.0.0.53:53").unwrap(),
            ["0.0.0.0:80", "0.0.0.0:81"].map(|at| TcpListener::bind(at).unwrap()),
        )
    };
    let (dns_socket, listeners) = std::thread::spawn(bind_in_namespace).join().unwrap();
    std::thread::spawn(move || serve_dns(&dns_socket));
    for listener in listeners {
        std::thread::spawn(move || serve_http(&listener));
    }

    let files = TempTree::new("");
    fs::write(files.path("resolv.conf"), "nameserver 127.0.0.53\nsearch corp.test\n").unwrap();
    fs::write(files.path("hosts"), "127.0.0.3 listed.example\n").unwrap();
    let at = files.root().display();
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -noenc";
    run_ok(&format!("{new} -subj /CN=authority -keyout {at}/ca.key -out {at}/ca.pem"));
    run_ok(&format!(
        "{new} -subj /CN=api -CA {at}/ca.pem -CAkey {at}/ca.key -keyout {at}/key.pem -out {at}/cert.pem \
         -addext subjectAltName=DNS:api.test -addext basicConstraints=CA:FALSE"
    ));
    let server = format!(
        "netns exec outgoing openssl s_server -www -accept 443 -key {at}/key.pem -cert {at}/cert.pem"
    );
    node::spawn_daemon(Command::new("ip").args(server.split(' ')), "/var/log/tls.log");
    eventually("the TLS server listens", || {
        run("ss -N outgoing -Hltn sport = 443".split(' ')).stdout.contains("443")
    });
    files
});

/// Listens on a free port, on every address of the test servers' network namespace.
pub fn listen() -> TcpListener {
    LazyLock::force(&FILES);
    let bind_in_namespace = || {
        enter_test_network();
        TcpListener::bind("0.0.0.0:0").unwrap()
    };
    std::thread::spawn(bind_in_namespace).join().unwrap()
}

/// Puts `task` into the test servers' network namespace, with [`FILES`] at `/files`.
pub fn in_test_network(task: Task) -> Task {
    let task = task.mount_read_only(FILES.path("hosts"), "/etc/hosts");
    let task = task
        .mount_read_only(FILES.path("resolv.conf"), "/etc/resolv.conf")
        .mount_read_only(FILES.root(), "/files");
    task.flags(&format!("--with-ns network:{NAMESPACE}"))
}

fn client(rules: &str) -> Task {
    client_of(Guest::Component, rules)
}

fn client_of(guest: Guest, rules: &str) -> Task {
    in_test_network(Task::new(guest)).with("net-allow", rules)
}

#[test]
fn a_host_name_rule_allows_the_lookup_and_its_addresses_on_that_port() {
    for guest in Guest::COMPONENTS {
        let mut probe = client_of(guest, "connect tcp api.test:80; connect tcp *.wild.test:80; connect tcp listed.example:80; connect tcp short:80; connect tcp absent.example.:80").start();
        probe.expect(
            "connect tcp 127.0.0.2:80 -> EACCES
         lookup API.test. -> ok 127.0.0.2
         connect tcp 127.0.0.2:80 -> ok
         connect tcp 127.0.0.2:81 -> EACCES
         connect tcp 127.0.0.4:80 -> EACCES
         lookup secret.test -> EACCES
         lookup a.b.wild.test -> ok 127.0.0.2
         lookup wild.test -> EACCES
         lookup notwild.test -> EACCES
         lookup listed.example -> ok 127.0.0.3
         lookup short -> ok 127.0.0.2
         lookup short.corp.test -> EACCES
         read /etc/resolv.conf -> denied
         read /etc/hosts -> denied
         send udp 127.0.0.53:53 -> EACCES",
        );
        probe
            .finish()
            .assert_stderr_has(
                "denied looking up secret.test; allow with net-allow=connect tcp secret.test:PORT",
            )
            .assert_stderr_has("net-allow=connect tcp api.test:81");
        let queries = DNS_QUERIES.lock().unwrap();
        assert!(
            queries.contains(&"short.corp.test".into())
                && !queries.iter().any(|name| name.contains("secret"))
        );
    }
}

#[test]
fn a_star_allows_any_lookup_an_address_allows_none_and_denies_apply_after_resolution() {
    for guest in Guest::COMPONENTS {
        client_of(guest, "connect tcp *:80")
            .with("net-deny", "connect any 127.0.0.9:*")
            .start()
            .expect(
                "get http any.test -> ok 200 hello
         get http inner.test -> EACCES
         lookup inner.test -> ok 127.0.0.9
         connect tcp 127.0.0.9:80 -> EACCES
         get http any.test:81 -> EACCES",
            );
        client_of(guest, "connect tcp 127.0.0.2:80").start().expect("get http 127.0.0.2 -> ok 200 hello \n get http api.test -> EACCES \n get http 127.0.0.3 -> EACCES");
        client_of(guest, "").start().expect("get http 127.0.0.2 -> EACCES");
    }
}

#[test]
fn a_host_name_can_be_denied_only_if_no_address_rule_bypasses_the_deny() {
    let denying = |allow| client(allow).with("net-deny", "connect any admin.corp.test:*");
    denying("connect tcp *.corp.test:80")
        .start()
        .expect("get http www.corp.test -> ok \n get http admin.corp.test -> EACCES");
    denying("connect tcp 127.0.0.0/8:80")
        .assert_refused("lets the guest reach that host by its address");
    Task::new(Guest::Native)
        .with("net-allow", "connect tcp api.test:80")
        .assert_refused("a native program resolves host names by itself");
}

#[test]
fn each_lookup_follows_the_search_domains_and_ndots_that_resolv_conf_has_at_that_moment() {
    let files = TempTree::new("resolv.conf=");
    let task = Task::new(Guest::Component).mount(files.path("resolv.conf"), "/etc/resolv.conf");
    LazyLock::force(&FILES);
    let task = task.flags(&format!("--with-ns network:{NAMESPACE}"));
    let mut probe = task.with("net-allow", "connect tcp my_db.shop:80").start();
    for (options, first_query) in
        [("search a.test", "my_db.shop"), ("search b.test\noptions ndots:2", "my_db.shop.b.test")]
    {
        fs::write(files.path("resolv.conf"), format!("nameserver 127.0.0.53\n{options}\n"))
            .unwrap();
        DNS_QUERIES.lock().unwrap().clear();
        probe.expect("get http my_db.shop -> ok 200 hello \n lookup my_db.shop -> ok 127.0.0.2");
        assert_eq!(DNS_QUERIES.lock().unwrap()[0], first_query);
    }
}

#[test]
fn the_images_hosts_file_is_ignored_for_lookups() {
    let image = TempTree::with_guests("etc/hosts=");
    fs::write(image.path("etc/hosts"), "127.0.0.9 api.test\n").unwrap();
    let task = Task::new(Guest::Component)
        .rootfs(image.root())
        .mount_read_only(FILES.path("resolv.conf"), "/etc/resolv.conf");
    let task = task
        .flags(&format!("--with-ns network:{NAMESPACE}"))
        .with("net-allow", "connect tcp api.test:80");
    task.start().expect("lookup api.test -> ok 127.0.0.2");
}

#[test]
fn https_trusts_the_nodes_roots_and_the_ca_file_and_checks_the_host_name() {
    const RULES: &str = "connect tcp api.test:443; connect tcp other.test:443";
    for guest in Guest::COMPONENTS {
        let untrusting = client_of(guest, RULES).run(&["get https api.test"]);
        untrusting.assert_stderr_has(
        "wasmlsm: TLS with api.test:443 failed: invalid peer certificate: UnknownIssuer; if you trust",
    );
        assert_eq!(untrusting.ok(), "EPERM");
        client_of(guest, RULES).with("ca-file", "/files/ca.pem").start().expect("get https api.test -> ok 200 <HTML \n get https other.test -> EPERM \n read /files/ca.pem -> denied");
    }
    client(RULES)
        .with("ca-file", "/files/ca.key")
        .assert_refused("it is not a list of certificates");
    client(RULES).with("ca-file", "/files/absent").assert_refused("the container has no such file");

    fs::create_dir_all("/etc/ssl/certs").unwrap();
    fs::copy(FILES.path("ca.pem"), "/etc/ssl/certs/ca-certificates.crt").unwrap();
    client(RULES).start().expect("get https api.test -> ok");
}

/// Reads from `stream` until the data ends with `end`. Returns false if the stream ends first.
pub fn read_until(stream: &mut impl Read, end: &str) -> bool {
    let (mut received, mut byte) = (Vec::new(), [0]);
    while !received.ends_with(end.as_bytes()) {
        if stream.read_exact(&mut byte).is_err() {
            return false;
        }
        received.push(byte[0]);
    }
    true
}

#[test]
fn the_body_of_an_outgoing_request_is_complete_only_if_the_guest_finishes_it() {
    node::ensure_ready();
    let upstream = TcpListener::bind("127.0.0.1:7201").unwrap();
    for handler in crate::server::HANDLERS {
        let data = TempTree::new("");
        let task = Task::from_entrypoint(handler).flags("--net-host").mount(data.root(), "/data");
        let task = task.with("net-allow", "bind tcp *:8080; connect tcp 127.0.0.1:7201");
        let server = Server::start(&task.with("fs-allow", "/data:ro"), 8080);
        for ending in ["finish", "abort", "exit", "drop", "return"] {
            let request =
                server.start_request(&format!("post+127.0.0.1:7201+/data/{ending}+{ending}"));
            let (mut stream, _) = upstream.accept().unwrap();
            assert!(read_until(&mut stream, "first\r\n"));
            data.add(&format!("{ending}="));
            assert_eq!(
                read_until(&mut stream, "0\r\n\r\n"),
                ending == "finish",
                "{handler} {ending}"
            );
            drop(stream);
            request.join().unwrap();
        }
        server.stop();
    }
}

#[test]
fn a_response_that_ends_early_is_an_error_to_the_guest() {
    node::ensure_ready();
    let upstream = TcpListener::bind("127.0.0.1:7202").unwrap();
    for guest in Guest::COMPONENTS {
        let task = Task::new(guest).flags("--net-host");
        let mut probe = task.with("net-allow", "connect tcp 127.0.0.1:7202").start();
        for (rest, answer) in [
            ("content-length: 5\r\n\r\nhello", "ok 200 hello"),
            ("content-length: 9\r\n\r\nhello", "EINVAL"),
            ("transfer-encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n", "ok 200 hello"),
            ("transfer-encoding: chunked\r\n\r\n5\r\nhello\r\n", "EINVAL"),
        ] {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let (mut stream, _) = upstream.accept().unwrap();
                    assert!(read_until(&mut stream, "\r\n\r\n"));
                    stream.write_all(format!("HTTP/1.1 200 OK\r\n{rest}").as_bytes()).unwrap();
                });
                assert_eq!(probe.request("get http 127.0.0.1:7202 all"), answer, "{rest}");
            });
        }
    }
}

//! The syntax of `allowed_outbound_hosts`, and the rules that it becomes.

use serde_json::json;
use wasmlsm_policy::rule::{HostName, Protocol};
use wasmlsm_policy::{Mode, Policy};
use wasmlsm_spin::AllowedHosts;

use crate::{assert_fails, load, locked};

fn hosts(entry: &str) -> AllowedHosts {
    let mut hosts = AllowedHosts::default();
    hosts.add(entry).unwrap();
    hosts
}

#[test]
fn an_entry_allows_its_destinations_and_not_their_neighbours() {
    let table = "
        https://Example.COM/     | https example.com 443    | http example.com 443
        https://example.com      | https EXAMPLE.com. 443   | https example.com 8443
        https://example.com:     | https example.com 443    | https a.example.com 443
        https://*.example.com    | https a.b.example.com 443 | https example.com 443
        https://*.example.com    | https a.example.com 443  | https badexample.com 443
        https://bücher.example   | https xn--bcher-kva.example 443 | https bucher.example 443
        http://*                 | http 10.0.0.1 80         | http a.test 81
        *://a.test:*             | redis a.test 1           | redis b.test 1
        http://a.test:4000..5000 | http a.test 4999         | http a.test 5000
        http://a.test:4000..5000 | http a.test 4000         | http a.test 3999
        *://10.1.2.3/16:80       | http 10.1.255.1 80       | http 10.2.0.1 80
        http://10.1.0.0/16       | http [::ffff:10.1.0.1] 80 | http a.test 80
        http://[::1]             | http [::1] 80            | http [::2] 80
        http://[::1]:81          | http [0::1] 81           | http [::1] 80
        *://ff00::/8:*           | http [ff00::1] 1         | http [fe00::1] 1
        http://ff00::/8          | http [ff00::1] 80        | http [ff00::1] 8
        http://127.0.0.1         | http 127.0.0.1 80        | http 0x7f.1 80
        http://*.spin.internal   | http a.spin.internal 80  | http spin.internal 80";
    for row in table.lines().skip(1) {
        let [entry, allowed, denied] = row.split('|').collect::<Vec<_>>()[..] else { panic!() };
        let allows = |destination: &str| {
            let words = Vec::from_iter(destination.split_whitespace());
            hosts(entry).allows(words[0], words[1], words[2].parse().unwrap())
        };
        assert_eq!((allows(allowed), allows(denied)), (true, false), "{row}");
    }
    assert!(!hosts("http://a.test:0..0").allows("http", "a.test", 0));
}

#[test]
fn only_self_and_a_wildcard_allow_a_request_to_the_same_application() {
    let entries = ["http://self", "*://self.alt:*", "https://*", "tcp://*:*", "http://a.test"];
    assert_eq!(entries.map(|entry| hosts(entry).allows_self()), [true, true, true, false, false]);
    assert!(!hosts("http://self").allows("http", "self", 80));
}

#[test]
fn a_socket_needs_its_own_scheme_and_a_lookup_needs_the_name() {
    let (address, name) = ("10.0.0.1:53".parse().unwrap(), HostName::new("a.test").unwrap());
    let names = std::slice::from_ref(&name);
    assert!(hosts("udp://10.0.0.0/8:53").allows_socket(Protocol::Udp, address, &[]));
    assert!(!hosts("udp://10.0.0.0/8:53").allows_socket(Protocol::Tcp, address, &[]));
    assert!(hosts("tcp://a.test:53").allows_socket(Protocol::Tcp, address, names));
    assert!(!hosts("tcp://a.test:53").allows_socket(Protocol::Tcp, address, &[]));
    assert!(!hosts("http://a.test:53").allows_socket(Protocol::Tcp, address, names));
    assert!(hosts("tcp://a.test:53").allows_lookup(&name));
    assert!(!hosts("tcp://b.test:53").allows_lookup(&name));
}

#[test]
fn a_malformed_entry_is_refused_with_its_cause() {
    for (entry, cause) in [
        ("example.com", "no scheme"),
        ("insecure:allow-all", "no scheme"),
        ("{http,https}://a.test:1", "scheme is not valid"),
        ("*://a.test", "no default port"),
        ("https://a.test/api", "has a path"),
        ("https://a.test:443/api", "has a path"),
        ("https://a.*.test", "host is not valid"),
        ("https://*.*.test", "host is not valid"),
        ("https://*.10.0.0.1", "host is not valid"),
        ("https://", "host is not valid"),
        ("https://a.test:65536", "port is not valid"),
        ("https://a.test:1-2", "port is not valid"),
    ] {
        assert_fails(AllowedHosts::default().add(entry), cause);
    }
}

/// Returns what remains of the `net-allow` rules of `task` in an application with two lists.
fn restricted(task: &str, mode: Mode) -> Policy {
    let mut app = locked();
    app["components"][0]["metadata"]["allowed_outbound_hosts"] = json!([
        "https://*.a.test",
        "http://self",
        "http://*.spin.internal",
        "postgres://db.test",
        "udp://10.0.0.0/8:50..60",
    ]);
    app["components"][1]["metadata"]["allowed_outbound_hosts"] =
        json!(["https://*.a.test", "*://b.test:*"]);
    let mut policy = Policy::from_annotations([("wasmlsm.io/net-allow", task)], None).unwrap();
    if mode == Mode::Audit {
        policy = policy.into_audit_mode();
    }
    load(&app, &[]).unwrap().restrict(&mut policy).unwrap();
    policy
}

fn rules(policy: &Policy) -> String {
    Vec::from_iter(policy.allow.net.iter().map(ToString::to_string)).join("; ")
}

#[test]
fn a_task_keeps_the_intersection_of_its_rules_and_the_union_of_the_lists() {
    const UNION: &str =
        "connect tcp *.a.test:443; connect udp 10.0.0.0/8:50-59; connect any b.test:*";
    for (task, kept) in [
        ("connect any *:*", UNION),
        ("connect tcp *:443", "connect tcp *.a.test:443; connect tcp b.test:443"),
        ("connect any x.a.test:*", "connect tcp x.a.test:443"),
        ("connect any 10.1.0.0/16:55-70", "connect udp 10.1.0.0/16:55-59"),
        ("connect any c.test:*; connect tcp db.test:5432; bind tcp *:80", "bind tcp *:80"),
    ] {
        assert_eq!(rules(&restricted(task, Mode::Enforce)), kept, "{task}");
    }
    let audited = restricted("connect tcp *:1", Mode::Audit);
    assert_eq!(rules(&audited), format!("{UNION}; bind any *:*"));
    assert_eq!(rules(audited.requested()), "connect tcp b.test:1");
    assert!(!audited.every_socket);
}

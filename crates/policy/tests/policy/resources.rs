//! The settings that size a guest and its HTTP server, and the node's bounds on them.

use std::time::Duration;

use wasmlsm_policy::node::Config;
use wasmlsm_policy::{BuiltIn, CONTAINER_NAME, Policy, Request};

use crate::{assert_refused, policy};

const BOUNDS: &str = "[limits]
http-timeout = '10s'
http-concurrency = 8
http-memory = '64MiB'
http-connections = 100
wasm-stack = '256Ki'";

fn admit(config: &str, annotations: &[(&str, &str)]) -> Result<Policy, String> {
    let keys: Vec<_> = annotations.iter().map(|(key, _)| format!("wasmlsm.io/{key}")).collect();
    let pairs = keys.iter().zip(annotations).map(|(key, (_, value))| (key.as_str(), *value));
    let request = Request::parse(pairs.chain([(CONTAINER_NAME, "web")]), None, &BuiltIn).unwrap();
    let config = Config::parse("config", config, &BuiltIn).unwrap();
    config.admit(request, None).map_err(|refusal| refusal.to_string())
}

#[test]
fn limits_are_read_as_users_write_them() {
    for (text, millis) in [
        ("500ms", 500),
        ("2m", 120_000),
        ("1.5s", 1_500),
        ("1m30s", 90_000),
        ("\u{feff}30 S\r\n", 30_000),
    ] {
        let timeout = policy(&[&format!("http-timeout={text}")]).unwrap().http.timeout;
        assert_eq!(timeout, Some(Duration::from_millis(millis)), "{text}");
    }
    for (text, bytes) in [("8Mi", 8 << 20), ("8 mib\n", 8 << 20), ("1MB", 1_000_000)] {
        assert_eq!(policy(&[&format!("wasm-stack={text}")]).unwrap().wasm_stack, Some(bytes));
    }
    for (text, address) in [
        ("0.0.0.0:80", "0.0.0.0:80"),
        ("[::1]:80\r\n", "[::1]:80"),
        ("LocalHost:80", "127.0.0.1:80"),
        ("*:80", "[::]:80"),
        (":80", "[::]:80"),
        ("80", "[::]:80"),
    ] {
        let listen = policy(&[&format!("http-listen={text}")]).unwrap().http.listen;
        assert_eq!(listen, address.parse().ok(), "{text}");
    }
    assert_eq!(policy(&["http-health= /Ready\n"]).unwrap().http.health.unwrap(), "/Ready");
}

#[test]
fn a_limit_that_makes_no_sense_is_refused_with_what_to_write() {
    for (annotation, expected) in [
        ("http-timeout=30", "not a duration; write a number and ms, s, m or h, from 1ms to 24h"),
        ("http-timeout=", "not a duration"),
        ("http-timeout=-1s", "not a duration"),
        ("http-timeout=1.2.3s", "not a duration"),
        ("http-timeout=99999999999999999h", "not a duration"),
        ("http-timeout=0s", "too small"),
        ("http-concurrency=0", "too small; write a number from 1 to 10000"),
        ("http-connections=4294967297", "too large"),
        ("http-memory=256", "too small; write a whole number and Ki, Mi or Gi, from 64Ki to 64Gi"),
        ("wasm-stack=big", "not a size"),
        ("wasm-stack=2Gi", "too large"),
        ("http-listen=example.com:80", "not an address to listen on"),
        ("http-listen=127.0.0.1", "not an address to listen on"),
        ("http-listen=*:65536", "not an address to listen on"),
        ("http-listen=*:0", "write a port from 1 to 65535"),
        ("http-health=healthz", "not the path of a URL"),
        ("http-health=/health?full", "not the path of a URL"),
        ("http-health=/a\r\nb", "not the path of a URL"),
    ] {
        assert_refused(policy(&[annotation]), expected);
    }
}

#[test]
fn a_request_up_to_the_nodes_bound_is_admitted_and_one_over_it_is_refused() {
    for (key, at_bound, over) in [
        ("http-timeout", "10s", "10001ms"),
        ("http-concurrency", "8", "9"),
        ("http-memory", "64Mi", "65Mi"),
        ("http-connections", "100", "101"),
        ("wasm-stack", "256Ki", "257Ki"),
    ] {
        assert!(admit(BOUNDS, &[(key, at_bound)]).is_ok(), "{key}");
        assert!(admit("", &[(key, over)]).is_ok(), "{key}");
        let expected = format!("`{key}={over}`: this node allows at most {at_bound}; lower it");
        assert_refused(admit(BOUNDS, &[(key, over), ("mode", "audit")]), &expected);
    }
    let health = [("http-health", "/up")];
    assert!(admit("limits.http-health = true", &health).is_ok());
    assert_refused(admit("limits.http-health = false", &health), "this node does not allow it");
}

#[test]
fn a_bound_caps_a_default_and_never_raises_it() {
    for mode in ["enforce", "audit"] {
        let Policy { http, wasm_stack, .. } = admit(BOUNDS, &[("mode", mode)]).unwrap();
        assert_eq!([60, 5].map(|s| http.timeout_or(Duration::from_secs(s)).as_secs()), [10, 5]);
        assert_eq!([128, 2].map(|default| http.concurrency_or(default)), [8, 2]);
        assert_eq!([256, 1].map(|default| http.memory_or(default << 20) >> 20), [64, 1]);
        assert_eq!([512, 50].map(|default| http.connections_or(default)), [100, 50]);
        assert_eq!(wasm_stack, Some(256 << 10));
    }
    assert_eq!(admit("limits.wasm-stack = '8Mi'", &[]).unwrap().wasm_stack, None);
}

#[test]
fn a_containers_limit_replaces_the_pods_and_keeps_the_default_policy() {
    let annotations =
        [("http-concurrency", "99"), ("http-concurrency.web", "4"), ("http-connections", "70")];
    let policy = admit(&format!("default-policy = 'container'\n{BOUNDS}"), &annotations).unwrap();
    assert_eq!((policy.http.concurrency_or(2), policy.http.connections_or(2)), (4, 70));
    assert!(policy.every_socket);
}

//! Tests of the hints that follow a denial.

use wasmlsm_audit::{DenialLogger, DescribeDecision, Event};
use wasmlsm_policy::evaluator::{Evaluator, NetCall};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::rule::{HostName, Protocol};
use wasmlsm_policy::{BuiltIn, NetOp, Request, image};

#[test]
fn a_network_denial_mentions_the_ignored_image_policy_only_if_that_would_have_allowed_it() {
    let carried = "allow: {net: ['connect tcp *.example.com:443', 'connect tcp 10.0.0.0/8:80']}";
    let carried = image::parse_policy("image", carried.as_bytes(), None).unwrap().unwrap();
    let annotations = [("wasmlsm.io/net-deny", "connect tcp 10.9.0.0/16:80")];
    let request = Request::parse(annotations, None, &BuiltIn).unwrap();
    let request = request.with_image_policy(carried, "/".as_ref());
    let policy = Config::default().admit(request, None).unwrap();
    let evaluator = Evaluator::new(&policy, Default::default(), Default::default());

    let host = |name| HostName::new(name).unwrap();
    let connect = |address: &str, names: &[HostName]| {
        let (operation, protocol) = (NetOp::Connect, Protocol::Tcp);
        let call = NetCall { operation, protocol, address: address.parse().unwrap(), names };
        evaluator.address_event(call, &evaluator.evaluate_address(call, false))
    };
    let has_hint = |denial: &Event| {
        let mut lines = Vec::new();
        DenialLogger::new(&policy).log(denial, |line| lines.push(line.to_owned()));
        assert_eq!(lines[0], denial.to_string());
        lines.iter().any(|line| line.contains("image-policy=accept"))
    };
    let lookup = |name| evaluator.lookup_event(&host(name), Some(443), false);
    let api = [host("api.example.com")];
    for (covered, other) in [
        (evaluator.socket_event(Protocol::Tcp), evaluator.socket_event(Protocol::Udp)),
        (lookup("api.example.com"), lookup("example.org")),
        (connect("10.1.0.1:80", &[]), connect("10.9.0.1:80", &[])),
        (connect("192.0.2.1:443", &api), connect("192.0.2.1:80", &api)),
    ] {
        assert!(has_hint(&covered) && !has_hint(&other), "{covered} and {other}");
    }
}

#[test]
fn the_first_suggestion_says_that_it_would_replace_the_nodes_default_policy() {
    let config = Config::parse("config", "default-policy = 'container'", &BuiltIn).unwrap();
    for (key, expected) in [("wasmlsm.io/fs-deny", 1), ("wasmlsm.io/fs-allow", 0)] {
        let request = Request::parse([(key, "/key:*")], None, &BuiltIn).unwrap();
        let (mut logger, mut count) = (DenialLogger::new(&config.admit(request, None).unwrap()), 0);
        for path in ["/proc/a", "/proc/b"] {
            logger.log(&crate::read(path), |line| {
                count += usize::from(line.contains("default policy"))
            });
        }
        assert_eq!(count, expected);
    }
}

//! Tests that a learned policy holds in the next run, and that each rule that is wider for that
//! reason is reported.

use wasmlsm_audit::learn::{self, Error, Learner, Resource};
use wasmlsm_audit::{Event, Identity, Op, Record};
use wasmlsm_policy::{Mode, Policy};

use crate::{event, read};

/// The rules that are learned from `events`, and all the warnings.
fn learn(events: &[Event]) -> (Vec<String>, String) {
    let mut learner = Learner::new(Policy::default(), false);
    events.iter().for_each(|event| learner.observe(event).unwrap());
    let learned = learner.finish(None).unwrap();
    let rules = learned.policy.difference(&Policy::default()).into_iter();
    let rules =
        rules.map(|found| found.key.replace("allow.fs", "").replace("allow.net", "") + &found.rule);
    (rules.collect(), learned.warnings().join("\n"))
}

/// The events of lines that a task in audit mode printed. Each starts after `would deny`.
fn messages(lines: &str) -> Vec<Event> {
    let parse = |line: &str| Event::from_message(&format!("wasmlsm: would deny {}", line.trim()));
    lines.lines().map(|line| parse(line).expect(line)).collect()
}

fn write(path: &str) -> Event {
    event(Op::Write, path, &format!("{path}:W"))
}

#[test]
fn a_policy_that_grants_only_what_was_used_has_no_warning() {
    assert_eq!(
        learn(&[read("/a"), write("/b")]),
        (vec!["/a:R".into(), "/b:W".into()], String::new())
    );
}

#[test]
fn a_file_created_in_the_root_is_named_in_a_warning_with_the_remedy() {
    let (rules, warnings) = learn(&[event(Op::Create, "/tmp1234", "/:MReg,W"), read("/etc/a")]);
    assert_eq!(rules, ["/:MReg,W", "/etc/a:R"]);
    for part in ["`/:MReg,W` covers every file", "the task created /tmp1234", "TMPDIR"] {
        assert!(warnings.contains(part), "{warnings}");
    }
}

#[test]
fn each_rule_that_is_wider_than_what_was_used_is_reported() {
    let rename = Event {
        to: Some("/v/b/x".into()),
        ..event(Op::Rename, "/v/a/x", "/v/a:D,Refer;/v/b:MReg,Refer")
    };
    for (events, expected_rule, report) in [
        (
            vec![event(Op::Create, "/out/x", "/out:MReg,W")],
            "/out:MReg,W",
            "for /out/x: a rule cannot name",
        ),
        (vec![event(Op::Remove, "/in/x", "/in:D")], "/in:D", "for /in/x: the right to remove"),
        (
            vec![read("/in/2026-12-28.csv"), read("/in/2026-12-29.csv")],
            "?/in/????-??-??.csv:R",
            "and 1 more",
        ),
        (vec![write("/log/app-20261229.log")], "/log:MReg,W", "a later run will create another"),
        (vec![write("/log/2026/12/29/app.log")], "/log:MReg,MDir,W", "for /log/2026:"),
        (vec![write("/app-20261229.log")], "?/app-????????.log:W", "will change"),
        (vec![read("/proc/4242/status")], "/proc:R", "for /proc/4242/status"),
        (
            vec![event(Op::Read, "/config/..2026_12_29/key", "/config:R")],
            "/config:R",
            "at each update",
        ),
        (vec![rename], "/v:Refer", "a file may move only"),
    ] {
        let (rules, warnings) = learn(&events);
        assert_eq!(rules[0], expected_rule);
        let is_report = |line: &str| line.starts_with(expected_rule) && line.contains(report);
        assert!(warnings.lines().any(is_report), "{warnings}");
    }
    assert_eq!(
        learn(&[read("/proc/1/status")]),
        (vec!["/proc/self/status:R".into()], String::new())
    );
}

#[test]
fn an_unused_secret_beneath_a_learned_rule_is_denied_and_a_used_one_is_not() {
    let secrets = ["/var/run/secrets/token", "/run/db", "/elsewhere"].map(String::from).into();
    let start = Event { secrets, ..Event::of(Op::Start) };
    let (rules, warnings) =
        learn(&[start, event(Op::Create, "/run/pid", "/run:R,MReg,W"), read("/run/db/password")]);
    assert_eq!(rules, ["/run:R,MReg,W", "deny.fs?/var/run/secrets/token:*"]);
    assert!(warnings.contains("covers the secret /var/run/secrets/token"), "{warnings}");
}

#[test]
fn writing_bytecode_and_running_a_written_program_get_warnings() {
    let cache = event(Op::Create, "/app/__pycache__", "/app:MDir");
    assert!(learn(&[cache]).1.contains("PYTHONDONTWRITEBYTECODE"));
    let run = event(Op::Execute, "/tmp/x", "/tmp/x:R,X");
    let warnings = learn(&[event(Op::Create, "/tmp/x", "/tmp:MReg,W"), run]).1;
    assert!(warnings.contains("/tmp is both writable and executable"), "{warnings}");
}

#[test]
fn the_rule_that_allows_listing_interfaces_survives_a_rule_for_its_parent() {
    let list = |path: &str| event(Op::List, path, &format!("{path}:RDir"));
    let events = ["/sys/class", "/sys/class/net", "/sys/class/block"].map(list);
    assert_eq!(learn(&events).0, ["/sys/class:RDir", "/sys/class/net:RDir"]);
}

#[test]
fn a_lookup_without_a_connection_gets_its_port_or_every_port_and_never_port_0() {
    let (rules, warnings) = learn(&messages(
        "opening a tcp socket; allow with net-allow=connect tcp ADDRESS:PORT, or bind tcp ADDRESS:PORT
         looking up down.test; allow with net-allow=connect tcp down.test:443
         looking up gone.test; allow with net-allow=connect tcp gone.test:PORT
         looking up up.test; allow with net-allow=connect tcp up.test:PORT
         connecting to tcp 10.0.0.1:80; allow with net-allow=connect tcp up.test:80",
    ));
    assert_eq!(
        rules,
        ["connect tcp down.test:443", "connect tcp up.test:80", "connect tcp gone.test:*"]
    );
    assert!(warnings.starts_with("connect tcp gone.test:* stands for a lookup"), "{warnings}");
}

#[test]
fn a_port_that_the_kernel_chose_is_not_written_into_a_rule() {
    let (rules, warnings) = learn(&messages(
        "binding udp 0.0.0.0:53; allow with net-allow=bind udp 0.0.0.0:53
         connecting to udp 10.0.0.9:51000; allow with net-allow=connect udp 10.0.0.9:51000
         binding tcp 127.0.0.1:0; allow with net-allow=bind tcp 127.0.0.1:0
         listening on tcp 127.0.0.1:41000; allow with net-allow=bind tcp 127.0.0.1:41000
         connecting to tcp 127.0.0.1:41000; allow with net-allow=connect tcp 127.0.0.1:41000
         connecting to tcp 10.0.0.9:50051; allow with net-allow=connect tcp 10.0.0.9:50051",
    ));
    let expected = [
        "connect tcp 10.0.0.9:50051",
        "connect tcp 127.0.0.1:32768-65535",
        "connect udp 10.0.0.9:32768-65535",
        "bind tcp 127.0.0.1:0",
        "bind udp 0.0.0.0:53",
    ];
    assert_eq!((rules, warnings.lines().count()), (expected.map(String::from).into(), 2));
}

#[test]
fn the_records_of_several_nodes_give_one_sandbox_policy() {
    let record = |pod: &str, event| {
        Record::new(Identity { pod: Some(pod.into()), ..Identity::default() }, event)
    };
    let start = |mode| Event { mode: Some(mode), ..Event::of(Op::Start) };
    let records = [
        record("a", read("/srv/a")),
        record("b", read("/srv/b")),
        record("b", start(Mode::Enforce)),
        record("a", start(Mode::Audit)),
    ];
    let resource = Resource { name: "web", namespace: Some("shop") };
    let learned = learn::sandbox_policy(records.clone(), &resource).unwrap();
    let expected = r#"apiVersion: wasmlsm.io/v1alpha1
kind: SandboxPolicy
metadata:
  name: "web"
  namespace: "shop"
spec:
  allow:
    fs:
      - "/srv/a:R"
      - "/srv/b:R"
"#;
    assert_eq!(learned.yaml, expected);
    assert!(
        matches!(&learned.warnings[..], [warning] if warning.starts_with("b did not run in audit"))
    );
    for name in ["Web", "none", "a\nb", "-a", ""] {
        let refused = learn::sandbox_policy(records.clone(), &Resource { name, ..resource });
        assert!(matches!(refused, Err(Error::InvalidName(_))), "{name}");
    }
}

#[test]
fn an_address_that_follows_a_dns_query_gets_a_warning_that_it_may_change() {
    let events = messages(
        "connecting to udp 10.0.0.10:53; allow with net-allow=connect udp 10.0.0.10:53
         connecting to tcp 192.0.2.7:443; allow with net-allow=connect tcp 192.0.2.7:443",
    );
    assert!(learn(&events).1.contains("today's addresses, such as 192.0.2.7:443"));
    assert_eq!(learn(&events[1..]).1, "");
}

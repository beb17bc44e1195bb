//! What the programs report, and what `doctor` and `explain` say about them.

use std::net::TcpListener;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, node, records, run};

use crate::task_with_rules;

#[test]
fn a_denial_is_printed_and_counted_with_the_rule_that_allows_it_next_time() {
    let _listener = TcpListener::bind("0.0.0.0:7140").unwrap();
    let (allowed, denied) = ("connect tcp 127.0.0.2:7140", "connect tcp 127.0.0.3:7140");
    let task = task_with_rules(Guest::Native, allowed);
    let outcome = task.run(&[allowed, denied, denied, "connect tcp [::ffff:127.0.0.3]:7140"]);
    assert_eq!(outcome.ok(), "ok\nEACCES\nEACCES\nEACCES");
    outcome.assert_stderr_has(&format!(
        "wasmlsm: denied connecting to tcp 127.0.0.3:7140; allow with net-allow={denied}"
    ));
    let fields = json!({ "op": "connect", "layer": "bpf", "allow": format!("net-allow={denied}") });
    assert_eq!(records::count(&task.id, fields), 3);
    assert_eq!(records::count(&task.id, json!({ "verdict": "allowed" })), 0);
    let next = task_with_rules(Guest::Native, &format!("{allowed}; {denied}"));
    assert_eq!(next.run(&[denied]).ok(), "ok");
}

#[test]
fn audit_mode_records_each_connect_bind_and_send_that_the_rules_would_deny() {
    let _listener = TcpListener::bind("0.0.0.0:7150").unwrap();
    let task = task_with_rules(Guest::Native, "connect tcp 127.0.0.2:7150").with("mode", "audit");
    let mut probe = task.start();
    probe.expect(
        "connect tcp 127.0.0.2:7150 -> ok
         connect tcp 127.0.0.3:7150 -> ok
         send udp [::1]:7151 -> ok
         bind tcp 127.0.0.1:7152 -> ok",
    );
    probe.finish().assert_stderr_has("would deny connecting to tcp 127.0.0.3:7150");
    for (op, address, verdict) in [
        ("connect", "127.0.0.2:7150", "allowed"),
        ("connect", "127.0.0.3:7150", "would-deny"),
        ("connect", "[::1]:7151", "would-deny"),
        ("bind", "127.0.0.1:7152", "would-deny"),
    ] {
        let fields = json!({ "op": op, "address": address, "verdict": verdict });
        assert_eq!(records::count(&task.id, fields), 1, "{op} {address}");
    }
}

#[test]
fn doctor_and_explain_name_the_layer_and_load_nothing() {
    node::ensure_ready();
    run(["wasmlsm", "bpf", "unload"]).ok();
    let json = |args: &[&str]| serde_json::from_str::<Value>(run(args).ok()).unwrap();
    let doctor = json(&["wasmlsm", "doctor", "--json"]);
    assert_eq!((&doctor["bpf_lsm"], &doctor["cgroup_bpf"]), (&false.into(), &true.into()));
    let native = |kind: &str| {
        let mut kinds = doctor["rules"].as_array().unwrap().iter();
        kinds.find(|rule| rule["kind"] == kind).unwrap()["native"].clone()
    };
    assert_eq!(native("denied devices"), json!(["cgroup BPF"]));
    assert_eq!(native("IPC"), Value::Null);
    assert!(run(["wasmlsm", "doctor"]).ok().contains("cgroup BPF"));

    let rules = ["-a", "net-allow=connect tcp 10.0.0.1:80", "-a", "dev-deny=random"];
    let explained = json(&[&["wasmlsm", "explain", "--native", "--json"], &rules[..]].concat());
    assert_eq!(explained["rules"][0]["layers"], native("addresses"));
    assert_eq!(native("addresses").as_array().unwrap().last().unwrap(), "cgroup BPF");
    assert_eq!(explained["rules"][1]["layers"], json!(["cgroup BPF"]));
    assert!(node::bpf_status().is_empty());
}

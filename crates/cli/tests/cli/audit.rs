//! `wasmlsm audit`, with a log in the user's state directory.

use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::{temp_dir_with, wasmlsm};

#[test]
fn since_takes_a_period_or_a_time_with_its_offset() {
    let ago = |seconds| {
        humantime::format_rfc3339_micros(SystemTime::now() - Duration::from_secs(seconds))
    };
    let records = [
        ("/old", "2020-01-01T09:00:00.000000Z".into()),
        ("/hour", ago(3600).to_string()),
        ("/new", ago(0).to_string()),
    ];
    let lines = records.map(|(path, time): (_, String)| {
        let task = r#""namespace":"default","container":"app","task":"app""#;
        format!(r#"{{"version":1,"time":"{time}",{task},"op":"read","path":{},"verdict":"denied","count":1}}"#, json!(path)) + "\n"
    });
    let files =
        temp_dir_with(&[("wasmlsm/logs/v1/00000000000000000001-app/0.jsonl", &lines.concat())]);
    let audit = |since: &str| wasmlsm(files.path(), &["audit", "app", "--since", since]);
    let paths = |since| {
        let output = audit(since);
        Vec::from_iter(output.ok().lines().map(|line| line.rsplit(' ').next().unwrap())).join(" ")
    };
    assert_eq!(
        ["30m", "1800", "2h", "100000y"].map(paths),
        ["/new", "/new", "/hour /new", "/old /hour /new"]
    );
    assert_eq!(paths("2020-01-01T09:00:00Z"), "/old /hour /new");
    assert_eq!(paths("2020-01-01 10:00:00+01:00"), "/old /hour /new");
    assert_eq!(paths("2020-01-01T09:00:01Z"), "/hour /new");
    for ambiguous in ["2020-01-01T09:00:00", "yesterday", ""] {
        let refusal = audit(ambiguous);
        assert!(refusal.status == 2 && refusal.stderr.contains("with its offset"), "{refusal:?}");
    }
}

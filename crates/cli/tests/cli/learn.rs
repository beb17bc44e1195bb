//! `wasmlsm learn`, with text logs and the node's audit logs as input.

use crate::{temp_dir_with, wasmlsm};

const FIRST_LOG: &str =
    "wasmlsm: audit mode: what the file and network rules would deny is allowed, and recorded
hello
wasmlsm: would deny reading /srv/a; allow with fs-allow=/srv/a:R
wasmlsm: would deny reading /srv/b; allow with fs-allow=/srv/b:R
";
const SECOND_LOG: &str = "wasmlsm: would deny connecting to tcp 10.0.0.1:80; allow with net-allow=connect tcp 10.0.0.1:80
wasmlsm: 12 more denials came too fast to be shown
";

#[test]
fn rules_from_several_logs_are_merged_and_printed_in_each_format() {
    let files = temp_dir_with(&[
        ("first.log", FIRST_LOG),
        ("second.log", SECOND_LOG),
        ("base.yaml", "# Ours.\nallow: {fs: '/etc:ro'}"),
    ]);
    let learn = |arguments: &str| {
        wasmlsm(files.path(), &Vec::from_iter(["learn"].into_iter().chain(arguments.split(' '))))
    };
    let both = learn("first.log second.log --format annotations");
    let flags = "--annotation 'wasmlsm.io/fs-allow=/srv/a:R;/srv/b:R' --annotation 'wasmlsm.io/net-allow=connect tcp 10.0.0.1:80'\n";
    assert_eq!(both.ok(), flags);
    assert!(both.stderr.contains("12 events were dropped"));

    let folded = learn("first.log --merge base.yaml --max-rules 2");
    assert!(
        ["# Ours.", "/etc:ro", "/srv:R"].iter().all(|part| folded.ok().contains(part)),
        "{folded:?}"
    );
    assert!(folded.stderr.contains("widened: /srv:R stands for 2 rules"));

    let dmng: serde_json::Value =
        serde_json::from_str(learn("first.log --format dmng").ok()).unwrap();
    assert_eq!(dmng["policies"][0]["read"], serde_json::json!(["/srv/a", "/srv/b"]));
    learn("second.log --format dmng").fails("cannot express");
    learn("base.yaml").fails("has no readable wasmlsm line");
    learn("absent").fails("there is no record of `absent`");
}

#[test]
fn a_truncated_or_garbled_log_line_causes_a_warning() {
    let intact = "wasmlsm: would deny reading /srv/c; allow with fs-allow=/srv/c:R";
    let (joined, copied) = (format!("{intact}hello"), intact.replace(' ', "\u{a0}"));
    for damaged in [&intact[..30], &intact[..52], &intact[..60], &joined, &copied] {
        let files = temp_dir_with(&[("a.log", &format!("{FIRST_LOG}{damaged}\n"))]);
        let learned = wasmlsm(files.path(), &["learn", "a.log"]);
        assert!(
            learned.ok().contains("/srv/b:R") && learned.stderr.contains("damaged"),
            "{learned:?}"
        );
    }
}

#[test]
fn merge_adds_an_allow_rule_for_an_access_made_after_its_startup_rule_ended() {
    let log = "wasmlsm: would deny reading /early; allow with fs-allow=/early:R
wasmlsm: would deny reading /key; `startup.fs=/key:R` has ended, allow with fs-allow=/key:R
wasmlsm: would deny connecting to tcp 10.0.0.1:1; `startup.net=connect tcp *:1` has ended, allow with net-allow=connect tcp 10.0.0.1:1";
    let base = "startup: {fs: ['/early:R', '/key:R'], net: 'connect tcp *:1'}";
    let files = temp_dir_with(&[("a.log", log), ("base.yaml", base)]);
    let learned = wasmlsm(files.path(), &["learn", "a.log", "--merge", "base.yaml", "--json"]);
    let learned: serde_json::Value = serde_json::from_str(learned.ok()).unwrap();
    let added = serde_json::json!({ "fs": ["/key:R"], "net": ["connect tcp 10.0.0.1:1"] });
    assert_eq!(learned["policy"]["allow"], added);
}

#[test]
fn a_full_disk_on_stdout_is_reported_as_an_error() {
    let files = temp_dir_with(&[("a.log", FIRST_LOG)]);
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_wasmlsm"));
    command.args(["learn", "a.log"]).current_dir(&files);
    crate::run(command.stdout(std::fs::File::create("/dev/full").unwrap())).fails("No space left");
}

#[test]
fn a_damaged_audit_log_is_named_in_a_warning() {
    let run = "logs/v1/00000000000000000001-task";
    let files =
        temp_dir_with(&[(&format!("{run}/0.jsonl"), "{\n"), (&format!("{run}/totals.json"), "{")]);
    let config = format!("[logs]\ndir = '{}/logs'", files.path().display());
    std::fs::write(files.path().join("config.toml"), config).unwrap();
    for command in [&["learn", "task"][..], &["metrics"]] {
        let result = wasmlsm(files.path(), &[command, &["--config", "config.toml"]].concat());
        assert!(result.stderr.contains(&format!("{run} is left out")), "{result:?}");
    }
}

#[test]
fn the_kubernetes_formats_are_yaml_that_keeps_every_rule() {
    let log = format!(
        "{FIRST_LOG}wasmlsm: would deny reading \"/a: #\\n\"; allow with fs-allow=\"/a: #\\n\":R\n"
    );
    let files = temp_dir_with(&[("a.log", &log), ("base.yaml", "name: web")]);
    let learn = |flags: &str| {
        wasmlsm(
            files.path(),
            &Vec::from_iter(["learn", "a.log"].into_iter().chain(flags.split(' '))),
        )
    };
    let parse = |flags| serde_saphyr::from_str::<serde_json::Value>(learn(flags).ok()).unwrap();
    let rules = [r#""/a: #\n":R"#, "/srv/a:R", "/srv/b:R"];
    let resource = parse("--format sandbox-policy --name web");
    assert_eq!([&resource["kind"], &resource["metadata"]["name"]], ["SandboxPolicy", "web"]);
    assert_eq!(resource["spec"], serde_json::json!({ "allow": { "fs": rules } }));
    let annotation = |flags, key: &str| parse(flags)["metadata"]["annotations"][key].take();
    assert_eq!(annotation("--format pod", "wasmlsm.io/fs-allow"), rules.join("\n"));
    let inline = annotation("--format pod --merge base.yaml", "wasmlsm.io/policy-inline");
    let inline = format!("policy-inline={}", inline.as_str().unwrap());
    assert_eq!(
        wasmlsm(files.path(), &["check", "-a", &inline]).ok(),
        "ok: 3 allow and 0 deny rules\n"
    );
    learn("--format sandbox-policy --name Web").fails("lower-case letters");
    learn("--name web").fails("add `--format sandbox-policy`");
}

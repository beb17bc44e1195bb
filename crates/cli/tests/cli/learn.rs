use crate::{folder, wasmlsm};

const FIRST: &str =
    "wasmlsm: audit mode: what the file and network rules would deny is allowed, and recorded
hello
wasmlsm: would deny reading /srv/a; allow with fs-allow=/srv/a:R
wasmlsm: would deny reading /srv/b; allow with fs-allow=/srv/b:R
";
const SECOND: &str = "wasmlsm: would deny connecting to tcp 10.0.0.1:80; allow with net-allow=connect tcp 10.0.0.1:80
wasmlsm: 12 more denials came too fast to be shown
";

#[test]
fn runs_are_merged_and_each_format_has_their_rules() {
    let files = folder(&[
        ("first.log", FIRST),
        ("second.log", SECOND),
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
    learn("second.log --format dmng").fails("cannot hold");
    learn("base.yaml").fails("has no line of wasmlsm's");
    learn("absent").fails("there is no record of `absent`");
}

#[test]
fn a_line_that_is_cut_short_or_run_into_another_is_told_of() {
    let whole = "wasmlsm: would deny reading /srv/c; allow with fs-allow=/srv/c:R";
    let (joined, copied) = (format!("{whole}hello"), whole.replace(' ', "\u{a0}"));
    for damaged in [&whole[..30], &whole[..52], &whole[..60], &joined, &copied] {
        let files = folder(&[("a.log", &format!("{FIRST}{damaged}\n"))]);
        let learned = wasmlsm(files.path(), &["learn", "a.log"]);
        assert!(
            learned.ok().contains("/srv/b:R") && learned.stderr.contains("damaged"),
            "{learned:?}"
        );
    }
}

#[test]
fn a_merge_adds_what_was_needed_after_its_startup_rule_had_ended() {
    let log = "wasmlsm: would deny reading /early; allow with fs-allow=/early:R
wasmlsm: would deny reading /key; `startup.fs=/key:R` has ended, allow with fs-allow=/key:R
wasmlsm: would deny connecting to tcp 10.0.0.1:1; `startup.net=connect tcp *:1` has ended, allow with net-allow=connect tcp 10.0.0.1:1";
    let base = "startup: {fs: ['/early:R', '/key:R'], net: 'connect tcp *:1'}";
    let files = folder(&[("a.log", log), ("base.yaml", base)]);
    let learned = wasmlsm(files.path(), &["learn", "a.log", "--merge", "base.yaml", "--json"]);
    let learned: serde_json::Value = serde_json::from_str(learned.ok()).unwrap();
    let added = serde_json::json!({ "fs": ["/key:R"], "net": ["connect tcp 10.0.0.1:1"] });
    assert_eq!(learned["policy"]["allow"], added);
}

#[test]
fn a_full_disk_is_an_error_like_any_other() {
    let files = folder(&[("a.log", FIRST)]);
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_wasmlsm"));
    command.args(["learn", "a.log"]).current_dir(&files);
    crate::run(command.stdout(std::fs::File::create("/dev/full").unwrap())).fails("No space left");
}

#[test]
fn a_damaged_log_is_named_and_is_not_taken_for_none() {
    let run = "logs/v1/00000000000000000001-task";
    let files = folder(&[(&format!("{run}/0.jsonl"), "{\n"), (&format!("{run}/totals.json"), "{")]);
    let config = format!("[logs]\ndir = '{}/logs'", files.path().display());
    std::fs::write(files.path().join("config.toml"), config).unwrap();
    for command in [&["learn", "task"][..], &["metrics"]] {
        let said = wasmlsm(files.path(), &[command, &["--config", "config.toml"]].concat());
        assert!(said.stderr.contains(&format!("{run} is left out")), "{said:?}");
    }
}

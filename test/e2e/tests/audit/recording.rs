//! The content of audit records, and the commands that show them.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Task, TempTree, command, node, records, run, run_ok};

use crate::{recordable_guests, task_with_data};

#[test]
fn a_denial_is_recorded_with_its_rules_and_its_count_and_outlives_the_task() {
    for &guest in recordable_guests() {
        let data = TempTree::new("a=1 b=2 watched=3");
        let policy =
            "{allow: {fs: ['/data/a:R', '/data/watched:R']}, audit: {fs: '/data/watched:R'}}";
        let task = task_with_data(&data, guest).with("policy-inline", policy);
        let task = task
            .annotation("io.kubernetes.cri.sandbox-namespace", "shop")
            .annotation("io.kubernetes.cri.sandbox-name", "web-1");
        let task = task
            .annotation("io.kubernetes.cri.container-name", &format!("{guest:?}").to_lowercase());
        let outcome = task.run(&[
            "read /data/a",
            "read /data/b",
            "read /data/b",
            "read /data/b",
            "read /data/watched",
        ]);
        assert_eq!(outcome.ok(), "ok 1\nEACCES\nEACCES\nEACCES\nok 3");

        let layer = if guest == Guest::Native { "landlock" } else { "gate" };
        let denial = json!({ "op": "read", "path": "/data/b", "verdict": "denied", "layer": layer, "allow": "fs-allow=/data/b:R" });
        let record = records::find(&task.id, denial.clone());
        assert!(
            records::has_fields(
                &record,
                &json!({ "version": 1, "namespace": "shop", "pod": "web-1" })
            ),
            "{record}"
        );
        assert!(record["time"].as_str().unwrap().ends_with('Z'));
        assert_eq!(records::count(&task.id, denial), 3);
        records::find(
            &task.id,
            json!({ "path": "/data/watched", "verdict": "allowed", "rule": "fs-allow=/data/watched:R" }),
        );
        assert_eq!(records::count(&task.id, json!({ "path": "/data/a" })), 0);

        let container = record["container"].as_str().unwrap();
        assert!(
            run_ok(&format!("wasmlsm audit -n shop web-1/{container}"))
                .contains("denied reading /data/b")
        );
        let series = format!(
            r#"wasmlsm_denials_total{{namespace="shop",pod="web-1",container="{container}",op="read",verdict="denied",layer="{layer}"}} 3"#
        );
        assert!(
            run_ok("wasmlsm metrics").lines().any(|line| line == series),
            "{}",
            run_ok("wasmlsm metrics")
        );
    }
}

#[test]
fn audit_mode_allows_and_records_but_still_enforces_the_ceiling() {
    let ceiling = "{allow: {fs: ['/data/in:ro', '/data/out:rw']}, deny: {fs: '/data/in/key:*'}}";
    let _node =
        node::configure(&[("config.toml", "ceiling = 'top'"), ("policies/top.yaml", ceiling)]);
    for &guest in recordable_guests() {
        let data = TempTree::new("in/a=1 in/b=2 in/key=s out/ other=3");
        let task = task_with_data(&data, guest)
            .with("mode", "audit")
            .with("fs-allow", "/data/in/a:R")
            .with("fs-deny", "/data/in/b:*");
        let mut probe = task.start();
        probe.expect(
            "read /data/in/a -> ok 1
             read /data/in/b -> ok 2
             create /data/out/new x -> ok
             write /data/in/a x -> denied
             read /data/in/key -> denied
             read /data/other -> denied",
        );
        probe.finish().assert_stderr_has("would deny creating /data/out/new");
        records::find(&task.id, json!({ "path": "/data/in/a", "verdict": "allowed" }));
        records::find(
            &task.id,
            json!({ "path": "/data/in/b", "verdict": "would-deny", "rule": "fs-deny=/data/in/b:*" }),
        );
        records::find(
            &task.id,
            json!({ "path": "/data/other", "verdict": "denied", "allow": null }),
        );
    }
}

#[test]
fn a_node_can_forbid_audit_mode() {
    let _node = node::configure(&[("config.toml", "audit-mode = false")]);
    Task::new(Guest::Module).with("mode", "audit").assert_refused("this node does not allow it");
    Task::new(Guest::Module).with("mode", "enforce").run(&["say hi"]).ok();
}

#[test]
fn a_trace_records_what_is_allowed_for_a_while_and_loosens_nothing() {
    for &guest in recordable_guests() {
        let data = TempTree::new("a=1 b=2 c=3");
        let mut probe =
            task_with_data(&data, guest).with("fs-allow", "/data/a:R; /data/c:R").start();
        let mut trace = command(["wasmlsm", "trace", "--for", "1h", "--json", &probe.id]);
        let mut trace = trace.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let first_line =
            BufReader::new(trace.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(first_line.starts_with("Tracing"), "{first_line}");
        probe.expect("read /data/a -> ok \n read /data/b -> denied");
        let lines = BufReader::new(trace.stdout.take().unwrap()).lines().take(2);
        let traced = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let traced: Vec<_> =
            traced.map(|record| json!([record["path"], record["verdict"]])).collect();
        assert_eq!(traced, [json!(["/data/a", "allowed"]), json!(["/data/b", "denied"])]);
        run_ok(&format!("kill {}", trace.id()));
        trace.wait().unwrap();

        // Once this second trace has ended, the shim must have noticed the end of the first.
        run_ok(&format!("wasmlsm trace --for 10ms {}", probe.id));
        let id = probe.expect("read /data/c -> ok").id.clone();
        probe.finish().ok();
        assert_eq!(records::count(&id, json!({ "path": "/data/c" })), 0);
        run(["wasmlsm", "trace", &id]).assert_fails_with("is running under wasmlsm");
    }
}

#[test]
fn following_shows_records_as_they_come_and_ends_with_the_task() {
    let mut probe = Task::new(Guest::Module).start();
    let mut follower = command(["wasmlsm", "audit", "--follow", &probe.id])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = BufReader::new(follower.stdout.take().unwrap());
    probe.expect("list / -> denied");
    assert!(output.by_ref().lines().nth(1).unwrap().unwrap().contains("denied listing /"));
    probe.expect("read /probe -> denied");
    probe.finish().ok();
    assert!(std::io::read_to_string(output).unwrap().contains("denied reading /probe"));
    assert!(follower.wait().unwrap().success());
}

mod slow {
    use super::*;

    #[test]
    fn the_summary_has_a_tree_of_files_and_the_network_addresses() {
        let data = TempTree::new("in/a=1 in/b=2 out/");
        let task = task_with_data(&data, Guest::Component)
            .with("mode", "audit")
            .with("fs-allow", "/data/in/a:R");
        task.run(&[
            "read /data/in/a",
            "read /data/in/b",
            "mkdir /data/out/d",
            "connect tcp 127.0.0.1:9",
        ])
        .ok();
        let summary = "Files\n  /data\n    in\n      a  R\n      b  R (would be denied)\n    out  MDir (would be denied)\n\
            Network\n  connecting to tcp 127.0.0.1:9 (would be denied)";
        assert_eq!(run_ok(&format!("wasmlsm audit --summary {}", task.id)), summary);
        let json: Value =
            serde_json::from_str(&run_ok(&format!("wasmlsm audit --summary --json {}", task.id)))
                .unwrap();
        assert_eq!(
            json["files"][0],
            json!({ "path": "/data/in/a", "verdict": "allowed", "rights": "R" })
        );
    }

    #[test]
    fn a_flood_is_fully_denied_and_counted_while_the_logs_rotate() {
        let logs = TempTree::new("");
        let _node = node::configure(&[(
            "config.toml",
            &format!("[logs]\ndir = '{}'\nmax-size = '8MiB'", logs.root().display()),
        )]);
        let data = TempTree::new("a=1");
        let task = task_with_data(&data, Guest::Module).with("fs-allow", "/data/a:R");
        let outcome =
            task.run(&["creates /data/new 30000", "creates /data/same 30000 same", "read /data/a"]);
        assert_eq!(outcome.ok(), "ok 0\nok 0\nok 1");

        let metrics = run_ok("wasmlsm metrics");
        let counts = metrics
            .lines()
            .filter(|line| line.contains(&task.id))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
        assert_eq!(counts.sum::<u64>(), 60_000, "{metrics}");
        let files = run_ok(&format!("find {} -name *.jsonl -printf %s\\n", logs.root().display()));
        assert!(
            files.lines().count() == 4
                && files.lines().all(|size| size.parse::<u64>().unwrap() < 256 << 10),
            "{files}"
        );
        run(["wasmlsm", "audit", &task.id]).assert_stderr_has("have been rotated out");
    }
}

#[test]
fn no_rule_lets_a_task_change_the_logs() {
    Task::new(Guest::Module).run(&["list /"]).ok();
    let task = || Task::new(Guest::Native).mount("/var/log", "/logs");
    task().with("fs-allow", "/logs:rw").start().expect(
        "mkdir /logs/beside -> ok
         mkdir /logs/wasmlsm/v1/forged -> denied
         rename /logs/wasmlsm /logs/moved -> EBUSY|denied",
    );
}

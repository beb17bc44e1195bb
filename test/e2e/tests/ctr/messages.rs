//! The messages that go to a task's stderr and to the node's log.

use wasmlsm_e2e::{Guest, Task, TempTree, eventually, node};

use crate::task_with_data;

#[test]
fn each_distinct_denial_is_logged_once_with_a_rule_that_allows_it() {
    for guest in Guest::WASM {
        let data = TempTree::new("a=1 b=2 out/");
        let work = [
            "read /data/a",
            "read /data/b",
            "read /data/b",
            "create /data/out/new x",
            "list /data",
        ];
        let denied = task_with_data(&data, guest, "/data/a:R").run(&work);
        let rules: Vec<_> = denied
            .stderr
            .lines()
            .map(|line| line.split_once("; allow with fs-allow=").expect(line).1)
            .collect();
        assert_eq!(rules.len(), 3, "{denied:?}");
        denied
            .assert_stderr_has("wasmlsm: denied reading /data/b; allow with fs-allow=/data/b:R\n");

        let allowed =
            task_with_data(&data, guest, &format!("/data/a:R;{}", rules.join(";"))).run(&work);
        assert_eq!((allowed.ok(), &*allowed.stderr), ("ok 1\nok 2\nok 2\nok\nok 3", ""));
    }
}

#[test]
fn only_a_pods_task_with_no_annotation_gets_a_hint_about_pod_annotations() {
    let has_hint = |task: Task| {
        task.run(&["list /"]).assert_stderr_has("denied").stderr.contains("`pod_annotations`")
    };
    let in_pod = || Task::new(Guest::Module).annotation("io.kubernetes.cri.container-name", "app");
    assert!(has_hint(in_pod()));
    assert!(!has_hint(in_pod().with("policy", "none")));
    assert!(!has_hint(Task::new(Guest::Module)));
}

#[test]
fn with_log_node_a_denial_goes_to_the_node_alone() {
    let task = Task::new(Guest::Module).with("log", "node");
    let mut probe = task.start();
    probe.expect("list / -> EACCES");
    let line = format!("task {}: wasmlsm: denied listing /", task.id);
    eventually("the node's log has the denial", || {
        std::fs::read_to_string(node::LOG).unwrap().contains(&line)
    });
    assert_eq!(probe.finish().stderr, "");
}

#[test]
fn a_flood_of_denials_is_rate_limited_and_counted() {
    let data = TempTree::new(&(0..1000).map(|number| format!("{number}=x ")).collect::<String>());
    let reads: Vec<_> = (0..1000).map(|number| format!("read /data/{number}")).collect();
    let work: Vec<_> = reads.iter().map(String::as_str).collect();
    let outcome = Task::new(Guest::Module).mount(data.root(), "/data").run(&work);
    assert!(
        outcome.assert_stderr_has("more denials came too fast to be shown").stderr.lines().count()
            < 500
    );
}

#[test]
fn rules_that_may_surprise_get_a_warning() {
    let (token, config) =
        (TempTree::new("token=s"), TempTree::new("..1/key=v ..data->..1 key->..data/key"));
    let task = Task::new(Guest::Native)
        .mount(token.root(), "/var/run/secrets/api")
        .mount(config.root(), "/config");
    let outcome = task.with("fs-allow", "/var:ro; /config/key:R").run(&["read /config/key"]);
    assert_eq!(outcome.ok(), "ok v");
    outcome
        .assert_stderr_has(
            "wasmlsm: `fs-allow=/var:ro` includes the secret volume /var/run/secrets/api",
        )
        .assert_stderr_has(
            "stops working when its volume is updated; write the rule for /config instead",
        );
}

#[test]
fn a_secret_is_warned_of_only_if_a_rule_exposes_it_without_naming_it() {
    let secret = TempTree::new("a=1 b=2");
    for (allow, deny, is_warned) in [
        ("/run/secrets/*:ro", "", true),
        ("/run:ro", "/run/secrets/api/a:*", true),
        ("/run:ro", "/run/secrets/api:write", true),
        ("/run:ro", "/run/secrets:*", false),
        ("/run:ro", "/run/secrets/api/*:*", false),
        ("/run/secrets/api/*:R", "", false),
        ("/run:RDir", "", false),
    ] {
        let task = Task::new(Guest::Module).mount(secret.root(), "/run/secrets/api");
        let outcome = task.with("fs-allow", allow).with("fs-deny", deny).run(&["say ran"]);
        outcome.ok();
        assert_eq!(outcome.stderr.contains("includes the secret"), is_warned, "{allow} {deny}");
    }
}

#[test]
fn the_exit_status_is_the_guests_own_and_a_trap_is_134_with_a_backtrace() {
    for guest in [Guest::Module, Guest::Native] {
        for status in [0, 7, 125, 200] {
            assert_eq!(
                Task::new(guest).run(&[&format!("exit {status}")]).status,
                status,
                "{guest:?}"
            );
        }
    }
    assert_eq!(Task::new(Guest::P3).run(&["exit 7"]).status, 7);
    // This probe's libc calls `exit` and not `exit-with-code`, so every failure becomes status 1.
    assert_eq!(Task::new(Guest::Component).run(&["exit 7"]).status, 1);
    for guest in Guest::WASM {
        let outcome = Task::new(guest).run(&["abort"]);
        assert_eq!(
            outcome.assert_stderr_has("unreachable").assert_stderr_has("do_abort").status,
            134
        );
    }
}

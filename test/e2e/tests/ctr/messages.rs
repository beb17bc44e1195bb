//! What a task's stderr and the node's log are told.

use wasmlsm_e2e::{Guest, Task, Tree, eventually, node};

use crate::over;

#[test]
fn each_distinct_denial_is_told_once_with_a_rule_that_then_allows_it() {
    for guest in Guest::WASM {
        let data = Tree::new("a=1 b=2 out/");
        let work = [
            "read /data/a",
            "read /data/b",
            "read /data/b",
            "create /data/out/new x",
            "list /data",
        ];
        let denied = over(&data, guest, "/data/a:R").run(&work);
        let rules: Vec<_> = denied
            .stderr
            .lines()
            .map(|line| line.split_once("; allow with fs-allow=").expect(line).1)
            .collect();
        assert_eq!(rules.len(), 3, "{denied:?}");
        denied.says("wasmlsm: denied reading /data/b; allow with fs-allow=/data/b:R\n");

        let allowed = over(&data, guest, &format!("/data/a:R;{}", rules.join(";"))).run(&work);
        assert_eq!((allowed.ok(), &*allowed.stderr), ("ok 1\nok 2\nok 2\nok\nok 3", ""));
    }
}

#[test]
fn a_task_with_no_policy_is_told_of_pod_annotations() {
    Task::new(Guest::Module).run(&["list /"]).says("`pod_annotations`");
    assert!(
        !Task::new(Guest::Module)
            .with("policy", "none")
            .run(&["list /"])
            .says("denied")
            .stderr
            .contains("pod_annotations")
    );
}

#[test]
fn with_log_node_a_denial_goes_to_the_node_alone() {
    let task = Task::new(Guest::Module).with("log", "node");
    let mut probe = task.start();
    probe.expect("list / -> EACCES");
    let line = format!("task {}: wasmlsm: denied listing /", task.id);
    eventually("the node's log has it", || {
        std::fs::read_to_string(node::LOG).unwrap().contains(&line)
    });
    assert_eq!(probe.finish().stderr, "");
}

#[test]
fn a_flood_of_denials_is_cut_short_and_counted() {
    let data = Tree::new(&(0..1000).map(|number| format!("{number}=x ")).collect::<String>());
    let reads: Vec<_> = (0..1000).map(|number| format!("read /data/{number}")).collect();
    let work: Vec<_> = reads.iter().map(String::as_str).collect();
    let outcome = Task::new(Guest::Module).mount(data.root(), "/data").run(&work);
    assert!(outcome.says("more denials came too fast to be shown").stderr.lines().count() < 500);
}

#[test]
fn rules_that_may_surprise_get_a_warning() {
    let (token, config) =
        (Tree::new("token=s"), Tree::new("..1/key=v ..data->..1 key->..data/key"));
    let task = Task::new(Guest::Native)
        .mount(token.root(), "/var/run/secrets/api")
        .mount(config.root(), "/config");
    let outcome = task.with("fs-allow", "/var:ro; /config/key:R").run(&["read /config/key"]);
    assert_eq!(outcome.ok(), "ok v");
    outcome
        .says("wasmlsm: `fs-allow=/var:ro` takes in the secret volume /var/run/secrets/api")
        .says("stops working when its volume is updated; write the rule for /config instead");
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
    // WASI 0.2 has only success and failure.
    assert_eq!(Task::new(Guest::Component).run(&["exit 7"]).status, 1);
    for guest in Guest::WASM {
        let outcome = Task::new(guest).run(&["abort"]);
        assert_eq!(outcome.says("unreachable").says("do_abort").status, 134);
    }
}

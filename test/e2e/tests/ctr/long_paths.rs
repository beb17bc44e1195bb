//! Rules for files whose paths are longer than `PATH_MAX`.

use wasmlsm_e2e::{Guest, TempTree};

use crate::task_with_data;

#[test]
fn a_pattern_allows_and_denies_at_any_depth() {
    let data = TempTree::new("");
    let deep = ["deep /data/one 25 200", "deep /data/two 25 200"];
    assert_eq!(task_with_data(&data, Guest::Native, "/data:rw").run(&deep).ok(), "ok\nok");
    let only_the_first = "read_deep /data/one 25 200 -> ok \n read_deep /data/two 25 200 -> denied";
    for guest in Guest::ALL {
        task_with_data(&data, guest, "/data:RDir; /data/one/**/leaf:R")
            .start()
            .expect(only_the_first);
        task_with_data(&data, guest, "/data:ro")
            .with("fs-deny", "/data/two/**/leaf:*")
            .start()
            .expect(only_the_first);
    }
}

#[test]
fn the_rule_that_a_denial_suggests_for_a_long_path_is_accepted() {
    let data = TempTree::new("");
    task_with_data(&data, Guest::Native, "/data:rw").run(&["deep /data/one 25 200"]).ok();
    let read = |rules: &str| {
        task_with_data(&data, Guest::Module, rules).run(&["read_deep /data/one 25 200"])
    };
    let denied = read("/data:RDir");
    assert_eq!(denied.ok(), "EACCES");
    let (_, rule) = denied.stderr.split_once("allow with fs-allow=").unwrap();
    assert_eq!(read(&format!("/data:RDir; {}", rule.trim())).ok(), "ok");
}

#[test]
fn a_pattern_that_meets_a_path_past_the_limit_fails_create() {
    let data = TempTree::new("");
    task_with_data(&data, Guest::Native, "/data:rw").run(&["deep /data/one 90 200"]).ok();
    task_with_data(&data, Guest::Native, "/data/**/leaf:R")
        .assert_refused("a path of over 16384 bytes");
}

//! A task sees its own changes, which are held for review after it has exited.

use serde_json::Value;
use wasmlsm_e2e::{Guest, Guests, Task, TempTree, node, run_ok};

use crate::{reviewed, snapshot, wasmlsm};

#[test]
fn the_task_sees_its_changes_under_its_rules_and_the_original_is_untouched_until_a_commit() {
    for guest in Guests(&[Guest::Module, Guest::P3, Guest::Native]) {
        let data = TempTree::new("out/changed=old out/gone=1 out/same=2 in/a=3");
        let before = snapshot(data.root());
        let task = Task::new(guest).mount(data.root(), "/data").with("fs-review", "/data");
        let task = task.with("fs-allow", "/data/out:rw; /data/in:ro");
        let mut probe = task.start();
        probe.expect(
            "replace /data/out/changed new -> ok
             read /data/out/changed -> ok new
             unlink /data/out/gone -> ok
             create /data/out/made x -> ok
             read /data/in/a -> ok 3
             write /data/in/a x -> denied
             list /data -> denied",
        );
        wasmlsm(&format!("commit {}", task.id)).assert_fails_with("stop the task");
        probe.finish().ok();
        node::assert_clean();
        assert_eq!(snapshot(data.root()), before);

        let listed: Value = serde_json::from_str(wasmlsm("reviews --json").ok()).unwrap();
        assert!(
            listed["reviews"]
                .as_array()
                .unwrap()
                .iter()
                .any(|review| review["id"] == *task.id && review["state"] == "held")
        );
        let names = "changed  /data/out/changed\ndeleted  /data/out/gone\nnew      /data/out/made";
        assert_eq!(wasmlsm(&format!("diff --name-only {}", task.id)).ok(), names);
        let diff = wasmlsm(&format!("diff {}", task.id)).stdout;
        assert!(diff.contains("\n-old\n") && diff.contains("\n+new\n"), "{diff}");

        assert_eq!(wasmlsm(&format!("commit {}", task.id)).ok(), names);
        assert_eq!([data.read("out/changed"), data.read("out/made")], ["new", "x"]);
        assert!(!data.path("out/gone").exists());
        wasmlsm(&format!("diff {}", task.id)).assert_fails_with("is held");
    }
}

#[test]
fn changes_outlive_a_killed_shim_and_can_be_discarded() {
    let data = TempTree::new("a=1");
    let mut probe = reviewed(&data, Guest::Native).start();
    probe.expect("replace /data/a 2 -> ok");
    let id = probe.id.clone();
    node::kill(node::status_of(probe.pid(), "PPid").parse().unwrap());
    probe.wait();
    node::assert_clean();
    assert_eq!(wasmlsm(&format!("diff --name-only {id}")).ok(), "changed  /data/a");
    wasmlsm(&format!("discard {id}")).ok();
    assert!(!run_ok("wasmlsm reviews").contains(&id));
    assert_eq!(data.read("a"), "1");
}

#[test]
fn a_task_that_changes_nothing_leaves_no_review() {
    let data = TempTree::new("a=1");
    let task = reviewed(&data, Guest::Native);
    assert_eq!(
        task.run(&["read /data/a", "create /data/b x", "unlink /data/b"]).ok(),
        "ok 1\nok\nok"
    );
    assert!(!run_ok("wasmlsm reviews").contains(&task.id));
}

#[test]
fn a_way_to_bypass_the_review_layer_is_refused() {
    let data = TempTree::new("inner/ a=1");
    reviewed(&data, Guest::Native)
        .mount(data.path("inner"), "/inner")
        .assert_refused("changes would not be held");
    Task::new(Guest::Native)
        .mount(data.path("a"), "/a")
        .with("fs-review", "/a")
        .assert_refused("only a directory");
    reviewed(&data, Guest::Native)
        .mount_read_only(data.path("inner"), "/inner")
        .run(&["say hi"])
        .ok();
    Task::new(Guest::Native)
        .mount("/var/lib/wasmlsm", "/held")
        .with("fs-allow", "/held:rw")
        .start()
        .expect("mkdir /held/beside -> ok \n mkdir /held/reviews/v1/forged -> denied|ENOENT");
    node::assert_clean();
}

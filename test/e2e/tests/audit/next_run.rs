//! A learned policy holds in a run that has other file names and process ids, or that finds the
//! files which the first run left.

use std::fs;

use wasmlsm_e2e::learning::learn;
use wasmlsm_e2e::{Guest, Task, TempTree, run};

use crate::{auditable_guests, task_with_data};

#[test]
fn tomorrows_files_and_the_saved_state_are_allowed_and_their_neighbours_are_not() {
    for &guest in auditable_guests().iter().filter(|guest| **guest != Guest::P3) {
        let data = TempTree::new("in/2026-12-29.csv=1 in/other=2 log/2026-12-29.log= state/");
        let task = || task_with_data(&data, guest);
        let audited = task().with("mode", "audit");
        let first = [
            "read /data/in/2026-12-29.csv",
            "append /data/log/2026-12-29.log x",
            "create /data/state/tmp-17 x",
            "rename /data/state/tmp-17 /data/state/dump",
        ];
        assert_eq!(
            audited.run(&[&["read /data/state/dump"], &first[..]].concat()).ok(),
            "ENOENT\nok 1\nok\nok\nok"
        );

        fs::rename(data.path("in/2026-12-29.csv"), data.path("in/2026-12-30.csv")).unwrap();
        // The BPF programs do not report the attempt to open a file that is missing.
        let state =
            if guest == Guest::Native && wasmlsm_e2e::node::has_bpf() { "denied" } else { "ok x" };
        task().with("policy-inline", &learn(&audited.id)).start().expect(&format!(
            "read /data/state/dump -> {state}
             read /data/in/2026-12-30.csv -> ok 1
             create /data/log/2026-12-30.log x -> ok
             create /data/state/tmp-18 x -> ok
             rename /data/state/tmp-18 /data/state/dump -> ok
             read /data/in/other -> denied
             read /data/log/2026-12-29.log -> denied"
        ));
    }
}

#[test]
fn a_file_in_the_root_gets_a_warning_and_the_rule_for_it_leaves_the_token_out() {
    let token = TempTree::new("token=s");
    let task = || Task::new(Guest::Module).mount_read_only(token.root(), "/run/secrets/api");
    let (audited, work) = (task().with("mode", "audit"), ["create /tmp42 x", "read /tmp42"]);
    audited.run(&work).ok();
    let learned = run(["wasmlsm", "learn", &audited.id]);
    learned.assert_stderr_has(
        "covers every file of the container and its volumes: the task created /tmp42",
    );
    let enforced = task().with("policy-inline", learned.ok());
    let outcome = enforced.run(&["create /tmp43 x", "read /tmp43", "read /run/secrets/api/token"]);
    assert!(outcome.ok().starts_with("ok\nok x\nE"), "{outcome:?}");
    assert!(!outcome.stderr.contains("includes the secret"), "{outcome:?}");
}

#[test]
fn after_a_failed_lookup_the_policy_allows_the_connection_once_the_name_resolves() {
    let files = TempTree::new("hosts=");
    // Nothing answers on this address in the task's own network namespace.
    fs::write(files.path("resolv.conf"), "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
        .unwrap();
    let task = || {
        let task = Task::new(Guest::Component).mount_read_only(files.path("hosts"), "/etc/hosts");
        task.mount_read_only(files.path("resolv.conf"), "/etc/resolv.conf")
    };
    let audited = task().with("mode", "audit");
    assert!(!audited.run(&["lookup db.test", "get http api.test:81"]).ok().contains("ok"));
    let policy = learn(&audited.id);
    assert!(policy.contains("api.test:81") && !policy.contains(":0"), "{policy}");

    fs::write(files.path("hosts"), "127.0.0.2 db.test\n127.0.0.3 api.test\n").unwrap();
    task().with("policy-inline", &policy).start().expect(
        "lookup db.test -> ok 127.0.0.2
         connect tcp 127.0.0.2:5432 -> ECONNREFUSED
         lookup api.test -> ok 127.0.0.3
         connect tcp 127.0.0.3:81 -> ECONNREFUSED
         connect tcp 127.0.0.3:82 -> EACCES",
    );
}

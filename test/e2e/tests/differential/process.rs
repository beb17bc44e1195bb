//! Compares the spec's `process`, namespaces and seccomp profile.

use serde_json::{Value, json};
use wasmlsm_e2e::differential::Comparison;
use wasmlsm_e2e::{RUNTIME, TempTree};

use crate::spec::Spec;

fn plain() -> Spec {
    Spec::observing(&[])
}

fn as_user(spec: Spec) -> Spec {
    spec.set("/process/user", json!({ "uid": 1000, "gid": 1001, "additionalGids": [7, 8] }))
}

#[test]
fn a_process_has_the_same_ids_capabilities_limits_and_environment() {
    let mut comparison = Comparison::default();
    let mut compare =
        |case, spec: Spec, expected: &str| comparison.runs(case, &spec.run(), &[expected]);
    let environment = |pairs: Value| plain().set("/process/env", pairs);
    let capabilities = |sets: Value| plain().set("/process/capabilities", sets);
    let some = json!(["CAP_KILL", "CAP_NET_BIND_SERVICE", "CAP_OF_THE_FUTURE"]);

    compare("default", plain(), "HOME=/root");
    compare("user", as_user(plain()), "HOME=/home/user");
    compare("unknown user", plain().set("/process/user", json!({ "uid": 5, "gid": 5 })), "uid=5");
    compare("umask", plain().set("/process/user/umask", json!(0o077)), "umask 0077");
    compare(
        "order",
        environment(json!(["Z=1", "A=2", "Z=3", "LINES=a\nb", "EMPTY="])),
        "env 2 Z=3",
    );
    compare("empty HOME", environment(json!(["HOME=/x", "HOME=", "A=1"])), "HOME=/root");
    compare("no HOME", environment(json!(["A=1"])), "env 2 HOME=/root");
    compare("empty sets", capabilities(json!({})), "CapEff: 0000000000000000");
    let all_sets = json!({ "bounding": some, "effective": some, "permitted": some, "inheritable": some, "ambient": some });
    compare("ambient", as_user(capabilities(all_sets)), "CapAmb: 0000000000000420");
    compare(
        "not inheritable",
        as_user(capabilities(json!({ "bounding": some, "permitted": some, "ambient": some }))),
        "CapAmb: 0000000000000000",
    );
    let limits = json!([{ "type": "RLIMIT_NOFILE", "soft": 100, "hard": 200 }, { "type": "RLIMIT_CORE", "soft": 1, "hard": 2 }]);
    compare("rlimits", plain().set("/process/rlimits", limits), "open files 100 200");
    compare("OOM score", plain().set("/process/oomScoreAdj", json!(500)), "oom_score_adj 500");
    compare(
        "personality",
        plain().set("/linux/personality", json!({ "domain": "LINUX32" })),
        "i686",
    );
    compare(
        "names",
        plain().set("/hostname", json!("one")).set("/domainname", json!("two")),
        "names one two",
    );
    let sysctl = Spec::observing(&["cat /proc/sys/kernel/shmmni"]);
    compare("sysctl", sysctl.set("/linux/sysctl", json!({ "kernel.shmmni": "77" })), ": 77");
    comparison.assert_same();

    // With no `capabilities` in the spec, runc keeps all of root's, whereas wasmlsm keeps none.
    let outcome = capabilities(Value::Null).run_under(RUNTIME);
    assert!(outcome.ok().contains("CapBnd:\t0000000000000000"), "{outcome:?}");
}

#[test]
fn the_working_directory_is_made_and_entered_as_under_runc() {
    let mut comparison = Comparison::default();
    let (volume, closed) = (TempTree::new(""), TempTree::new("inner/"));
    wasmlsm_e2e::run_ok(&format!("chmod -R 700 {}", closed.root().display()));
    let with_cwd = |cwd: &str| plain().set("/process/cwd", json!(cwd));
    let read_only = with_cwd("/new/work").set("/root/readonly", json!(true));
    for (case, spec, expected) in [
        ("missing", as_user(with_cwd("/new/work")), "cwd /new/work 755 0:0"),
        ("read-only root", read_only, "cwd /new/work 755"),
        (
            "in a volume",
            with_cwd("/data/new").mount("bind", volume.root(), "/data", "rbind"),
            "cwd /data/new",
        ),
        ("through a symlink", with_cwd("/link/new").files("real/ link->/real"), "cwd /real/new"),
        (
            "closed to the user",
            as_user(with_cwd("/data/inner")).mount("bind", closed.root(), "/data", "rbind"),
            "cwd /data/inner",
        ),
    ] {
        comparison.runs(case, &spec.run(), &[expected]);
    }
    comparison.failures("a file", &with_cwd("/probe").run(), "not a directory");
    comparison.assert_same();

    // Until it starts, init has descriptors for directories of the node, which must not become the
    // working directory.
    for descriptor in 3..16 {
        let outcome = with_cwd(&format!("/proc/self/fd/{descriptor}/escaped")).run_under(RUNTIME);
        outcome.assert_fails_with("cannot make the working directory");
        let outcome = with_cwd(&format!("/proc/1/fd/{descriptor}")).run_under(RUNTIME);
        outcome.assert_fails_with("cannot make the working directory");
    }
}

#[test]
fn a_time_namespace_has_its_offsets_for_init_and_for_exec() {
    let mut comparison = Comparison::default();
    let spec = plain().push("/linux/namespaces", json!({ "type": "time" }));
    comparison.runs("no offsets", &spec.run(), &["namespace time apart"]);
    let spec =
        spec.set("/linux/timeOffsets", json!({ "boottime": { "secs": 1000, "nanosecs": 5 } }));
    comparison.runs("offsets", &spec.run(), &["boottime 1000 5"]);
    comparison.runs("exec", &spec.exec("", &["/observe"]), &["boottime 1000 5"]);
    comparison.assert_same();
    let wasm = spec.set("/process/args", json!(["/probe.wasm", "say hi"]));
    assert_eq!(wasm.run_under(RUNTIME).ok(), "ok hi");
}

#[test]
fn an_execd_process_is_set_up_as_under_runc() {
    let mut comparison = Comparison::default();
    let spec = plain()
        .set("/linux/personality", json!({ "domain": "LINUX32" }))
        .set("/process/oomScoreAdj", json!(300));
    comparison.runs("root", &spec.exec("", &["/observe"]), &["i686", "oom_score_adj 300"]);
    comparison.runs(
        "user",
        &spec.exec("--user 1000:1000 --cwd /etc", &["/observe"]),
        &["cwd /etc"],
    );
    comparison.failures(
        "missing directory",
        &spec.exec("--cwd /absent", &["/observe"]),
        "no such file or directory",
    );
    comparison.failures(
        "missing command",
        &spec.exec("", &["absent"]),
        "executable file not found",
    );
    comparison.assert_same();
}

#[test]
fn a_spec_that_cannot_run_fails_with_the_same_kind_of_error() {
    let mut comparison = Comparison::default();
    let command = |name: &str| plain().set("/process/args", json!([name]));
    for (case, spec, message) in [
        ("missing name", command("absent"), "executable file not found"),
        ("missing path", command("/bin/absent"), "no such file or directory"),
        ("directory", command("/etc"), "is a directory"),
        ("not executable", command("/etc/passwd"), "permission denied"),
        (
            "variable with no value",
            plain().push("/process/env", json!("NAME")),
            "invalid environment variable",
        ),
        (
            "missing volume",
            plain().mount("bind", "/absent", "/data", "rbind"),
            "no such file or directory",
        ),
        ("unknown file system", plain().mount("absentfs", "none", "/data", ""), "no such device"),
        (
            "sysctl of the node",
            plain().set("/linux/sysctl", json!({ "vm.swappiness": "1" })),
            "vm.swappiness",
        ),
    ] {
        comparison.failures(case, &spec.run(), message);
    }
    for script in ["exit 7", "kill -TERM 0; sleep 1; exit 3"] {
        let spec = plain().set("/process/args", json!(["sh", "-c", script]));
        comparison.failures(script, &spec.run(), "");
    }
    comparison.assert_same();
}

#[test]
fn a_seccomp_rule_means_what_it_means_under_runc() {
    // `kill -0` sends no signal, and the other signals here are harmless.
    let calls =
        ["kill -0 1", "kill -s WINCH 1", "kill -0 -- -1", "kill -s CONT 1", "kill -s URG 1"];
    let condition = |index: u8, op: &str, value: u64, second: u64| json!({ "index": index, "op": format!("SCMP_CMP_{op}"), "value": value, "valueTwo": second });
    let mut comparison = Comparison::default();
    for (case, conditions, refused, allowed) in [
        ("all of several", json!([condition(0, "EQ", 1, 0), condition(1, "EQ", 28, 0)]), 1, 0),
        (
            "any for one argument",
            json!([condition(1, "EQ", 18, 0), condition(1, "EQ", 28, 0)]),
            3,
            4,
        ),
        ("a mask", json!([condition(1, "MASKED_EQ", 0b1111, 0b0111)]), 4, 1),
        ("a mask that must leave nothing", json!([condition(1, "MASKED_EQ", 0b1_0000, 0)]), 0, 1),
    ] {
        let rule = json!({ "names": ["kill"], "action": "SCMP_ACT_ERRNO", "args": conditions });
        let profile = json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule] });
        let spec = Spec::observing(&calls).set("/linux/seccomp", profile);
        let expected =
            [format!("{}: status 1", calls[refused]), format!("{}: status 0", calls[allowed])];
        let expected = expected.each_ref().map(String::as_str);
        comparison.runs(case, &spec.run(), &expected);
        comparison.runs(
            &format!("{case}, exec"),
            &spec.exec("", &[&["/observe"], &calls[..]].concat()),
            &expected,
        );
    }
    comparison.assert_same();
}

#[test]
fn each_task_has_a_session_keyring_of_its_own() {
    let spec = plain().set("/process/args", json!(["/probe", "session_keyring"]));
    for (first, second) in spec.run().iter().zip(&spec.run()) {
        assert!(first.ok().starts_with("ok ") && first.ok() != second.ok(), "{first:?} {second:?}");
    }
}

#[test]
fn a_working_directory_is_made_in_a_volume_only_where_a_rule_allows_it() {
    let volume = TempTree::new("");
    let with_rule = |rule: &str| {
        let spec = plain().files("link->/data").mount("bind", volume.root(), "/data", "rbind");
        spec.set("/process/cwd", json!("/link/new/work"))
            .set("/process/args", json!(["/probe.wasm", "say hi"]))
            .set("/annotations", json!({ "wasmlsm.io/fs-allow": rule }))
            .run_under(RUNTIME)
    };
    with_rule("/data:ro").assert_fails_with("allow with fs-allow=/data:MDir");
    assert!(!volume.path("new").exists());
    assert_eq!(with_rule("/data:MDir").ok(), "ok hi");
    assert!(volume.path("new/work").is_dir());
}

//! Tests of `wasmlsm run`, mostly as a user who is not root.

mod files;
mod gate;
mod hints;
mod model;
mod reviews;

use std::fs;

use wasmlsm_e2e::{Outcome, TempTree, Terminal, node, paths, run, run_ok};

/// The probe for WASI 0.1, 0.2 and 0.3.
const MODULES: [&str; 3] = ["probe.wasm", "component.wasm", "p3.wasm"];

/// Creates a home directory for user 1000. It has a copy of `wasmlsm`, because that user may be
/// unable to reach the build directory.
fn home() -> TempTree {
    let home = TempTree::with_guests("data/a=1 data/b=2 out/");
    fs::copy(paths::programs().join("wasmlsm"), home.path("wasmlsm")).unwrap();
    fs::copy(paths::guests().join("escape.wasm"), home.path("escape.wasm")).unwrap();
    run_ok(&format!("chown -R 1000:1000 {}", home.root().display()));
    home
}

/// Runs `wasmlsm` as user 1000. In `line`, `+` stands for a space inside an argument.
fn as_user(home: &TempTree, line: &str) -> Outcome {
    let line = format!(
        "setpriv --reuid 1000 --regid 1000 --clear-groups env -C {0} HOME={0} ./wasmlsm {line}",
        home.root().display()
    );
    run(line.split(' ').map(|word| word.replace('+', " ")))
}

#[test]
fn the_learning_workflow_needs_no_root() {
    let home = home();
    let probe = |flags: &str, work: &str| {
        as_user(&home, &format!("run probe.wasm --mapdir data:/data {flags} -- {work}"))
    };
    assert_eq!(
        probe("--audit --name try", "read+/data/a").assert_stderr_has("wasmlsm learn try").ok(),
        "ok 1"
    );
    fs::write(home.path("policy.yaml"), as_user(&home, "learn try").ok()).unwrap();
    assert!(home.read("policy.yaml").contains("\"/data/a:R\""), "it has the guest's paths");
    assert_eq!(probe("--policy policy.yaml", "read+/data/a read+/data/b").ok(), "ok 1\nEACCES");
    assert!(as_user(&home, "cache ls").ok().contains("ready"));
}

#[test]
fn a_review_needs_no_root_and_ends_with_the_summary() {
    let home = home();
    let work = "replace+/data/a+new unlink+/data/b read+/data/a";
    let outcome = as_user(
        &home,
        &format!(
            "run probe.wasm --mapdir data:/data --fs-allow data:rw --review --name edit -- {work}"
        ),
    );
    assert_eq!(
        outcome
            .assert_stderr_has("Files\n")
            .assert_stderr_has("Network: none")
            .assert_stderr_has("Held: 2 changes")
            .ok(),
        "ok\nok\nok new"
    );
    assert_eq!([home.read("data/a"), home.read("data/b")], ["1", "2"]);
    assert!(as_user(&home, "diff edit").ok().contains("+new"));
    as_user(&home, "commit edit").ok();
    assert_eq!((&*home.read("data/a"), home.path("data/b").exists()), ("new", false));
}

#[test]
fn a_review_works_with_a_containers_policy_that_also_allows_stdout() {
    let home = home();
    fs::write(home.path("policy.yaml"), "allow: {fs: ['/srv:rw', '/dev/stdout:W']}").unwrap();
    let flags = "--mapdir data:/srv --policy policy.yaml --review --name edit";
    as_user(&home, &format!("run probe.wasm {flags} -- replace+/srv/a+new"))
        .assert_stderr_has("Held: 1 change")
        .ok();
    assert_eq!(home.read("data/a"), "1");
    as_user(&home, "commit edit").ok();
    assert_eq!(home.read("data/a"), "new");
}

#[test]
fn a_file_that_cannot_be_written_stays_held_while_the_others_are_committed() {
    let home = home();
    let review = |flags: &str| {
        as_user(&home, &format!("run probe.wasm --dir data --review --name edit {flags}"))
    };
    review("--fs-allow data:ro -- read+data/a").assert_stderr_has("Changes: none").ok();
    home.add("data/closed/f=1 data/z=1");
    run_ok(&format!("chown -R 1000:1000 {}", home.root().display()));
    run_ok(&format!("chmod 555 {}", home.path("data/closed").display()));
    review("--fs-allow data:rw -- replace+data/closed/f+x replace+data/z+x").ok();
    as_user(&home, "commit edit").assert_fails_with("Permission denied");
    assert_eq!([home.read("data/closed/f"), home.read("data/z")], ["1", "x"]);
    as_user(&home, "discard edit").ok();
    assert_eq!(home.path(".local/state/wasmlsm/reviews/v1").read_dir().unwrap().count(), 0);
}

#[test]
fn under_a_learned_policy_each_call_has_the_same_result_as_in_audit_mode() {
    let home = home();
    home.add("data/folder/");
    run_ok(&format!("chown -R 1000:1000 {}", home.root().display()));
    let failing = "mkdir+data/folder unlink+data/absent rename+data/absent+data/c create+data/a+x write+data/absent+x";
    for (module, work, answers) in [
        ("probe.wasm", failing, "EEXIST\nENOENT\nENOENT\nEEXIST\nENOENT"),
        ("component.wasm", failing, "EEXIST\nENOENT\nENOENT\nEEXIST\nENOENT"),
        ("p3.wasm", failing, "EEXIST\nENOENT\nENOENT\nEEXIST\nENOENT"),
        ("probe.wasm", "touch+data/folder", "ok"),
    ] {
        let probe = |flags| as_user(&home, &format!("run {module} --dir data {flags} -- {work}"));
        assert_eq!(probe("--audit --name try").ok(), answers);
        fs::write(home.path("policy.yaml"), as_user(&home, "learn try").ok()).unwrap();
        assert_eq!(probe("--policy policy.yaml").ok(), answers);
    }
}

#[test]
fn rule_paths_are_host_paths_and_the_guest_sees_only_its_preopens() {
    let home = home();
    for module in MODULES {
        let flags = "--dir data --mapdir out:/results --fs-allow data/a:R --fs-allow out:W,MReg";
        let work =
            "read+data/a read+data/b create+/results/new+x mkdir+/results/d read+/etc/passwd";
        let outcome = as_user(&home, &format!("run {module} {flags} -- {work}"));
        let suggested = format!("allow with fs-allow={}:R", home.path("data/b").display());
        let answers: Vec<_> = outcome.assert_stderr_has(&suggested).ok().lines().collect();
        assert_eq!(answers[..4], ["ok 1", "EACCES", "ok", "EACCES"]);
        assert!(!answers[4].starts_with("ok"));
        fs::remove_file(home.path("out/new")).unwrap();
    }
    assert_eq!(as_user(&home, "run probe.wasm -- exit+7").status, 7);
    assert_eq!(as_user(&home, "run probe.wasm -- abort").status, 134);
    as_user(&home, "run probe.wasm --mapdir data:/guest --fs-allow /guest:ro")
        .assert_fails_with("not the guest's");
    as_user(&home, "run absent.wasm").assert_fails_with("cannot run absent.wasm");
    as_user(&home, "run probe.wasm --dir data --fs-deny data/a:*")
        .assert_fails_with("it needs a mount");
}

#[test]
fn the_gate_enforces_a_documents_deny_rules_and_a_denied_file_cannot_be_moved_from_under_them() {
    let home = home();
    home.add("data/sub/key=3 data/sub/open=4");
    run_ok(&format!("chown -R 1000:1000 {}", home.root().display()));
    let policy = "{allow: {fs: '/srv:rw'}, deny: {fs: ['/srv/sub/key:*', '/srv/b:write', '?/srv/**/.env:*']}}";
    fs::write(home.path("policy.yaml"), policy).unwrap();
    let denied = [
        "read+/srv/sub/key",
        "unlink+/srv/sub/key",
        "rename+/srv/sub/key+/srv/moved",
        "link+/srv/sub/key+/srv/linked",
        "rename+/srv/sub+/srv/moved",
        "write+/srv/b+x",
        "link+/srv/b+/srv/linked",
        "rename+/srv/a+/srv/b",
        "create+/srv/sub/.env+x",
    ];
    for module in ["probe.wasm", "component.wasm"] {
        let allowed = "read+/srv/sub/open read+/srv/b link+/srv/a+/srv/c unlink+/srv/c";
        let flags = "--mapdir data:/srv --policy policy.yaml";
        let outcome =
            as_user(&home, &format!("run {module} {flags} -- {allowed} {}", denied.join(" ")));
        assert_eq!(
            outcome.assert_stderr_has("only the gate enforces").ok(),
            format!("ok 4\nok 2\nok\nok{}", "\nEACCES".repeat(denied.len()))
        );
    }
}

#[test]
fn without_mounts_timestamps_change_only_where_a_rule_allows_writing() {
    let home = home();
    let outcome = as_user(
        &home,
        "run probe.wasm --dir data --fs-allow data/a:R --fs-allow data/b:W -- touch+data/a touch+data/b",
    );
    assert_eq!(outcome.ok(), "EACCES\nok");
    let outcome = as_user(
        &home,
        "run probe.wasm --dir data --fs-allow data:ro -- touch+data/a write+data/a+x read+data/a",
    );
    assert_eq!(outcome.ok(), "EACCES\nEACCES\nok 1");
}

#[test]
fn the_kernel_enforces_the_rules_unless_landlock_is_disabled() {
    let home = home();
    let open = |name| {
        format!("raw+own,{},{},s{},0", libc::SYS_openat, libc::AT_FDCWD, home.path(name).display())
    };
    let escape = |flags: &str| {
        let line = format!(
            "run escape.wasm --dir data {flags} -- {} {} read+data/b",
            open("data/a"),
            open("data/b")
        );
        Vec::from_iter(
            as_user(&home, &line)
                .ok()
                .lines()
                .map(|line| line.starts_with("ok") && !line.contains('-')),
        )
    };
    assert_eq!(escape("--fs-allow data/a:R"), [true, false, false]);
    assert_eq!(escape("--fs-allow data/a:R --no-landlock"), [true, true, false]);
    assert_eq!(escape("--no-landlock"), [true, true, true]);
}

#[test]
fn network_rules_are_enforced() {
    let home = home();
    let work =
        "connect+tcp+127.0.0.1:9 connect+tcp+127.0.0.1:10 lookup+localhost lookup+other.test";
    for module in ["component.wasm", "p3.wasm"] {
        let outcome = as_user(
            &home,
            &format!(
                "run {module} --net-allow connect+tcp+127.0.0.1:9;connect+tcp+localhost:1 -- {work}"
            ),
        );
        assert_eq!(outcome.ok(), "ECONNREFUSED\nEACCES\nok 127.0.0.1\nEACCES");
    }
}

#[test]
fn a_write_rule_on_the_home_directory_does_not_expose_the_cache() {
    let home = home();
    let outcome = as_user(
        &home,
        "run probe.wasm --dir . --fs-allow .:rw -- mkdir+.cache/wasmlsm/v1/x rename+.cache+moved mkdir+fine",
    );
    assert_eq!(outcome.assert_stderr_has("covers the code cache").ok(), "EACCES\nEACCES\nok");
}

#[test]
fn a_long_compile_shows_progress_on_a_terminal_and_only_a_terminal_gets_colour() {
    node::require_test_node();
    let module = paths::tool("esbuild/esbuild.wasm").display().to_string();
    let (screen, status) = Terminal::run([
        "env",
        "TERM=xterm",
        "HOME=/run",
        "wasmlsm",
        "run",
        &module,
        "--",
        "--version",
    ])
    .screen();
    assert!(status == 0 && screen.contains("Compiling") && screen.contains("0.27.2"), "{screen}");

    let check = ["env", "-u", "NO_COLOR", "TERM=xterm", "wasmlsm", "check", "-a", "fs-allow=/a:Q"];
    assert!(Terminal::run(check).screen().0.contains('\u{1b}'));
    assert!(!run(check).assert_fails_with("unknown flag").stderr.contains('\u{1b}'));
}

//! Configuration values, stores in memory and logging, for components that have no manifest.

use std::fs;

use wasmlsm_e2e::{Guest, Server, Session, Task, TempTree, paths, run};

/// The probe of `test/guests/services.c`, as a command.
pub fn probe() -> Task {
    Task::from_entrypoint("/services.wasm")
}

/// Uses every operation on the empty store `label`, which must behave alike wherever it is.
pub fn check_operations(probe: &mut Session, label: &str) {
    let failed = format!("ok error: the store \"{label}\" failed:");
    probe.expect(&format!(
        "open_store {label} -> ok
         load a -> ok none
         has a -> ok 0
         store a 1 -> ok
         store empty -> ok
         load a -> ok [1]
         load empty -> ok []
         has empty -> ok 1
         add a 41 -> ok 42
         add new -3 -> ok -3
         store_both b c text -> ok
         add b -> {failed} the value is not a decimal number, or the sum is out of range
         load_both c absent -> ok c=[text] absent=none
         count_keys -> ok 5

         watch b -> ok [text]
         swap first -> ok
         watch b -> ok [first]
         store b other -> ok
         swap second -> ok conflict
         load b -> ok [other]
         swap third -> ok
         load b -> ok [third]
         watch absent -> ok none
         swap present -> ok
         load absent -> ok [present]

         forget_both b c -> ok
         forget absent -> ok
         forget absent -> ok
         count_keys -> ok 3
         spin1_cycle {label} key -> ok before=1 keys=4 after=0
         store_zeros large 8388609 -> {failed} the values of one call are larger than 8 MiB
         has large -> ok 0"
    ));
    assert_eq!(probe.request("store a 42"), "ok");
}

#[test]
fn a_component_has_a_store_in_memory_with_no_rule_and_no_configuration() {
    let mut probe = probe().start();
    check_operations(&mut probe, "default");
    probe.expect(
        "first_draft a absent -> ok sum=44 value=44 other=0 keys=3
         spin1_load 0 a -> ok [44]
         spin1_load 0 absent -> ok error: 4
         spin1_load 1 a -> ok error: 3
         open_store cache -> ok error: no-such-store",
    );
    probe.finish().assert_stderr_has(
        "wasmlsm: there is no store \"cache\"; add `[key_value_store.\"cache\"]`",
    );
}

#[test]
fn a_full_store_refuses_a_write_until_a_key_is_deleted() {
    let mut probe = probe().start();
    probe.expect("open_store default -> ok");
    for key in 0..8 {
        assert_eq!(probe.request(&format!("store_zeros {key} 8000000")), "ok");
    }
    assert!(probe.request("store_zeros 8 8000000").contains("limited to 64 MiB"));
    probe.expect("has 8 -> ok 0 \n forget 0 -> ok \n store_zeros 8 8000000 -> ok \n has 8 -> ok 1");
}

#[test]
fn the_requests_of_a_server_share_its_store() {
    let server = Server::start(&Task::from_entrypoint("/services-server.wasm"), 8080);
    let requests = Vec::from_iter((0..8).map(|_| server.start_request("in+default+add+visits")));
    let mut answers = Vec::from_iter(requests.into_iter().map(|request| request.join().unwrap()));
    answers.sort();
    assert_eq!(answers, Vec::from_iter((1..=8).map(|count| format!("ok {count}|200|1.1"))));
}

#[test]
fn configuration_values_come_from_prefixed_variables_only() {
    let flags = "--env WASI_CONFIG_db.Host=one --env SPIN_VARIABLE_API_KEY=two --env OTHER=three";
    probe().flags(flags).start().expect(
        "config db.Host -> ok [one]
         config api_key -> ok [two]
         config OTHER -> ok none
         all_config -> ok api_key=two;db.Host=one;
         spin1_variable api_key -> ok [two]
         spin1_variable other -> ok error: 0
         spin1_variable a__b -> ok error: 1",
    );
}

#[test]
fn a_message_is_logged_on_stderr_as_one_line() {
    let outcome = probe().run(&["log db slow\x1b[2J\x0bquery"]);
    assert_eq!((outcome.ok(), &*outcome.stderr), ("ok", "WARN db: slow\\u001b[2J\\u000bquery\n"));
}

#[test]
fn a_missing_interface_of_spin_answers_with_its_own_error_and_is_reported_once() {
    let outcome = probe().run(&["call_missing"; 2]);
    assert_eq!(
        outcome.ok(),
        ["ok 1 wasmlsm does not provide spin:later/queue@9.0.0"; 2].join("\n")
    );
    let reported = ["fermyon:spin/redis", "spin:later/queue@9.0.0"]
        .map(|name| format!("wasmlsm: a call failed, because wasmlsm does not provide {name}\n"));
    assert_eq!(outcome.stderr, reported.concat());
}

#[test]
fn a_broken_runtime_configuration_fails_create_without_quoting_it() {
    let files = TempTree::new("");
    fs::write(files.path("config"), "[key_value_store.a]\ntype = 'redis'\nurl = 'redis://:hunter2")
        .unwrap();
    let outcome =
        probe().mount_read_only(files.path("config"), "/runtime-config.toml").run(&["say ran"]);
    outcome.assert_fails_with("cannot use /runtime-config.toml: line 3 is not valid TOML");
    assert!(outcome.stdout.is_empty() && !outcome.stderr.contains("hunter2"), "{outcome:?}");

    let run_it = |file: &str| {
        let (guest, file) = (paths::guests().join("services.wasm"), files.path(file));
        run(["env", "HOME=/run/services", "wasmlsm", "run", guest.to_str().unwrap()]
            .into_iter()
            .chain(["--runtime-config-file", file.to_str().unwrap(), "say ran"]))
    };
    assert_eq!(run_it("config").assert_fails_with("line 3 is not valid TOML").stdout, "");
    run_it("absent").assert_fails_with("No such file");
}

#[test]
fn a_file_that_is_not_for_wasmlsm_stays_readable() {
    let files = TempTree::new("own=colour stores=key_value_store");
    for (guest, file, text) in
        [(Guest::Component, "own", "colour"), (Guest::Native, "stores", "key_value_store")]
    {
        let task = Task::new(guest).mount_read_only(files.path(file), "/runtime-config.toml");
        let outcome =
            task.with("fs-allow", "/runtime-config.toml:R").run(&["read /runtime-config.toml"]);
        assert_eq!(outcome.ok(), format!("ok {text}"));
    }
}

#[test]
fn a_runtime_configuration_in_the_image_defines_no_store() {
    let root = TempTree::new("runtime-config.toml=key_value_store.a.type='spin'");
    fs::copy(paths::guests().join("services.wasm"), root.path("services.wasm")).unwrap();
    assert_eq!(probe().rootfs(root.root()).run(&["open_store a"]).ok(), "ok error: no-such-store");
    let mounted = probe().mount_read_only(root.path("runtime-config.toml"), "/runtime-config.toml");
    assert_eq!(mounted.run(&["open_store a"]).ok(), "ok");
}

//! Routing, the `spin-*` headers, and what each component of an application can see.

use serde_json::json;
use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{Server, TempTree, paths, records};

use crate::probes::{HANDLERS, PORT, probe, task_of};

#[test]
fn each_request_reaches_the_most_specific_route_or_the_server_answers_it() {
    let [p2, p3] = HANDLERS;
    let teapot = json!({ "status_code": 418, "headers": { "x-kind": "pot" }, "body": "tea" });
    let app = SpinApp::new("shop")
        .component(probe("replaced", p2).route("/api/users"))
        .component(probe("api", p2).route("/api/...").route("/second"))
        .component(probe("users", p3).route("/api/users"))
        .component(probe("user", p2).route("/api/users/:id"))
        .component(probe("hidden", p3).private())
        .component(probe("reserved", p2).route("/.well-known/spin/..."))
        // A component without a trigger need not be an HTTP handler.
        .component(SpinComponent::new("unused", &paths::guests().join("component.wasm")))
        .trigger("http", json!({ "route": "/tea/...", "static_response": teapot }));
    let server = Server::start(&task_of(app), PORT);
    for (path, name) in [
        ("api", "api"),
        ("api/users/7/orders", "api"),
        ("second", "api"),
        ("api/users", "users"),
        ("api/users/", "users"),
        ("api/users/7", "user"),
    ] {
        assert_eq!(server.body(&format!("{path}?do=env+NAME")), format!("ok {name}"), "{path}");
    }
    for path in ["", "apis", "second/x", "hidden", ".well-known/spin/other"] {
        assert_eq!(server.get(path), "|404|1.1", "{path}");
    }
    assert_eq!(server.get("tea/cup"), "tea|418|1.1");
    let head = server.get("tea --head --http2-prior-knowledge");
    assert!(head.contains("x-kind: pot") && head.contains("content-length: 3"), "{head}");
    assert!(head.ends_with("\r\n\r\n|418|2"), "{head}");
    assert_eq!(server.body(".well-known/spin/health"), "OK");
    let info: serde_json::Value = server.body(".well-known/spin/info").parse().unwrap();
    assert_eq!(info["name"], "shop");

    assert_eq!(server.get("api/users?do=abort"), "|500|1.1");
    assert_eq!(server.body("api/users?do=say+alive"), "ok alive");
    let outcome = server.stop();
    outcome.assert_stderr_has("a request to component `users` failed");
    outcome.assert_stderr_has("several triggers have the route \"/api/users\"");
    assert_eq!(outcome.assert_stderr_has("gets no requests").status, 0);
}

#[test]
fn an_application_of_static_responses_needs_no_component() {
    let trigger = json!({ "route": "/...", "static_response": { "body": "closed" } });
    let server = Server::start(&task_of(SpinApp::new("static").trigger("http", trigger)), PORT);
    assert_eq!(server.body("any/path"), "closed");
}

#[test]
fn a_handler_of_the_last_release_candidate_of_wasi_0_3_is_served() {
    // The component's export section has one entry, whose name gets a suffix.
    let (entry, suffix) = (b"\x01\x00\x17wasi:http/handler@0.3.0\x05", b"-rc-2026-03-15");
    let mut wasm = std::fs::read(paths::guests().join(HANDLERS[1])).unwrap();
    let start = wasm.windows(entry.len()).rposition(|bytes| bytes == entry).unwrap();
    let (section_size, name_length, name_end) = (start - 1, start + 2, start + entry.len() - 1);
    for length in [section_size, name_length] {
        wasm[length] += u8::try_from(suffix.len()).unwrap();
    }
    wasm.splice(name_end..name_end, *suffix);
    let files = TempTree::new("");
    std::fs::write(files.path("rc.wasm"), wasm).unwrap();
    let component = SpinComponent::new("rc", &files.path("rc.wasm")).route("/...");
    let server = Server::start(&task_of(SpinApp::new("rc").component(component)), PORT);
    assert_eq!(server.body("say+hi"), "ok hi");
}

#[test]
fn the_server_sets_the_spin_headers_and_a_client_cannot_forge_them() {
    let app = SpinApp::new("headers")
        .component(probe("p2", HANDLERS[0]).route("/p2/:user_id/..."))
        .component(probe("p3", HANDLERS[1]).route("/p3/:user_id/..."));
    let server = Server::start(&task_of(app), PORT);
    for name in ["p2", "p3"] {
        let path = |header: &str| format!("{name}/a%20b/rest/?do=request_header+{header}");
        let seen = |header: &str| server.body(&format!("{} -H {header}:forged", path(header)));
        for (header, value) in [
            ("spin-full-url", format!("http://127.0.0.1/{}", path("spin-full-url"))),
            ("spin-path-info", "/rest/".into()),
            ("spin-matched-route", format!("/{name}/:user_id/...")),
            ("spin-raw-component-route", format!("/{name}/:user_id/...")),
            ("spin-component-route", format!("/{name}/:user_id")),
            ("spin-base-path", "/".into()),
            ("spin-path-match-user-id", "a%20b".into()),
            ("spin-own-header", "forged".into()),
        ] {
            assert_eq!(seen(header), format!("ok {value};"), "{header}");
        }
        let client = seen("spin-client-addr");
        assert!(client.starts_with("ok 127.0.0.1:") && !client.contains("forged"), "{client}");
        assert_eq!(["spin-path-match-other", "Spin_Client_Addr"].map(seen), ["ok"; 2]);

        let with_host = |host: &str| server.get(&format!("{name}/1?do=say+hi -H host:{host}"));
        assert_eq!(with_host("shop.example"), "ok hi|200|1.1");
        assert_eq!(with_host(&format!("{name}.spin.internal")), "|400|1.1");
    }
}

#[test]
fn a_component_sees_its_own_files_and_environment_and_those_of_no_other() {
    let data = TempTree::new("allowed/a=shared other/b=hidden");
    let component = |name: &str, handler| {
        probe(name, handler)
            .route(&format!("/{name}"))
            .env(&format!("ONLY_{name}"), "set")
            .file("same.txt", name.as_bytes())
            .file(&format!("{name}/own.txt"), b"own")
    };
    let app = SpinApp::new("files")
        .component(component("p2", HANDLERS[0]))
        .component(component("p3", HANDLERS[1]))
        .component(probe("bare", HANDLERS[0]).route("/bare"));
    let task = task_of(app).flags("--env OF_TASK=secret").mount(data.root(), "/data");
    let server = Server::start(&task.with("fs-allow", "/data/allowed:ro"), PORT);
    for (name, other) in [("p2", "p3"), ("p3", "p2")] {
        let ask = |operation: &str| server.body(&format!("{name}?do={operation}"));
        assert_eq!(ask(&format!("env+ONLY_{name}")), "ok set");
        assert_eq!([&format!("env+ONLY_{other}"), "env+OF_TASK"].map(ask), ["ENOENT"; 2]);
        assert_eq!(ask("read+/same.txt"), format!("ok {name}"));
        assert_eq!(ask(&format!("read+/{name}/own.txt")), "ok own");
        assert_eq!(ask("read+/data/allowed/a"), "ok shared");
        for operation in [
            format!("read+/{other}/own.txt"),
            format!("read+/../{other}/same.txt"),
            format!("read+/.spin/{other}/same.txt"),
            format!("read+/data/../.spin/{other}/same.txt"),
            format!("read+/data/allowed/../../.spin/{other}/same.txt"),
            "read+/data/other/b".into(),
            "write+/same.txt+changed".into(),
            "create+/new".into(),
        ] {
            let answer = ask(&operation);
            assert!(!answer.starts_with("ok"), "{name}: {operation} gave {answer}");
        }
    }
    assert!(!server.body("bare?do=read+/same.txt").starts_with("ok"));
    assert!(!server.body("p2?do=create+/data/allowed/new").starts_with("ok"));
    let denial = json!({ "path": "/data/allowed/new", "verdict": "denied", "component": "p2" });
    records::wait_for(&server.session.id, denial);
}

#[test]
fn a_component_that_cannot_handle_requests_fails_create_by_name() {
    let files = TempTree::new("");
    let redis = r#"(component (instance $i) (export "fermyon:spin/inbound-redis" (instance $i)))"#;
    std::fs::write(files.path("redis.wasm"), wat::parse_str(redis).unwrap()).unwrap();
    for (wasm, cause) in [
        (files.path("redis.wasm"), "it exports `fermyon:spin/inbound-redis`, and no HTTP handler"),
        (paths::guests().join("probe.wasm"), "it is a core module"),
    ] {
        let app = SpinApp::new("old").component(SpinComponent::new("old", &wasm).route("/"));
        task_of(app).assert_refused(&format!("component `old`: {cause}"));
    }
    let wagi = json!({ "route": "/", "component": "cgi", "executor": { "type": "wagi" } });
    let app = SpinApp::new("wagi").component(probe("cgi", HANDLERS[0])).trigger("http", wagi);
    task_of(app).assert_refused("it uses the executor \"wagi\"");
}

//! The variables and the stores that a Spin application's manifest gives each component.

use std::fs;

use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{Server, eventually, node, paths, run};

use crate::redis::{self, config_files, with_config};

fn probe(id: &str) -> SpinComponent {
    SpinComponent::new(id, &paths::guests().join("services-server.wasm"))
}

#[test]
fn each_component_has_only_its_own_variables_and_stores() {
    // The probe's operation is its whole path, so each component gets the paths that it is sent.
    let writer = probe("writer").route("/in+default+add+n").route("/in+scratch+add+n");
    let writer = writer.route("/config+key").store("scratch").store("default");
    let reader = probe("reader").route("/...").store("default").variable("colour", "red");
    let application = SpinApp::new("stores").variable("secret", None);
    let image =
        application.component(writer.variable("key", "{{ secret }}")).component(reader).build();
    let files = config_files(&redis::url());
    let task = with_config(image.task(), &files)
        .flags("--env SPIN_VARIABLE_SECRET=1 --env WASI_CONFIG_a=2");
    let server = Server::start(&task, 80);
    for (path, answer) in [
        ("config+key", "ok [1]"),
        ("all_config", "ok colour=red;"),
        ("in+default+add+n", "ok 1"),
        ("in+default+add+n", "ok 2"),
        ("in+scratch+add+n", "ok 1"),
        ("in+default+load+n", "ok [2]"),
        ("in+scratch+load+n", "ok error: access-denied"),
        ("in+undefined+load+n", "ok error: access-denied"),
        ("spin1_load+0+n", "ok [2]"),
        ("spin1_load+1+n", "ok error: 3"),
    ] {
        assert_eq!(server.body(path), answer, "{path}");
    }
    // No component lists the store in Redis, so not even escaped code has a way to it.
    eventually("no store process runs", || run(["pgrep", "--exact", "wasmlsm-stores"]).status == 1);
    server.stop().assert_stderr_has(
        "wasmlsm: component `reader`: denied the store \"scratch\"; add `key_value_stores = [\"scratch\"]`",
    );
}

#[test]
fn an_undefined_store_or_an_unsupported_setting_fails_create_before_anything_is_compiled() {
    let files = config_files(&redis::url());
    fs::write(files.path("uncompiled.wasm"), b"\0asm\x0d\0\x01\0").unwrap();
    let component = SpinComponent::new("api", &files.path("uncompiled.wasm")).route("/...");
    let image = SpinApp::new("undefined").component(component.store("cache")).build();
    let (task, compiled) = (image.task(), node::cache_entries());
    let cause = "component `api` lists the store \"cache\", which is not defined";
    task.assert_refused(cause);
    with_config(image.task(), &files).assert_refused(cause);
    let line =
        format!("env HOME=/run/services wasmlsm run {} --http-listen 127.0.0.1:8094", image.save());
    let flag = format!(" --runtime-config-file {}", files.path("config.toml").display());
    for line in [line.clone(), line + &flag] {
        run(line.split(' ')).assert_fails_with(cause);
    }

    fs::write(files.path("config.toml"), "[outbound_networking]\nblock_networks = ['private']")
        .unwrap();
    with_config(image.task(), &files).assert_refused("`outbound_networking` is not supported");
    assert_eq!(node::cache_entries(), compiled);
}

//! The enforcement of `dev-deny`.

use serde_json::json;
use wasmlsm_e2e::{Guest, Session, TempTree, records};

use crate::task;

#[test]
fn a_device_is_denied_by_its_number_at_any_path_and_for_that_task_alone() {
    let data = TempTree::new("");
    let with = |denied| {
        let task = task(Guest::Native).mount(data.root(), "/data").with("fs-allow", "/data:*");
        task.with("dev-deny", denied).start()
    };
    let (mut first, mut second) = (with("random; c 1:5 w; b 1:3"), with("c 1:3"));
    first.expect(
        "open /dev/urandom -> EACCES
         mknod /data/alias c 1:9 -> ok
         open /data/alias -> EACCES
         open /dev/zero -> ok
         write /dev/zero x -> EACCES
         write /dev/null x -> ok",
    );
    second.expect("open /data/alias -> ok \n write /dev/zero x -> ok \n open /dev/null -> EACCES");
    Session::on_the_node().expect("open /dev/urandom -> ok \n write /dev/null x -> ok");
    let id = first.id.clone();
    first
        .finish()
        .assert_stderr_has("wasmlsm: denied reading /dev/urandom; `dev-deny=random` forbids it")
        .assert_stderr_has("wasmlsm: denied writing /dev/zero; `dev-deny=c 1:5 w` forbids it");
    assert_eq!(records::count(&id, json!({ "rule": "dev-deny=random", "layer": "bpf" })), 2);
}

#[test]
fn a_wasm_guest_is_denied_a_device_too() {
    for guest in Guest::WASM {
        let mut probe = task(guest).with("dev-deny", "random").start();
        probe.expect("open /dev/urandom -> EACCES \n open /dev/zero -> ok");
        probe.finish().assert_stderr_has("`dev-deny=random` forbids it");
    }
}

/// No driver has the major number 240, so an open that every rule allows fails with `ENXIO`.
#[test]
fn the_device_rules_of_the_spec_still_apply() {
    let open = |flags, denied| {
        let data = TempTree::new("");
        let task = task(Guest::Native).flags(flags).mount(data.root(), "/data");
        wasmlsm_e2e::run_ok(&format!("mknod {} c 240 0", data.path("node").display()));
        task.with("fs-allow", "/data:*").with("dev-deny", denied).start().request("open /data/node")
    };
    assert_eq!(open("", "random"), "EPERM");
    assert_eq!(open("--privileged", "c 240:*"), "EACCES");
    assert_eq!(open("--privileged", "random"), "No such device or address");
}

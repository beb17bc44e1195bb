//! `wasmlsm run` and `wasmlsm check` with the archive of a Spin image.

use std::fs;
use std::process::Stdio;

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use wasmlsm_e2e::spin::SpinApp;
use wasmlsm_e2e::{TempTree, command, eventually, node, paths, run, run_ok};

use crate::images::{check_two_components, two_components};
use crate::probe;

/// Serves `archive` on port 3000 as user 1000 while `check` runs, and then checks that no file of
/// the application is left.
fn while_running(archive: &str, flags: &[&str], check: impl FnOnce(&dyn Fn(&str) -> String)) {
    let home = TempTree::new("tmp/");
    fs::copy(paths::programs().join("wasmlsm"), home.path("wasmlsm")).unwrap();
    let root = home.root().display();
    run_ok(&format!("chown -R 1000:1000 {root}"));
    let line = format!(
        "setpriv --reuid 1000 --regid 1000 --clear-groups env HOME={root} TMPDIR={root}/tmp \
         {root}/wasmlsm run {archive}"
    );
    let mut command = command(line.split(' ').chain(flags.iter().copied()));
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let curl = |path: &str| run(["curl", "-sS", "--path-as-is", &format!("127.0.0.1:3000/{path}")]);
    eventually("the application listens", || {
        assert_eq!(child.try_wait().unwrap(), None);
        curl("say+ready").status == 0
    });
    check(&|path| curl(path).stdout);
    rustix::process::kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    child.wait().unwrap();
    assert_eq!(fs::read_dir(home.path("tmp")).unwrap().count(), 0);
}

#[test]
fn an_archive_that_ctr_exports_runs_without_root() {
    let name = two_components("exported").bundled().build().import();
    // Without `--local`, ctr 2 can exit before it has written the end of the archive.
    run_ok(&format!("ctr image export --local /run/exported.tar {name}"));
    assert_eq!(run_ok("wasmlsm check /run/exported.tar").matches("asks for").count(), 1);
    let flags = ["--env", "SPIN_HTTP_LISTEN_ADDR=127.0.0.1:3000", "--env", "OF_TASK=1"];
    while_running("/run/exported.tar", &flags, |get| check_two_components(get));
    run("wasmlsm run /run/exported.tar --env SPIN_HTTP_LISTEN_ADDR=".split(' '))
        .assert_fails_with("add `--http-listen");
}

#[test]
fn outside_a_container_the_list_narrows_the_flags_and_grants_if_it_is_accepted() {
    let component = probe("app").route("/...").allow_host("http://127.0.0.1:1001");
    let archive = SpinApp::new("flags").component(component).build().save();
    for (flag, value, listed) in [
        ("--image-policy", "ignore", "EACCES"),
        ("--image-policy", "accept", "ECONNREFUSED"),
        ("--net-allow", "connect tcp *:*", "ECONNREFUSED"),
    ] {
        while_running(&archive, &["--http-listen", "127.0.0.1:3000", flag, value], |get| {
            let answers = [1001, 1002].map(|port| get(&format!("get+http+127.0.0.1:{port}")));
            assert_eq!(answers, [listed, "EACCES"], "{flag} {value}");
        });
    }
}

#[test]
fn a_directory_is_refused_if_it_has_every_components_files_or_the_name_of_their_root() {
    let component = probe("app").route("/...").file("own", "mine");
    let archive = SpinApp::new("directories").component(component).build().save();
    let tree = TempTree::new("tmp/ data/");
    let root = tree.root().display();
    let run_with =
        |flag: &str| run(format!("env TMPDIR={root}/tmp wasmlsm run {archive} {flag}").split(' '));
    run_with(&format!("--dir {root}")).assert_fails_with("contains the files of every component");
    for name in ["/", "."] {
        run_with(&format!("--mapdir {root}/data::{name}")).assert_fails_with("has its own files");
    }
    // This directory is accepted, so the run gets as far as the missing address.
    run_with(&format!("--dir {root}/data")).assert_fails_with("add `--http-listen");
}

#[test]
fn check_prints_what_each_component_asks_for() {
    let api = probe("api").route("/api/...").store("default").variable("token", "{{ token }}");
    let api = api.allow_host("https://{{ host }}").allow_host("https://{{ token }}.example.com");
    let archive = SpinApp::new("shop\nallow: all")
        .variable("host", Some("api.example.com"))
        .variable("token", Some("hunter2"))
        .variable("user", None)
        .edit(|locked| locked["variables"]["token"]["secret"] = true.into())
        .component(api)
        .component(probe("site").route("/").file("index.html", "hello"))
        .build();
    let path = "/run/shop.tar";
    archive.archive(path);
    let expected = r#"is the Spin application shop\u000aallow: all.
# variable host (optional): SPIN_VARIABLE_HOST
# variable token (optional, secret): SPIN_VARIABLE_TOKEN
# variable user (required): SPIN_VARIABLE_USER
# component api (0 files)
#   routes: /api/...
#   allowed_outbound_hosts: https://{{ host }}, https://{{ token }}.example.com
#   key_value_stores: default
#   variables: token
# component site (1 file)
#   routes: /
#   allowed_outbound_hosts: none
"#;
    let report = run_ok(&format!("wasmlsm check {path}"));
    assert!(report.contains(expected) && !report.contains("hunter2"), "{report}");
    fs::write("/run/shop.yaml", report).unwrap();
    assert_eq!(run_ok("wasmlsm check /run/shop.yaml"), "ok: 1 allow and 0 deny rules");

    let report: Value =
        serde_json::from_str(&run_ok(&format!("wasmlsm check --json {path}"))).unwrap();
    let image = &report["images"][0];
    assert_eq!(image["spin"]["components"][0]["key_value_stores"], json!(["default"]));
    assert_eq!(image["policy"]["allow"]["net"], json!(["connect tcp api.example.com:443"]));

    let _config = node::configure(&[("config.toml", "ceiling = 'none'")]);
    run(["wasmlsm", "check", path]).assert_fails_with("above this node's ceiling");
}

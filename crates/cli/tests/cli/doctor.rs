//! `wasmlsm doctor`, run with a PATH on which containerd and the shim are missing or broken.

use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::Value;

use crate::{run, temp_dir_with};

fn check_named<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

#[test]
fn each_problem_comes_with_its_remedy() {
    let path = temp_dir_with(&[]);
    let doctor = |flags: &[&str]| {
        run(Command::new(env!("CARGO_BIN_EXE_wasmlsm"))
            .arg("doctor")
            .args(flags)
            .env("PATH", path.path()))
    };
    let result = doctor(&["--json"]);
    let report: Value = serde_json::from_str(&result.stdout).unwrap();
    assert_eq!((result.status, &report["ok"]), (1, &false.into()));
    assert_eq!(check_named(&report, "shim")["status"], "error");
    for check in report["checks"].as_array().unwrap() {
        assert_eq!(check["status"] == "ok", check["remedy"].is_null(), "{check}");
    }
    assert!(doctor(&[]).stdout.contains("remedy: run `wasmlsm install"));

    symlink("/bin/false", path.path().join("containerd-shim-wasmlsm-v1")).unwrap();
    symlink("/bin/false", path.path().join("containerd")).unwrap();
    let report: Value = serde_json::from_str(&doctor(&["--json"]).stdout).unwrap();
    for check in ["shim", "containerd"].map(|name| check_named(&report, name)) {
        assert_eq!(check["status"], "error");
        let found = check["found"].as_str().unwrap();
        assert!(found.ends_with("does not run (exit status: 1)"), "{found}");
    }
}

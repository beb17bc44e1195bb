//! `wasmlsm check` on modules, as real toolchains build them.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{run, temp_dir_with, wasmlsm};

const COUNTER: &str = "_Atomic int count; void _start(void) { count++; }";

fn clang(directory: &Path, flags: &str) {
    let mut clang = Command::new("clang");
    clang.args(["--target=wasm32-wasi", "-nostdlib", "app.c", "-o", "app.wasm"]);
    run(clang.args(flags.split_whitespace()).current_dir(directory)).ok();
}

#[test]
fn a_module_with_threads_is_unsupported_and_the_same_source_without_them_passes() {
    let directory = temp_dir_with(&[("app.c", COUNTER)]);
    let check = || wasmlsm(directory.path(), &["check", "app.wasm"]);
    clang(directory.path(), "");
    assert_eq!(check().ok(), "ok: wasmlsm supports all that app.wasm imports and uses\n");
    clang(directory.path(), "-matomics");
    check().fails("error: app.wasm: it uses the proposal `threads`");
    clang(directory.path(), "-pthread -Wl,--import-memory,--shared-memory,--max-memory=1048576");
    let output = check();
    output.fails("shared memory").fails("`env::memory`").fails("help: build it without threads");
    assert!(!output.stderr.contains("valid"), "{output:?}");
}

#[test]
fn each_import_of_a_go_program_for_javascript_is_listed_with_the_target_to_use() {
    let directory = temp_dir_with(&[("main.go", "package main\nfunc main() {}")]);
    let mut go = Command::new("go");
    go.args(["build", "-o", "app", "main.go"]).envs([("GOOS", "js"), ("GOARCH", "wasm")]);
    run(go.current_dir(directory.path())).ok();
    let output = wasmlsm(directory.path(), &["check", "app"]);
    output.fails("runtime.wasmExit`").fails("runtime.wasmWrite`").fails("`GOOS=wasip1`");
}

#[test]
fn a_module_is_checked_from_stdin_and_as_json() {
    let text = r#"(module (import "env" "a" (func)) (import "env" "b" (func)))"#;
    let directory = temp_dir_with(&[("APP.WAT", text), ("page.wasm", "<html>")]);
    let output = wasmlsm(directory.path(), &["check", "--json", "APP.WAT"]);
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((output.status, &report["ok"]), (1, &false.into()));
    assert_eq!(report["errors"][0]["kind"], "missing-import");
    assert_eq!(report["errors"][0]["names"], Value::from(["env::a", "env::b"]));

    let binary = directory.path().join("binary");
    fs::write(&binary, wat::parse_str(text).unwrap()).unwrap();
    let mut piped = Command::new(env!("CARGO_BIN_EXE_wasmlsm"));
    run(piped.args(["check", "-"]).stdin(File::open(binary).unwrap())).fails("`env::a`, `env::b`");
    wasmlsm(directory.path(), &["check", "page.wasm"]).fails("it is not valid WebAssembly");
    wasmlsm(directory.path(), &["check", "absent.wasm"]).fails("cannot check absent.wasm: No such");
}

//! Small guests that run through the sandbox: their denials, entrypoints and exit statuses.

use std::path::Path;
use std::sync::Arc;

use containerd_shim_wasm::sandbox::Sandbox;
use containerd_shim_wasm::sandbox::context::{Entrypoint, RuntimeContext, Source};
use tempfile::NamedTempFile;
use wasmlsm_policy::{FileKind, Preopen, Rights, When};

use super::fixture::{Fixture, GateConfig, block_on, policy};
use crate::{Code, GuestContext, TRAP_STATUS, TlsRoots, WasmSandbox};

/// `EACCES` in WASI 0.1.
const ACCES: i32 = 2;

/// Each export opens `secret/key` for reading, and exits with the resulting errno.
const OPENING_MODULE: &str = r#"(module
    (import "wasi_snapshot_preview1" "path_open"
        (func $path_open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "proc_exit" (func $proc_exit (param i32)))
    (memory (export "memory") 1)
    (data (i32.const 16) "secret/key")
    (func $open
        (call $proc_exit (call $path_open (i32.const 3) (i32.const 1) (i32.const 16) (i32.const 10)
            (i32.const 0) (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 0))))
    (func $recurse (param $depth i32)
        (if (local.get $depth)
            (then (call $recurse (i32.sub (local.get $depth) (i32.const 1))))
            (else (call $open))))
    (func $check_login (export "check_login") (call $recurse (i32.const 100)))
    (func $render (export "render") (call $open)))"#;

/// `run` opens `secret/key` for reading. It fails if it gets `access`, and traps on any other error.
const OPENING_COMPONENT: &str = r#"(component
    (import "wasi:filesystem/types@0.2.0" (instance $types
        (export "descriptor" (type $fd (sub resource)))
        (type $path-flags' (flags "symlink-follow"))
        (export "path-flags" (type $path-flags (eq $path-flags')))
        (type $open-flags' (flags "create" "directory" "exclusive" "truncate"))
        (export "open-flags" (type $open-flags (eq $open-flags')))
        (type $flags' (flags "read" "write" "file-integrity-sync" "data-integrity-sync"
            "requested-write-sync" "mutate-directory"))
        (export "descriptor-flags" (type $flags (eq $flags')))
        (type $error' (enum "access" "would-block" "already" "bad-descriptor" "busy" "deadlock"
            "quota" "exist" "file-too-large" "illegal-byte-sequence" "in-progress" "interrupted"
            "invalid" "io" "is-directory" "loop" "too-many-links" "message-size" "name-too-long"
            "no-device" "no-entry" "no-lock" "insufficient-memory" "insufficient-space"
            "not-directory" "not-empty" "not-recoverable" "unsupported" "no-tty" "no-such-device"
            "overflow" "not-permitted" "pipe" "read-only" "invalid-seek" "text-file-busy"
            "cross-device"))
        (export "error-code" (type $error (eq $error')))
        (export "[method]descriptor.open-at" (func (param "self" (borrow $fd))
            (param "path-flags" $path-flags) (param "path" string) (param "open-flags" $open-flags)
            (param "flags" $flags) (result (result (own $fd) (error $error)))))))
    (alias export $types "descriptor" (type $descriptor))
    (import "wasi:filesystem/preopens@0.2.0" (instance $preopens
        (export "descriptor" (type $fd (eq $descriptor)))
        (export "get-directories" (func (result (list (tuple (own $fd) string)))))))
    (core module $libc
        (memory (export "memory") 1)
        (global $next (mut i32) (i32.const 0))
        (func (export "realloc") (param i32 i32 i32 i32) (result i32)
            (global.set $next (i32.add (global.get $next) (i32.const 1024)))
            (global.get $next)))
    (core instance $libc (instantiate $libc))
    (alias core export $libc "memory" (core memory $memory))
    (alias core export $libc "realloc" (core func $realloc))
    (core func $directories
        (canon lower (func $preopens "get-directories") (memory $memory) (realloc $realloc)))
    (core func $open (canon lower (func $types "[method]descriptor.open-at") (memory $memory)))
    (core module $main
        (import "libc" "memory" (memory 1))
        (import "wasi" "directories" (func $directories (param i32)))
        (import "wasi" "open" (func $open (param i32 i32 i32 i32 i32 i32 i32)))
        (data (i32.const 16) "secret/key")
        (func (export "run") (result i32)
            (call $directories (i32.const 0))
            (call $open (i32.load (i32.load (i32.const 0))) (i32.const 1) (i32.const 16)
                (i32.const 10) (i32.const 0) (i32.const 1) (i32.const 8))
            (if (i32.mul (i32.load8_u (i32.const 8)) (i32.load8_u (i32.const 12))) (then unreachable))
            (i32.load8_u (i32.const 8))))
    (core instance $main (instantiate $main (with "libc" (instance $libc))
        (with "wasi" (instance (export "directories" (func $directories)) (export "open" (func $open))))))
    (func (export "run") (result (result)) (canon lift (core func $main "run"))))"#;

/// An entrypoint that names this function, with no arguments and no environment.
pub(super) struct Invocation(pub &'static str);

impl RuntimeContext for Invocation {
    fn args(&self) -> &[String] {
        &[]
    }

    fn envs(&self) -> &[String] {
        &[]
    }

    fn entrypoint(&self) -> Entrypoint<'_> {
        let source = Source::File("guest.wasm".into());
        Entrypoint { func: self.0.into(), name: None, arg0: None, source }
    }
}

/// Compiles, serializes and maps `wat` as a task does, and gives it the tree as `/`.
fn sandbox(tree: &Fixture, wat: &str, config: GateConfig) -> WasmSandbox {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, Code::compile(wat.as_bytes()).unwrap().serialize().unwrap()).unwrap();
    // SAFETY: the file contains the output of `serialize`, and nothing changes it.
    let (code, functions) = unsafe { Code::map_for(file.path(), &config.policy) }.unwrap();
    WasmSandbox::new(code, guest_context(tree, GateConfig { functions, ..config }), None)
}

/// The surroundings of a guest that has the tree as `/`.
pub(super) fn guest_context(tree: &Fixture, config: GateConfig) -> GuestContext {
    GuestContext {
        gate: Arc::new(tree.gate(config)),
        preopens: vec![Preopen::new(Path::new("/"), &tree.root)],
        cwd: "/".into(),
        roots: TlsRoots::default(),
    }
}

fn run(sandbox: &WasmSandbox, function: &'static str) -> i32 {
    #[expect(clippy::disallowed_methods, reason = "these tests show what the gate does by itself")]
    let status = block_on(sandbox.run_wasi(&Invocation(function)));
    status.unwrap()
}

#[test]
fn modules_and_components_open_a_file_only_if_a_rule_allows_it() {
    let unstable = OPENING_MODULE.replace("wasi_snapshot_preview1", "wasi_unstable");
    for (wat, function, denied) in [
        (OPENING_MODULE, "render", ACCES),
        (&unstable, "render", ACCES),
        (OPENING_COMPONENT, "run", 1),
    ] {
        for (allowed, status, events) in [("secret", 0, 0), ("public", denied, 1)] {
            let tree = Fixture::new();
            let files = tree.allow(&[(allowed, Rights::RO)]);
            let sandbox = sandbox(&tree, wat, GateConfig { files, ..GateConfig::default() });
            assert_eq!((run(&sandbox, function), tree.events().len()), (status, events));
        }
    }
}

#[test]
fn a_function_rule_applies_at_any_depth_and_a_denial_names_the_programs_function() {
    let tree = Fixture::new();
    let policy = policy(r#"functions: {check_login: {fs: ["/secret:R"]}}"#);
    let mut config = GateConfig { policy, ..GateConfig::default() };
    let secret = tree.path("secret");
    config.files.allow_when(&secret, FileKind::Dir, Rights::READ, When::Function(0), "rule");
    let sandbox = sandbox(&tree, OPENING_MODULE, config);
    assert_eq!(run(&sandbox, "check_login"), 0);
    assert_eq!(run(&sandbox, "render"), ACCES);
    // The innermost function is `open`, which counts as the C library's.
    assert_eq!(tree.events()[0].function.as_deref(), Some("render"));
}

#[test]
fn wasi_unstable_keeps_its_own_constants() {
    // It seeks to the end of the file, which is `whence` 1 here and 2 in WASI 0.1.
    let wat = r#"(module
        (import "wasi_unstable" "path_open"
            (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
        (import "wasi_unstable" "fd_seek" (func $seek (param i32 i64 i32 i32) (result i32)))
        (import "wasi_unstable" "proc_exit" (func $exit (param i32)))
        (memory (export "memory") 1)
        (data (i32.const 16) "public/file")
        (func (export "_start")
            (drop (call $open (i32.const 3) (i32.const 1) (i32.const 16) (i32.const 11)
                (i32.const 0) (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 0)))
            (drop (call $seek (i32.load (i32.const 0)) (i64.const 0) (i32.const 1) (i32.const 8)))
            (call $exit (i32.load (i32.const 8)))))"#;
    let tree = Fixture::new();
    let files = tree.allow(&[("public", Rights::RO)]);
    let sandbox = sandbox(&tree, wat, GateConfig { files, ..GateConfig::default() });
    assert_eq!(usize::try_from(run(&sandbox, "_start")), Ok("content".len()));
}

#[test]
fn wasi_unstable_keeps_its_own_file_status_through_an_absolute_symlink() {
    // The size is at offset 24 here, and at offset 32 in WASI 0.1.
    let wat = r#"(module
        (import "wasi_unstable" "path_filestat_get"
            (func $stat (param i32 i32 i32 i32 i32) (result i32)))
        (import "wasi_unstable" "proc_exit" (func $exit (param i32)))
        (memory (export "memory") 1)
        (data (i32.const 100) "alias")
        (func (export "_start")
            (drop (call $stat (i32.const 3) (i32.const 1) (i32.const 100) (i32.const 5) (i32.const 0)))
            (call $exit (i32.load (i32.const 24)))))"#;
    let tree = Fixture::new();
    std::os::unix::fs::symlink(tree.path("public/file"), tree.path("alias")).unwrap();
    let sandbox = sandbox(&tree, wat, GateConfig::default());
    assert_eq!(usize::try_from(run(&sandbox, "_start")), Ok("content".len()));
}

#[test]
fn wasm_stack_sets_how_deep_a_guest_recurses_and_function_rules_reach_that_deep() {
    let deep = "(func $deep (param i32) (if (local.get 0)
        (then (call $deep (i32.sub (local.get 0) (i32.const 1)))) (else (call $render))))";
    let wat = format!(
        r#"{} {deep} (func $outer (export "outer") (call $deep (i32.const 100000)))
            (func (export "other") (call $deep (i32.const 100000))))"#,
        OPENING_MODULE.strip_suffix(')').unwrap()
    );
    let statuses = |wasm_stack| {
        let tree = Fixture::new();
        let mut policy = policy(r#"functions: {outer: {fs: ["/secret:R"]}}"#);
        policy.wasm_stack = wasm_stack;
        let mut config = GateConfig { policy, ..GateConfig::default() };
        let secret = tree.path("secret");
        config.files.allow_when(&secret, FileKind::Dir, Rights::READ, When::Function(0), "rule");
        let sandbox = sandbox(&tree, &wat, config);
        ["outer", "other"].map(|function| run(&sandbox, function))
    };
    assert_eq!(statuses(None), [TRAP_STATUS; 2]);
    assert_eq!(statuses(Some(16 << 20)), [0, ACCES]);
}

#[test]
fn the_exit_status_is_that_of_a_native_program() {
    let wat = r#"(module
        (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
        (func (export "return"))
        (func (export "exit-200") (call $exit (i32.const 200)))
        (func (export "exit-minus-1") (call $exit (i32.const -1)))
        (func (export "trap") unreachable))"#;
    let tree = Fixture::new();
    let sandbox = sandbox(&tree, wat, GateConfig::default());
    let statuses = ["return", "exit-200", "exit-minus-1", "trap"].map(|name| run(&sandbox, name));
    assert_eq!(statuses, [0, 200, 255, TRAP_STATUS]);
}

#[test]
fn initialize_runs_once_before_any_export_except_start() {
    let wat = r#"(module
        (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
        (global $runs (mut i32) (i32.const 0))
        (func (export "_initialize")
            (if (global.get $runs) (then unreachable))
            (global.set $runs (i32.const 1)))
        (func (export "_start") (export "work") (call $exit (global.get $runs))))"#;
    let tree = Fixture::new();
    let sandbox = sandbox(&tree, wat, GateConfig::default());
    assert_eq!(["work", "_start", "_initialize"].map(|name| run(&sandbox, name)), [1, 0, 0]);
}

#[test]
fn an_entrypoint_that_cannot_be_called_is_refused_with_the_alternatives() {
    let wat = r#"(module (func (export "work")) (func (export "add") (param i32)))"#;
    let tree = Fixture::new();
    let sandbox = sandbox(&tree, wat, GateConfig::default());
    let check = |function| block_on(sandbox.can_handle(&Invocation(function)));
    assert!(check("work").is_ok());
    for function in ["_start", "add"] {
        assert!(check(function).unwrap_err().to_string().ends_with("after `#`: work"));
    }
}

#[test]
fn only_the_outer_components_handler_export_makes_a_server() {
    let export =
        r#"(instance $handler) (export "wasi:http/incoming-handler@0.2.0" (instance $handler))"#;
    let compile = |body: &str| Code::compile(format!("(component {body})").as_bytes()).unwrap();
    assert!(compile(export).serves_http(&Invocation("_start")));
    assert!(!compile(export).serves_http(&Invocation("work")));
    assert!(!compile(&format!("(component {export})")).serves_http(&Invocation("_start")));
}

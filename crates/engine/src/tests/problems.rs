//! Finding all the reasons why a module or a component cannot run.

use crate::ProblemKind::{
    self, ImportType, ImportVersion, Invalid, MissingImport, Proposal, Unsupported,
};
use crate::{Code, Problem, problems};

/// Returns each problem's kind and names, and checks that compiling gives the same verdict.
fn found(bytes: impl AsRef<[u8]>) -> Vec<(ProblemKind, String)> {
    let problems = problems::find(bytes.as_ref()).unwrap();
    let error = Code::compile(bytes.as_ref()).err().map(|error| error.to_string());
    assert_eq!(error.unwrap_or_default(), Problem::summary(&problems));
    problems.iter().map(|problem| (problem.kind, problem.names.join(" "))).collect()
}

#[track_caller]
fn assert_found(bytes: impl AsRef<[u8]>, expected: &[(ProblemKind, &str)]) {
    let expected: Vec<_> = expected.iter().map(|(kind, names)| (*kind, (*names).into())).collect();
    assert_eq!(found(bytes), expected);
}

#[test]
fn every_import_and_proposal_of_a_module_is_listed_at_once() {
    let module = r#"(module
        (import "env" "a" (func))
        (import "wasi_snapshot_preview1" "proc_exit" (func (param i32)))
        (import "wasi_snapshot_preview1" "fd_close" (func (param i64) (result i32)))
        (import "wasi_snapshot_preview1" "fd_sync" (global i32))
        (import "wasi_unstable" "sched_yield" (func (result i32)))
        (import "wasi_snapshot_preview2" "fd_close" (func))
        (import "wasi" "thread-spawn" (func (param i32) (result i32)))
        (memory 1 1 shared) (memory 1 (pagesize 1))
        (func try catch_all end))"#;
    assert_found(
        module,
        &[
            (Proposal, "threads"),
            (Proposal, "custom-page-sizes"),
            (Proposal, "legacy-exceptions"),
            (MissingImport, "env::a wasi_snapshot_preview2::fd_close"),
            (MissingImport, "wasi::thread-spawn"),
            (ImportType, "wasi_snapshot_preview1::fd_close"),
            (ImportType, "wasi_snapshot_preview1::fd_sync"),
        ],
    );
}

#[test]
fn every_import_and_proposal_of_a_component_is_listed_at_once() {
    let component = r#"(component
        (core module (memory 1 1 shared))
        (import "wasi:io/poll@0.2.0" (instance $poll (export "pollable" (type (sub resource)))))
        (alias export $poll "pollable" (type $pollable))
        (import "wasi:blobstore/types@0.2.0-draft" (instance
            (export "bucket" (type (sub resource))) (export "open" (func async))))
        (import "wasi:clocks/monotonic-clock@0.2.3" (instance
            (export "pollable" (type $same (eq $pollable)))
            (export "subscribe-duration" (func (param "when" u64) (result (own $same))))
            (export "now" (func (result string)))
            (export "rewind" (func))
            (export "resolution" (func (result u64)))))
        (import "wasi:random/random@0.3.0" (instance (export "get-random-u64" (func (result u8)))))
        (import "wasi:cli/exit@0.2.0-rc-2023-11-10" (instance (export "exit" (func))))
        (import "wasi:cli/stdout@0.4.0" (instance (export "get-stdout" (func))))
        (import "only:types/here" (instance))
        (import "log" (func (param "cause" error-context)))
        (import "plugin" (core module)))"#;
    assert_found(
        component,
        &[
            (Proposal, "threads"),
            (Proposal, "component-model-error-context"),
            (
                MissingImport,
                "log plugin wasi:blobstore/types@0.2.0-draft wasi:clocks/monotonic-clock@0.2.3#rewind",
            ),
            (ImportVersion, "wasi:cli/exit@0.2.0-rc-2023-11-10 wasi:cli/stdout@0.4.0"),
            (ImportType, "wasi:clocks/monotonic-clock@0.2.3#now"),
            (ImportType, "wasi:random/random@0.3.0#get-random-u64"),
        ],
    );
}

#[test]
fn an_import_that_follows_instantiated_code_is_found() {
    let component = r#"(component (core module $m (func (export "f"))) (core instance (instantiate $m))
        (component (import "inner" (func))) (import "late" (func)))"#;
    assert_found(component, &[(MissingImport, "late")]);
}

#[test]
fn standard_proposals_and_any_patch_release_of_wasi_are_no_problem() {
    for text in [
        "\u{feff}(module)\r\n",
        "(module (memory 1) (memory i64 1) (tag) (type (struct)) (func (try_table) (return_call 0)))",
        r#"(component (import "wasi:random/random@0.2.99" (instance (export "get-random-u64" (func (result u64))))))"#,
    ] {
        assert_found(text, &[]);
    }
}

#[test]
fn only_what_no_proposal_allows_is_called_invalid() {
    assert_found(
        "(module (memory 1) (func (drop (i32.atomic.load (i32.const 0)))))",
        &[(Proposal, "threads")],
    );
    assert_found("(module (type (func)) (type (cont 0)))", &[(Proposal, "stack-switching")]);
    assert_found(
        format!("(module (func (local {})))", "i32 ".repeat(50_001)),
        &[(Unsupported, "")],
    );
    assert_found(b"\0asm\x0c\0\x01\0", &[(Unsupported, "")]);
    assert_found("(module (memory 1 1 shared) (func (result i32)))", &[(Invalid, "")]);
    assert_found("", &[(Invalid, "")]);
    let component =
        wat::parse_str(r#"(component (core module (func)) (import "f" (func)))"#).unwrap();
    for length in [7, 12, 20, component.len() - 1] {
        assert_found(&component[..length], &[(Invalid, "")]);
    }
}

#[test]
fn names_from_a_module_are_printable_and_a_very_long_list_says_where_the_rest_is() {
    let imports = (0..5_000).map(|index| format!(r#"(import "\1b[2J" "f{index}" (func))"#));
    let module = format!("(module {})", imports.collect::<String>());
    let problems = problems::find(module.as_bytes()).unwrap();
    assert_eq!(problems[0].names.len(), 5_000);
    let summary = Problem::summary(&problems);
    assert!(summary.contains(r"`\u001b[2J::f0`") && summary.ends_with("lists the rest)"));
}

#[test]
fn the_last_release_candidate_of_wasi_0_3_links_where_its_types_agree() {
    let component = r#"(component
        (import "wasi:random/random@0.3.0" (instance (export "get-random-u64" (func (result u64)))))
        (import "wasi:random/random@0.3.0-rc-2026-03-15" (instance
            (export "get-random-u64" (func (result u64)))))
        (import "wasi:cli/exit@0.3.0-rc-2026-03-15" (instance (export "exit" (func))))
        (import "wasi:random/random@0.3.0-rc-2025-09-16" (instance
            (export "get-random-u64" (func (result u64))))))"#;
    assert_found(
        component,
        &[
            (ImportVersion, "wasi:random/random@0.3.0-rc-2025-09-16"),
            (ImportType, "wasi:cli/exit@0.3.0-rc-2026-03-15#exit"),
        ],
    );
}

#[test]
fn a_service_is_checked_against_the_type_that_the_component_expects() {
    let component = r#"(component
        (import "wasi:config/store@0.2.0-rc.1" (instance (export "get" (func (result u8)))))
        (import "wasi:keyvalue/store@0.1.0" (instance (export "open" (func))))
        (import "fermyon:spin/mqtt@2.0.0" (instance (export "open" (func async (result u8))))))"#;
    assert_found(
        component,
        &[
            (MissingImport, "wasi:keyvalue/store@0.1.0"),
            (ImportType, "wasi:config/store@0.2.0-rc.1#get"),
        ],
    );
}

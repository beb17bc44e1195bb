//! The limits on policy input. Each command runs with CPU and memory limits, and must refuse input
//! that exceeds a policy limit while accepting input that is within it.

use std::process::Command;

use crate::{CommandOutput, run, temp_dir_with};

/// Runs `wasmlsm` on a file under `prlimit`. The limits are generous: they only stop a run whose
/// cost has exploded, and do not measure speed.
fn run_with_rlimits(name: &str, text: &str, arguments: &[&str]) -> CommandOutput {
    let files = temp_dir_with(&[(name, text)]);
    let mut command = Command::new("prlimit");
    command.args(["--cpu=60", "--data=1073741824", env!("CARGO_BIN_EXE_wasmlsm")]);
    run(command.args(arguments).arg(name).current_dir(&files))
}

fn with_rules(count: usize, rule: impl Fn(usize) -> String) -> String {
    format!(
        "allow:\n  fs:\n{}",
        String::from_iter((0..count).map(|number| format!("    - {}\n", rule(number))))
    )
}

#[test]
fn the_size_of_a_document_and_its_number_of_rules_are_limited() {
    let rule = |number| format!("/data/{number}:rw");
    assert_eq!(
        run_with_rlimits("p.yaml", &with_rules(50_000, rule), &["check"]).ok(),
        "ok: 50000 allow and 0 deny rules\n"
    );
    run_with_rlimits("p.yaml", &with_rules(50_001, rule), &["check"])
        .fails("a task may have 50000");
    run_with_rlimits("p.yaml", &"# padding\n".repeat(420_000), &["check"]).fails("over 4 MiB");
    run_with_rlimits("p.yaml", &with_rules(1, |_| format!("{}:R", "/a".repeat(2048))), &["check"])
        .fails("4095");
}

#[test]
fn deep_nesting_and_yaml_alias_bombs_are_refused() {
    let mut billion_laughs = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        billion_laughs +=
            &format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(10));
    }
    let long = format!(
        "name: &a '{}'\nallow: {{fs: [{}]}}",
        "/a:R;".repeat(200_000),
        "*a, ".repeat(10_000)
    );
    for (name, text) in [
        ("p.yaml", "[".repeat(1 << 20)),
        ("p.yaml", "- ".repeat(1 << 20)),
        ("p.toml", format!("a = {}", "[".repeat(1 << 20))),
        ("p.toml", format!("{}a = 1", "a.".repeat(1 << 20))),
        ("p.yaml", billion_laughs),
        ("p.yaml", long),
    ] {
        for command in [&["check"][..], &["convert", "--from", "bpfcontain"]] {
            assert!(
                run_with_rlimits(name, &text, command).fails("error: ").stderr.len() < 1 << 16,
                "{:.40}",
                text
            );
        }
    }
    let modest = "allow: {fs: &both ['/a:R']}\naudit: {fs: *both}";
    run_with_rlimits("p.yaml", modest, &["check"]).ok();
}

#[test]
fn a_document_with_very_many_errors_gets_a_short_report() {
    let report = run_with_rlimits(
        "p.yaml",
        &with_rules(100_000, |number| format!("/{number}:Q")),
        &["check"],
    );
    assert!(report.fails("unknown flag `Q`").stderr.len() < 1 << 16);
}

#[test]
fn variables_that_expand_to_too_many_paths_are_refused() {
    let text = format!(
        r#"{{"variable": [{{"name": "v", "literal": ["a", "b"]}}], "pathBeneath": [{{"allowedAccess": "read_file", "parent": "/{}"}}]}}"#,
        "${v}".repeat(60)
    );
    run_with_rlimits("p.json", &text, &["convert", "--from", "landlockconfig"])
        .fails("too many paths");
}

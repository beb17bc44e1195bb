//! Policies and configurations as editors and shells save them, with other encodings, line endings
//! and spellings. Each must give the same result as the clean file, or an error that names the
//! cause.

use std::fs;

use crate::{CommandOutput, temp_dir_with, wasmlsm};

const POLICY: &str = "allow:\n  fs:\n    - /srv/my café:ro\n  net:\n    - connect tcp *:443\n";
const CONFIG: &str = "default-policy = \"site\"\n[logs]\ndir = \"/var/log/my café\"\n";

/// Returns `text` in several encodings that an editor or a shell may produce.
fn encodings(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}# Notes\n{text}\n\n").replace('\n', " \r\n");
    let wide = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect();
    vec![wide(u16::to_le_bytes), wide(u16::to_be_bytes), text.trim_end().into(), windows.into()]
}

/// Runs `explain` for a task with no rule annotations, on a node with this configuration and
/// default policy.
fn explain_on_node(config: &[u8], policy: &[u8]) -> CommandOutput {
    let files = temp_dir_with(&[]);
    fs::write(files.path().join("config.toml"), config).unwrap();
    fs::write(files.path().join("site.yaml"), policy).unwrap();
    wasmlsm(
        files.path(),
        &["explain", "-a", "bpf=off", "--config", "config.toml", "--policies", "."],
    )
}

#[test]
fn every_encoding_and_spelling_gives_the_same_result_as_the_clean_file() {
    let clean = explain_on_node(CONFIG.as_bytes(), POLICY.as_bytes());
    assert!(clean.ok().contains("/srv/my café:ro") && clean.ok().contains("*:443"));
    let spellings = [
        format!("---\n{POLICY}...\n"),
        "allow:\n  fs: /srv/my café:ro # one rule\n  net:\tconnect\ttcp *:443".into(),
        "{\n\t\"allow\": {\n\t\t\"fs\": \"/srv/my caf\\u00e9:ro\",\n\t\t\"net\": [\"connect tcp *:443\"]\n\t}\n}".into(),
    ];
    for policy in encodings(POLICY).into_iter().chain(spellings.map(Vec::from)) {
        assert_eq!(
            explain_on_node(CONFIG.as_bytes(), &policy).ok(),
            clean.ok(),
            "{}",
            String::from_utf8_lossy(&policy)
        );
    }
    for config in encodings(CONFIG).into_iter().chain([CONFIG.replace(" = ", "\t=\t").into()]) {
        assert_eq!(explain_on_node(&config, POLICY.as_bytes()).ok(), clean.ok());
    }
}

#[test]
fn a_trailing_slash_changes_nothing() {
    let files = temp_dir_with(&[("a.yaml", POLICY), ("b.yaml", &POLICY.replace(":ro", "/:ro"))]);
    wasmlsm(files.path(), &["policy", "diff", "--exit-code", "a.yaml", "b.yaml"]).ok();
}

#[test]
fn a_malformed_policy_gets_an_error_that_names_the_cause() {
    let latin: Vec<u8> = POLICY.chars().map(|character| character.try_into().unwrap()).collect();
    for (policy, cause) in [
        (POLICY.replace("  ", "\t").into(), "indent with spaces"),
        (POLICY.replace("    - c", "\t- c").into(), "site.yaml:5:"),
        ("deny:\n  fs: >\n    ?/a:*\n    /b:*".into(), "a space does not end a rule"),
        ("deny:\n  fs:\n    - ?/a:R,W\n      /b:*".into(), "does not end a rule"),
        ("allow:\n  fs: |\n    /a:R\n    # /b:rw".into(), "a value cannot contain a comment"),
        (latin, "save the file as UTF-8"),
        (POLICY.replace("café:ro", "café: ro").into(), "put each rule in quotes"),
        (POLICY.replace("/srv/my café:ro", "“/srv:ro”").into(), "site.yaml:3:"),
        (POLICY.replace("my café", "my #1").into(), "site.yaml:3:"),
    ] {
        explain_on_node(CONFIG.as_bytes(), &policy).fails(cause);
    }
}

#[test]
fn an_unquoted_name_that_looks_like_a_number_or_boolean_is_preserved() {
    for name in ["no", "007", "1.10"] {
        let files = temp_dir_with(&[(
            "p.yaml",
            &format!("name: {name}\nfunctions: {{y: {{fs: '/a:R'}}}}"),
        )]);
        std::fs::write(files.path().join("none.yaml"), "version: 1").unwrap();
        wasmlsm(files.path(), &["policy", "add", "p.yaml", "\u{feff}/b:R"]).ok();
        assert_eq!(
            wasmlsm(files.path(), &["policy", "diff", "none.yaml", "p.yaml"]).ok(),
            format!("+ allow.fs: /b:R\n+ functions.y.fs: /a:R\n+ name: {name}\n")
        );
    }
}
